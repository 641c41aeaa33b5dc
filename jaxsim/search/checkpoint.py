"""A sweep's checkpoint: its finished rows, kept beside its output until that is written."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import pandas as pd

from jaxsim.errors import InputError
from jaxsim.files import check_format, read_json, replacing, write_whole
from jaxsim.programs import own_files_digest
from jaxsim.search.study import Study
from jaxsim.search.sweep_table import FORMAT, VERSION, from_arrow_bytes, to_arrow_bytes
from jaxsim.specs import load_model

_RECORD = "sweep.json"


def fingerprint(study: Study, samples: int | None, seed: int) -> dict[str, str]:
    """A digest of each thing that the table depends on, by a name for messages."""
    settings = sorted(study.fixed.items()), sorted(study.by_gpu.items()), sorted(study.constraints.items())
    # An objective changes the table if it asks for capacities.
    metrics = sorted(objective.metric for objective in study.objectives if isinstance(objective.metric, str))
    models = [study.resolved("model", model) for model in study.values("model")]
    digests = {
        "the study": _digest((settings, metrics, list(study.variables.items()))),
        "the choice of samples": _digest(samples and (samples, seed)),
        "the version of jaxsim": own_files_digest().hex(),
        "the model": _digest([load_model(model) for model in models if isinstance(model, str | Path)]),
    }
    for name, path in study.files().items():
        with path.open("rb") as stream:
            digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digests


def _digest(values: Any) -> str:
    digest = hashlib.sha256()
    for place, leaf in jax.tree.leaves_with_path(values):
        is_array = isinstance(leaf, np.ndarray | jax.Array)
        digest.update(repr((place, None if is_array else leaf)).encode() + (leaf.tobytes() if is_array else b""))
    return digest.hexdigest()


def differences(one: dict[str, str], other: dict[str, str]) -> str:
    """The names of what differs between two fingerprints, or nothing."""
    return " and ".join(name for name in one if one[name] != other.get(name, one[name]))


class Checkpoint:
    """A folder with a file for each chunk of rows, named by its first row. Each appears whole or not at all."""

    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output.with_name(f"{output.name}.partial")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other sweeps out of the folder. The system frees the lock of one that is killed."""
        lock = filelock.FileLock(self.folder / "lock", blocking=False)
        try:
            self.folder.mkdir(exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another sweep is writing {self.output}. Wait for it, or choose another name.") from None
        except OSError as error:
            raise InputError(f"Cannot write {self.folder}: {error.strerror}. Choose another output.") from error
        try:
            yield
        finally:
            if not any(self.folder.glob("*.arrow")):
                (self.folder / _RECORD).unlink(missing_ok=True)
            lock.release()
            if not (self.folder / _RECORD).exists():
                (self.folder / "lock").unlink(missing_ok=True)
                with suppress(OSError):  # It stays if it holds anything of the user's.
                    self.folder.rmdir()

    def resume(self, digests: dict[str, str]) -> list[pd.DataFrame]:
        """The chunks so far. It refuses those of a sweep with another fingerprint."""
        record = self.folder / _RECORD
        if record.exists() and self._file(0).exists():
            stored = read_json(record, "a sweep's record")
            check_format(stored, record, "a sweep's record", FORMAT, VERSION)
            if changed := differences(digests, stored["digests"]):
                raise InputError(
                    f"{self.folder} holds an unfinished sweep, and {changed} changed since. Undo the change to resume "
                    "it, give --restart to discard it, or choose another output."
                )
        else:
            self.clear()
            write_whole(record, json.dumps({"format": FORMAT, "version": VERSION, "digests": digests}, indent=1))
        parts: list[pd.DataFrame] = []
        # A power cut can leave the last file short, and its rows are then made again.
        with suppress(OSError, ValueError):
            while True:
                parts.append(from_arrow_bytes(self._file(sum(map(len, parts))).read_bytes()))
        return parts

    def add(self, start: int, rows: pd.DataFrame) -> None:
        """Keep a chunk whose first row is the sweep's row `start`."""
        with replacing(self._file(start)) as stream:
            stream.write(to_arrow_bytes(rows))

    def clear(self) -> None:
        """Discard the chunks."""
        for path in [*sorted(self.folder.glob("*.arrow")), *self.folder.glob(".*.part")]:
            path.unlink()

    def _file(self, start: int) -> Path:
        return self.folder / f"{start:09}.arrow"
