"""`python -m jaxsim.fit.pack PROFILES` fits the built-in packs again."""

from pathlib import Path
from typing import Annotated

import typer

from jaxsim.costs.pack import BUILTIN_PACK_FOLDER, save_pack
from jaxsim.fit.pack import fit_pack
from jaxsim.fit.pack.rack import with_rack_collectives
from jaxsim.specs import load_gpu


def refit(
    profiles: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Holds a folder for each GPU.")],
    output: Annotated[Path, typer.Option(exists=True, file_okay=False)] = BUILTIN_PACK_FOLDER,
) -> None:
    """Fit a pack to each GPU's folder of AIConfigurator's files. A rack's also needs `aisimulate`, beside them."""
    for folder in sorted(filter(Path.is_dir, profiles.iterdir())):
        gpu = load_gpu(folder.name)
        pack = fit_pack([folder], gpu)
        if gpu.hb_domain_size > gpu.gpus_per_host:
            pack = with_rack_collectives(pack, gpu, profiles.absolute().parent / "aisimulate")
        save_pack(pack, output / f"{gpu.name}.json")
        medians = ", ".join(f"{part} {error.median_percent}" for part, error in pack.record.held_out.items())
        typer.echo(f"{gpu.name}, median held-out error in percent: {medians}")


if __name__ == "__main__":
    typer.run(refit)
