"""Cost files: versioned JSON."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim.costs.attention import AttentionCost, AttentionWork, DecodeAttention, MixedAttention
from jaxsim.costs.calibration import Calibration
from jaxsim.costs.costs import Costs, HeldOutError, Provenance
from jaxsim.costs.curve import Curve
from jaxsim.costs.kernels import KernelCosts, MeasuredRange
from jaxsim.costs.median_pack import MedianPack, over_median
from jaxsim.costs.moe import MoeCost
from jaxsim.costs.pack import GpuPack, pack_from_json, pack_to_json
from jaxsim.costs.prefill import RampPrefill, ReferencePrefill
from jaxsim.errors import InputError
from jaxsim.files import check_format, read_json, write_whole
from jaxsim.specs import Gpu, ModelShape

FORMAT = "jaxsim-costs"
VERSION = 1  # Raise it whenever a stored weight changes its meaning.

# The only classes that a file can name.
_KINDS = {
    kind.__name__: kind
    for kind in (
        *(Costs, ModelShape, Gpu, Provenance, HeldOutError, KernelCosts, MeasuredRange, Calibration),
        *(Curve, AttentionCost, RampPrefill, ReferencePrefill, DecodeAttention, MixedAttention, MoeCost),
    )
}


def save_costs(costs: Costs, path: str | Path) -> None:
    document = {"format": FORMAT, "version": VERSION, "costs": dataclasses.replace(costs, pack=None)}
    if isinstance(costs.pack, MedianPack):
        document["pack"] = stored = pack_to_json(costs.pack.alone())
        stored["pack"]["members"] = [member.spec.name for member in costs.pack.members]
    elif costs.pack is not None:
        document["pack"] = pack_to_json(costs.pack)
    write_whole(path, json.dumps(document, default=_encode, allow_nan=False) + "\n")


def load_costs(path: str | Path) -> Costs:
    document = read_json(path, "a cost file")
    check_format(document, path, "a cost file", FORMAT, VERSION)
    try:
        costs = _decode(document["costs"])
        _check(costs)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Fit the profile again.") from error
    return dataclasses.replace(costs, pack=_pack_of(document["pack"], path) if "pack" in document else None)


def _pack_of(stored: Any, path: str | Path) -> GpuPack:
    match stored:
        case {"pack": {"members": _, **fields}}:
            return over_median(pack_from_json(stored | {"pack": fields}, path))
    return pack_from_json(stored, path)


def _encode(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value.tolist()
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {"kind": type(value).__name__, **fields}


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields: dict[Any, Any] = {int(key) if key.isdecimal() else key: _decode(item) for key, item in value.items()}
    if "weights" in fields:
        fields["weights"] = np.array(fields["weights"], dtype=float)
    return _KINDS[fields.pop("kind")](**fields) if "kind" in fields else fields


def _check(costs: Costs) -> None:
    """Evaluate every module once, so that a wrong number of weights fails here and not in a simulation."""
    if not isinstance(costs.gpu, Gpu) or isinstance(costs.model, ModelShape) != bool(costs.by_degree):
        raise ValueError("no GPU, or only one of a model and its kernels")
    for name, term in vars(costs.calibration).items():  # A time is added to the shipped one, so it may be negative.
        if np.ndim(term) or not np.isfinite(term) or (term < 0 and not name.endswith("_s")):
            raise ValueError(f"the calibration's {name} is not a finite time, or a factor of at least 0")
    if not all(0 < factor < np.inf for factor in costs.training.values()):
        raise ValueError("a factor for training is not a finite number above 0")
    one = np.ones(1)
    for kernels in costs.by_degree.values():
        times_s = [curve(one) for curve in (kernels.layer, kernels.embedding, kernels.head) if curve is not None]
        times_s.append(kernels.attention(AttentionWork(one, one, one, one, one)))
        if kernels.moe is not None:
            times_s.append(kernels.moe(one, one))
        if not np.isfinite([*np.concatenate(times_s), *dataclasses.astuple(kernels.measured)]).all():
            raise ValueError("a number is not finite")
