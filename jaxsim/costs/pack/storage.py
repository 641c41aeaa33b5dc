"""Pack files: versioned JSON. A cost file holds its pack in the same form."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from jaxsim.costs.monotone import Curve
from jaxsim.costs.pack.collective import Collective
from jaxsim.costs.pack.correction import Correction, Range
from jaxsim.costs.pack.operators import OPERATORS
from jaxsim.costs.pack.pack import GpuPack, PackRecord
from jaxsim.costs.pack.spec_sheet import SpecSheet
from jaxsim.errors import InputError
from jaxsim.files import check_format, read_json, write_whole

PACK_FORMAT = "jaxsim-pack"
_VERSION = 1  # Raise it whenever a term of an operator's work or a feature of its shape changes.


class _SpecSheet(msgspec.Struct):
    name: str
    flops_per_s: dict[str, float]
    hbm_bytes_per_s: float
    link_bytes_per_s: float
    link_latency_s: float
    family: str = ""


class _Correction(msgspec.Struct):
    layers: list[list[list[float]]]
    gpu: str
    feature_ranges: tuple[tuple[float, float], ...]
    measured: tuple[Range, ...]

    def built(self) -> Correction:
        return Correction(tuple(map(finite_array, self.layers)), self.gpu, self.feature_ranges, self.measured)


class _Curve(msgspec.Struct):
    weights: list[float]
    knots: tuple[int, ...]


class _Collective(msgspec.Struct):
    kind: str
    gpu: str
    gpu_counts: tuple[int, ...]
    measured_hops: list[float]
    link_bytes: list[_Curve]
    borrowed_from: tuple[int, str] | None = None

    def built(self) -> Collective:
        curves = tuple(Curve(finite_array(curve.weights), curve.knots) for curve in self.link_bytes)
        hops = finite_array(self.measured_hops)
        return Collective(self.kind, self.gpu, self.gpu_counts, hops, curves, self.borrowed_from)


class _Pack(msgspec.Struct):
    spec: _SpecSheet
    corrections: dict[str, list[_Correction]]
    collectives: dict[str, _Collective]
    record: PackRecord

    def built(self) -> GpuPack:
        return GpuPack(
            SpecSheet(**msgspec.structs.asdict(self.spec)),
            {name: tuple(each.built() for each in stack) for name, stack in self.corrections.items()},
            {kind: each.built() for kind, each in self.collectives.items()},
            self.record,
        )


def pack_to_json(pack: GpuPack) -> dict[str, Any]:
    """The pack as plain dictionaries, lists and numbers."""
    plain = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), pack)
    return {"format": PACK_FORMAT, "version": _VERSION, "pack": dataclasses.asdict(plain)}


def pack_from_json(document: Any, source: str | Path) -> GpuPack:
    """The reverse of `pack_to_json`. Errors name `source`."""
    check_format(document, source, "a GPU pack", PACK_FORMAT, _VERSION)
    with refusing_damage(f"{source} is a damaged pack"):
        pack = msgspec.convert(document["pack"], _Pack).built()
        _check(pack)
    return pack


def save_pack(pack: GpuPack, path: str | Path) -> None:
    write_whole(path, json.dumps(pack_to_json(pack), allow_nan=False, separators=(",", ":")) + "\n")


def read_pack(path: str | Path) -> GpuPack:
    return pack_from_json(read_json(path, "a GPU pack"), path)


@contextlib.contextmanager
def refusing_damage(complaint: str) -> Iterator[None]:
    """Turn whatever goes wrong while a stored file is checked into one line."""
    try:
        yield
    except (msgspec.ValidationError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{complaint} ({reason}). Fit it again.") from error


def finite_array(numbers: Any) -> np.ndarray:
    return np.asarray_chkfinite(numbers, dtype=float)


def _check(pack: GpuPack) -> None:
    """Evaluate every part once, so that a wrong number of weights fails here and not in a simulation."""
    numbers = [pack.collective_s(kind, 1, each.gpu_counts[-1]) for kind, each in pack.collectives.items()]
    for name, stack in pack.corrections.items():
        operator = OPERATORS[name]
        sizes = [field for field in dataclasses.fields(operator.shape) if field.default is dataclasses.MISSING]
        shape = operator.shape(*(1 for _ in sizes))
        wanted = operator.work(shape, *np.ones(len(operator.sizes))).corrections
        for correction in stack:
            if (given := len(correction(shape, correction.precisions[0]))) != wanted:
                raise ValueError(f"{name} has {given} terms, not {wanted}")
    numbers += [pack.spec.flops_per_s["bf16"], pack.spec.hbm_bytes_per_s, pack.spec.link_bytes_per_s]
    if not (finite_array(numbers) > 0).all():
        raise ValueError("a rate or a time is not positive")
