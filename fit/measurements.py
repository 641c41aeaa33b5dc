"""What a reader hands to the fit, whatever the profile's format. Times are seconds, on one GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from jaxsim.costs import AttentionWork, Provenance
from jaxsim.specs import Gpu, ModelShape

Family = Literal["layer", "embedding", "head", "prefill", "chunks", "decode", "mixed", "moe"]

# Rows also have `time_s`, `with_launch` (whether that includes the wait for the CPU's launch) and `file`.
# The embedding's have no file: they repeat the layer's, and must not be counted twice if they are left out.
SIZES: dict[Family, tuple[str, ...]] = {
    "layer": ("size",),  # Tokens.
    "embedding": ("size",),  # Tokens.
    "head": ("size",),  # Sequences.
    "prefill": AttentionWork._fields,  # One request's chunk.
    "chunks": ("lengths", "cached"),  # Several requests' chunks, as a tuple, each over the same cached tokens.
    "decode": AttentionWork._fields,
    "mixed": AttentionWork._fields,
    "moe": ("assignments", "experts"),
}

Measurements = dict[Family, pd.DataFrame]  # Of one tensor-parallel size. What was not measured is absent.


class Reading(NamedTuple):
    """Rows of one family from one file, with their tensor-parallel size as `degree`."""

    family: Family
    rows: pd.DataFrame


@dataclass(frozen=True)
class Profile:
    """Everything in the files of one fit."""

    model: ModelShape | None  # None if no file is about one model.
    gpu: Gpu
    provenance: Provenance
    by_degree: dict[int, Measurements]
    collectives: dict[str, pd.DataFrame]  # By file: kind, gpus, nodes, bytes (of the whole tensor), time_s.
    shape_files: list[Path]  # AIConfigurator's, which `jaxsim.fit.pack` reads.


def attention_readings(rows: pd.DataFrame) -> list[Reading]:
    """Sort steps of at most one chunk by the term that they train."""
    prefills, decodes = rows.tokens > 0, rows.decodes > 0
    return [
        Reading("prefill", rows[prefills & ~decodes]),
        Reading("decode", rows[~prefills & decodes]),
        Reading("mixed", rows[prefills & decodes]),
    ]
