"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from jaxsim.specs import Precision


def engine(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine, as in `vllm serve`")


def output(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Results")


def files_among(*names: str | Path | None) -> list[Path | None]:
    """Of options that take a name or a file, those that are files."""
    return [Path(name) for name in names if name and Path(name).is_file()]


Model = Annotated[str, typer.Option(help="A built-in name, a Hugging Face id, or a config.json or its folder.")]
Gpu = Annotated[str | None, typer.Option(help="A built-in name such as h200, or a .toml spec sheet.")]
Costs = Annotated[Path | None, typer.Option(help="A cost file from `jaxsim fit`.")]
Profile = Annotated[
    bool, typer.Option("--profile/--no-profile", help="Use a profile of this very model if there is one, not the pack.")
]
Quantization = Annotated[
    str | None, engine(f"{', '.join(get_args(Precision))}. By default, the config's.", "--quantization", "-q")
]
KvCacheDtype = Annotated[str, engine("auto, bfloat16 or fp8.")]
TensorParallel = Annotated[int, engine("GPUs that share the model.", "--tensor-parallel-size", "-tp")]
Eager = Annotated[bool, engine("Do not pad steps to CUDA graphs.")]
HbBandwidth = Annotated[str | None, engine("Between GPUs, one way, such as 450GB/s.")]
HbLatency = Annotated[str | None, engine("Between GPUs, per hop, such as 2us.")]
Json = Annotated[bool, output("Print one JSON object.", "--json")]
ReportFile = Annotated[Path | None, output("Write an HTML page of the results, with plots.", "--report")]
