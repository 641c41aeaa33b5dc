"""Pack files: versioned JSON."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsim.costs.costs import Provenance
from jaxsim.costs.curve import Curve
from jaxsim.costs.pack.collective import Collective
from jaxsim.costs.pack.correction import Correction, Range
from jaxsim.costs.pack.operators import OPERATORS
from jaxsim.costs.pack.pack import GpuPack, PackError, PackRecord
from jaxsim.costs.pack.spec_sheet import SpecSheet
from jaxsim.errors import InputError
from jaxsim.files import check_format, read_json, write_whole

PACK_FORMAT = "jaxsim-pack"
_VERSION = 1  # Raise it whenever a term of an operator's work or a feature of its shape changes.


def pack_to_json(pack: GpuPack) -> dict[str, Any]:
    """Plain dictionaries, lists and numbers."""
    plain = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), pack)
    return {"format": PACK_FORMAT, "version": _VERSION, "pack": dataclasses.asdict(plain)}


def pack_from_json(document: Any, source: str | Path) -> GpuPack:
    """The reverse of `pack_to_json`. Errors name `source`."""
    check_format(document, source, "a GPU pack", PACK_FORMAT, _VERSION)
    try:
        return _checked(_pack(**document["pack"]))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{source} is a damaged pack ({error!r}). Fit it again.") from error


def save_pack(pack: GpuPack, path: str | Path) -> None:
    write_whole(path, json.dumps(pack_to_json(pack), allow_nan=False, separators=(",", ":")) + "\n")


def read_pack(path: str | Path) -> GpuPack:
    return pack_from_json(read_json(path, "a GPU pack"), path)


def _pack(spec: Any, corrections: Any, collectives: Any, record: Any) -> GpuPack:
    held_out = {name: PackError(*error) for name, error in record["held_out"].items()}
    return GpuPack(
        SpecSheet(**spec),
        {name: tuple(_correction(**each) for each in stack) for name, stack in corrections.items()},
        {kind: _collective(**fields) for kind, fields in collectives.items()},
        PackRecord(Provenance(**record["provenance"]), held_out),
    )


def _checked(pack: GpuPack) -> GpuPack:
    """Evaluate every part once, so that a wrong number of weights fails here and not in a simulation."""
    numbers = [pack.collective_s(kind, 1, each.gpu_counts[-1]) for kind, each in pack.collectives.items()]
    for name, stack in pack.corrections.items():
        _, shape_type, sizes, work = OPERATORS[name]
        shape = shape_type(*(1 for each in dataclasses.fields(shape_type) if each.default is dataclasses.MISSING))
        for correction in stack:
            corrections, ones = correction(shape, correction.precisions[0]), work(shape, *np.ones(len(sizes)))
            if len(corrections) != ones.corrections:
                raise ValueError(f"{name} has {len(corrections)} terms, not {ones.corrections}")
    numbers += [pack.spec.flops_per_s["bf16"], pack.spec.hbm_bytes_per_s, pack.spec.link_bytes_per_s]
    if not (_finite(numbers) > 0).all():
        raise ValueError("a rate or a time is not positive")
    return pack


def _correction(layers: Any, gpu: str, feature_ranges: Any, measured: Any) -> Correction:
    ranges = tuple(Range(*each) for each in measured)
    return Correction(tuple(map(_finite, layers)), gpu, tuple(map(tuple, feature_ranges)), ranges)


def _collective(
    kind: str, gpu: str, gpu_counts: Any, measured_hops: Any, link_bytes: Any, borrowed_from: Any = None
) -> Collective:
    curves = tuple(Curve(_finite(curve["weights"]), curve["knots"]) for curve in link_bytes)
    return Collective(
        kind, gpu, tuple(gpu_counts), _finite(measured_hops), curves, borrowed_from and tuple(borrowed_from)
    )


def _finite(numbers: Any) -> Any:
    return np.asarray_chkfinite(numbers, dtype=float)
