"""`jaxsim fit`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class PrefillForm(StrEnum):
    ramps = "ramps"
    reference = "reference"


def fit(
    profiles: Annotated[
        list[Path], typer.Argument(metavar="PROFILE...", help="Profile folders of one model on one GPU.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="COSTS", help="The cost file to write.")],
    model: Annotated[
        str | None, typer.Option(help="A built-in name or a config.json. By default, the model the profile names.")
    ] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Such as 48GiB. Needed if the GPU is not built in.")] = None,
    prefill_form: Annotated[
        PrefillForm, typer.Option(help="Products of ramps, or the stiffer base(q) + KV*(a + b*q).")
    ] = PrefillForm.ramps,
    skew: Annotated[
        bool | None, typer.Option(help="Fit unequal contexts to skew.csv. By default, unless meta.yaml disowns it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Fit kernel profiles, report held-out error, and write a cost file for `simulate --costs`."""
    # Imported here, so that other commands never wait for pandas and optax.
    from jaxsim.costs import save_costs
    from jaxsim.fit import fit_profile
    from jaxsim.report.fit import fit_summary, print_fit
    from jaxsim.specs import parse_size

    costs = fit_profile(
        profiles,
        model,
        gpu_memory_bytes=None if gpu_memory is None else parse_size(gpu_memory),
        prefill_form=prefill_form.value,
        use_skew=skew,
        progress=lambda stage: typer.echo(f"{stage}...", err=True),
    )
    save_costs(costs, output)
    if as_json:
        typer.echo(json.dumps({"output": str(output), **fit_summary(costs)}))
    else:
        print_fit(costs)
        typer.echo(f"Wrote {output}.")
