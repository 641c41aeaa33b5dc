"""What benchmarks of real servers add to the packs. `python -m jaxsim.fit.points TABLE` fits it."""

import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from jaxsim.costs.calibration import Calibration, stacked
from jaxsim.costs.median_pack import MedianPack
from jaxsim.costs.pack import GpuPack
from jaxsim.files import write_whole
from jaxsim.specs import ModelShape

SERVERS_FILE = Path(__file__).parent / "builtin" / "servers.json"

# Groups of deployments that share terms. The front end and the launches are every host's. The rest is only for
# the families whose servers were measured, since the others run different kernels.
EVERY_HOST, MEASURED_KERNELS, MLA, EXPERTS = "any", "hopper or blackwell", "MLA", "experts"
OLD_ENGINE = "vLLM before 0.14"
MEASURED_FAMILIES = ("hopper", "blackwell")
_WEIGHT_ONLY = ("int4", "nvfp4_w4a16", "fp8_w8a16")


class ErrorSpread(NamedTuple):
    """Of the absolute relative error, on benchmarks that the fit had not seen."""

    median_percent: float
    p90_percent: float


class ServerFit(NamedTuple):
    terms: dict[str, dict[str, float]]  # By group and field of `Calibration`: a factor, or seconds to add.
    errors: dict[str, dict[str, ErrorSpread]]  # By what was left out, "deployment" or "model", and by metric.
    measured: dict[str, list[Any]]  # By column of the table: its values, or its least and its most.
    row_digests: str  # With spaces between. They tell the rows that it was fitted to.

    def calibration(self, groups: Collection[str]) -> Calibration:
        return stacked(*(Calibration(**self.terms[group]) for group in groups if group in self.terms))


@functools.cache
def server_fit() -> ServerFit:
    stored = json.loads(SERVERS_FILE.read_text(encoding="utf-8"))
    stored["errors"] = {
        left_out: {metric: ErrorSpread(**spread) for metric, spread in errors.items()}
        for left_out, errors in stored["errors"].items()
    }
    return ServerFit(**stored)


def save_server_fit(fit: ServerFit, path: Path) -> None:
    errors = {name: {metric: each._asdict() for metric, each in errors.items()} for name, errors in fit.errors.items()}
    write_whole(path, json.dumps(fit._asdict() | {"errors": errors}, indent=1, allow_nan=False) + "\n")


def server_groups(model: ModelShape, pack: GpuPack) -> tuple[str, ...]:
    """By the kinds of kernel that `model` runs on the GPU of `pack`, never by its name. The narrowest is last."""
    family = pack.spec.family
    if isinstance(pack, MedianPack) or family not in MEASURED_FAMILIES:
        return (EVERY_HOST,)
    groups = [
        EVERY_HOST,
        MEASURED_KERNELS,
        family,
        f"{family} {model.kv_precision} KV",
        f"{family} {model.precision} GEMM",
    ]
    groups += [MLA] if model.kv_lora_rank else []
    if model.experts:
        # Where both are unpacked to 16 bits, the two formats share a kernel.
        unpacked = model.expert_precision in _WEIGHT_ONLY or (
            model.expert_precision.endswith("fp4") and family == "hopper"
        )
        groups += [EXPERTS, "unpacked MoE" if unpacked else f"{family} {model.expert_precision} MoE"]
    return tuple(groups)
