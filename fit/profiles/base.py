"""The interface of a profile reader, and the rows that readers produce. Times are seconds, on one GPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import pandas as pd

from jaxsim.costs import AttentionWork, Provenance
from jaxsim.fit.profiles.layer import ProfiledLayer
from jaxsim.fit.profiles.usable import OperatorRows, PackRows
from jaxsim.fit.table import Table
from jaxsim.specs import Gpu, Model

# The families of one model's kernels, each of which is fitted by itself.
Family = Literal["layer", "embedding", "head", "prefill", "chunks", "decode", "mixed", "moe"]

# The columns that give the sizes of a family's rows.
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


@dataclass(frozen=True)
class Profile:
    """The usable rows in the files of one fit, as `read_profile` returns them.

    Attributes:
        model: The model whose kernels were timed, or None if no file is about one model.
        gpu: The GPU that they ran on.
        provenance: The files, their SHA-256 and the rows left out. Those of `pack_rows` are recorded there.
        by_degree: The model's rows, by tensor-parallel size and then by family: "layer", "embedding", "head",
            "prefill", "chunks", "decode", "mixed" or "moe". Each DataFrame has the sizes, `time_s`, `file` and
            `with_launch`, which says whether the time includes the wait for the CPU's launch.
        collectives: Timed collectives by file, with the columns `kind`, `gpus`, `nodes`, `bytes` (of the whole tensor)
            and `time_s`.
        pack_rows: The rows that serve any model: operators over many shapes, and collectives inside one HB domain.
            None if there are none.
    """

    model: Model | None
    gpu: Gpu
    provenance: Provenance
    by_degree: dict[int, Measurements]
    collectives: dict[str, pd.DataFrame]
    pack_rows: PackRows | None


class KernelRows(NamedTuple):
    """Rows of one family of a model's kernels, from one file.

    Their columns are the family's `SIZES`, `time_s`, `with_launch`, `file`, and the tensor-parallel size as `degree`.
    The embedding's rows have no file: they repeat the layer's, and must not be counted twice if they are left out.
    """

    family: Family
    rows: pd.DataFrame


class CollectiveRows(NamedTuple):
    """One file's collectives, with the columns of `Profile.collectives`."""

    table: Table


Rows = KernelRows | OperatorRows | CollectiveRows


@dataclass(frozen=True)
class ReadSettings:
    """What is settled between opening the files and reading their rows.

    Attributes:
        gpu: The GPU of all the files.
        model: The model of the per-model files, or None if there are none.
        given_model: The user's `--model`, not yet loaded.
        use_skew: The user's `--skew`.
    """

    gpu: Gpu
    model: Model | None = None
    given_model: Model | str | Path | None = None
    use_skew: bool | None = None

    @property
    def layer(self) -> ProfiledLayer:
        """The layer that per-model files timed."""
        assert self.model is not None, "A reader of per-model files must list them in its `models`."
        return ProfiledLayer(self.model, self.gpu)


class Reader(ABC):
    """All the files of one format in one fit.

    Making a reader opens its files and fills `devices` and `models`. The GPU and the model are then chosen from those
    of all readers, and `read` checks the rows against them.

    Attributes:
        title: The format, as errors name it.
        times_many_shapes: Whether `read` gives `OperatorRows`, so that the pack records these files as its own.
        paths: The files.
        provenance: Takes the files' descriptions, notes, and the counts of rows left out.
        devices: The device names in the files, each with one file that gives it.
        models: Likewise the models of per-model files, under None for a file that names none.
    """

    title: ClassVar[str]
    times_many_shapes: ClassVar[bool] = False

    def __init__(self, paths: Sequence[Path], provenance: Provenance) -> None:
        self.paths, self.provenance = paths, provenance
        self.devices: dict[str, Path] = {}
        self.models: dict[str | None, Path] = {}

    @staticmethod
    @abstractmethod
    def recognises(path: Path) -> bool:
        """Whether the file is in this format."""

    def timed_model(self, model: Model) -> Model:
        """`model` with the precisions that the files timed."""
        return model

    @abstractmethod
    def read(self, settings: ReadSettings) -> Iterator[Rows]:
        """The rows of the files."""


def attention_rows(rows: pd.DataFrame) -> list[KernelRows]:
    """Sort attention steps of at most one chunk into prefill, decode and mixed rows."""
    has_prefill, has_decodes = rows.tokens > 0, rows.decodes > 0
    return [
        KernelRows("prefill", rows[has_prefill & ~has_decodes]),
        KernelRows("decode", rows[~has_prefill & has_decodes]),
        KernelRows("mixed", rows[has_prefill & has_decodes]),
    ]
