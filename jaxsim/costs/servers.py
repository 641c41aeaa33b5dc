"""The shipped calibration: what benchmarks of real servers add to the packs.

`python -m jaxsim.fit.points TABLE` fits it.
"""

import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxsim.costs.calibration import Calibration, stacked
from jaxsim.costs.pack import GpuPack
from jaxsim.costs.pack.median import MedianPack
from jaxsim.files import write_whole
from jaxsim.specs import Model

SERVERS_FILE = Path(__file__).parent / "builtin" / "servers.json"
MEASURED_FAMILIES = ("hopper", "blackwell")  # The GPU families whose servers were measured.
SHORTEST_LENGTH_SHARE = 0.8  # A benchmark's lengths are spread from this share of the nominal one up to all of it.

_WEIGHT_ONLY = ("int4", "nvfp4_w4a16", "fp8_w8a16")

GroupKind = Literal["host", "kernels", "family", "KV", "GEMM", "MLA", "experts", "MoE", "engine"]


class ServerGroup(NamedTuple):
    """Deployments that share calibration terms. A deployment is in several groups, and has the terms of them all."""

    kind: GroupKind  # What they have in common, which decides the terms that the group has.
    name: str  # Its key in the stored fit.


# The front end and the launches are every host's. The other groups hold only for `MEASURED_FAMILIES`, since other
# families run different kernels.
EVERY_HOST = ServerGroup("host", "any")
MEASURED_KERNELS = ServerGroup("kernels", "hopper or blackwell")
OLD_ENGINE = ServerGroup("engine", "vLLM before 0.14")


class ErrorSpread(NamedTuple):
    """The absolute relative error on benchmarks that the fit had not seen.

    Attributes:
        median_percent: Half of the benchmarks were predicted within this.
        p90_percent: Nine in ten were predicted within this.
    """

    median_percent: float
    p90_percent: float


class ServerFit(NamedTuple):
    """The shipped calibration, with its cross-validated errors and a record of what it was fitted to."""

    terms: dict[str, dict[str, float]]  # By group's name and field of `Calibration`: a factor, or seconds to add.
    errors: dict[str, dict[str, ErrorSpread]]  # By what was left out, "deployment" or "model", and by metric.
    measured: dict[str, list[Any]]  # By column of the table: its values, or its least and its most.
    row_digests: str  # A hash of each row, with spaces between.

    def calibration(self, groups: Collection[str]) -> Calibration:
        """The terms of the groups of these names, together. A group that was never measured adds nothing."""
        return stacked(*(Calibration(**self.terms[group]) for group in groups if group in self.terms))


@functools.cache
def server_fit() -> ServerFit:
    """The fit that is shipped."""
    stored = json.loads(SERVERS_FILE.read_text(encoding="utf-8"))
    stored["errors"] = {
        left_out: {metric: ErrorSpread(**spread) for metric, spread in errors.items()}
        for left_out, errors in stored["errors"].items()
    }
    return ServerFit(**stored)


def save_server_fit(fit: ServerFit, path: Path) -> None:
    """Write `fit` in the form that `server_fit` reads."""
    errors = {name: {metric: each._asdict() for metric, each in errors.items()} for name, errors in fit.errors.items()}
    write_whole(path, json.dumps(fit._asdict() | {"errors": errors}, indent=1, allow_nan=False) + "\n")


def groups_of(model: Model, pack: GpuPack) -> tuple[ServerGroup, ...]:
    """The groups of `model` on the GPU of `pack`, with the narrowest last.

    They follow the kinds of kernel that it runs, and never its name.
    """
    family = pack.spec.family
    if isinstance(pack, MedianPack) or family not in MEASURED_FAMILIES:
        return (EVERY_HOST,)
    groups = [
        EVERY_HOST,
        MEASURED_KERNELS,
        ServerGroup("family", family),
        ServerGroup("KV", f"{family} {model.kv_precision} KV"),
        ServerGroup("GEMM", f"{family} {model.precision} GEMM"),
    ]
    if model.has_latent_attention:
        groups.append(ServerGroup("MLA", "MLA"))
    if model.experts:
        # Formats that are unpacked to 16 bits share a kernel.
        precision = model.expert_precision
        is_unpacked = precision in _WEIGHT_ONLY or (precision.endswith("fp4") and family == "hopper")
        groups.append(ServerGroup("experts", "experts"))
        groups.append(ServerGroup("MoE", "unpacked MoE" if is_unpacked else f"{family} {precision} MoE"))
    return tuple(groups)


def server_groups(model: Model, pack: GpuPack) -> tuple[str, ...]:
    """The names of `groups_of`, as `ServerFit.calibration` takes them."""
    return tuple(group.name for group in groups_of(model, pack))
