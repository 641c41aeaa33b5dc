"""Evaluating a study's grid, or samples of it, in chunks that survive a kill."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import jax
import pandas as pd

from jaxsim.errors import InputError
from jaxsim.files import check_outputs
from jaxsim.search.checkpoint import Checkpoint, differences, fingerprint
from jaxsim.search.designs import Designs
from jaxsim.search.evaluator import Evaluator
from jaxsim.search.hosts import from_each_host, from_first_host
from jaxsim.search.study import Study
from jaxsim.search.study_file import read_study
from jaxsim.search.tables import is_csv, joined, packed, unpacked, write_table

_CHUNK_S = 2.0  # About what a kill loses.
_GROWTH = 8

Progress = Callable[[str, int, int | None], None]


def sweep(
    study: Study | str | Path,
    output: str | Path | None = None,
    *,
    samples: int | None = None,
    sample_seed: int = 0,
    restart: bool = False,
    progress: Progress = lambda stage, done, total: None,
) -> pd.DataFrame:
    """A row for each design of the study's grid, or for random `samples`, as `Evaluator` makes them.

    With an `output`, a .parquet or .csv file, a sweep that was stopped resumes unless `restart` is on. After
    `jax.distributed.initialize`, call it in every process: they share the work, process 0 writes, and all return the
    table.
    """
    sweeper = _Sweeper()
    study = study if isinstance(study, Study) else Path(study)
    needs_digests = output is not None or jax.process_count() > 1
    digests = from_each_host(lambda: sweeper.open(study, samples, sample_seed, needs_digests))
    ours, *others = map(json.loads, digests)
    for process, theirs in enumerate(others, 1):
        if changed := differences(ours, theirs):
            raise InputError(f"Processes 0 and {process} differ in {changed}. Give all the same files and options.")

    total = sweeper.designs.count
    with ExitStack() as stack:
        checkpoint = None if output is None or jax.process_index() else Checkpoint(Path(output))

        def resume() -> bytes | None:
            if checkpoint is None:
                return None
            is_csv(checkpoint.output)
            check_outputs([checkpoint.output], [sweeper.study.source, *sweeper.study.files().values()])
            stack.enter_context(checkpoint.held())
            if restart:
                checkpoint.clear()
            return packed(joined(stored)) if (stored := checkpoint.resume(ours)) else None

        parts = [unpacked(stored)] if (stored := from_first_host(resume)) else []
        done = resumed = sum(map(len, parts))
        size = sweeper.least_chunk
        while done < total:
            progress("Sweeping", done, total)
            start_s = time.perf_counter()
            parts.append(sweeper.chunk(done, min(done + size, total)))

            def keep(done: int = done, size: int = size, start_s: float = start_s) -> bytes:
                if checkpoint is not None:
                    checkpoint.add(done, parts[-1])
                return b"%d" % sweeper.next_size(size, time.perf_counter() - start_s)

            done, size = done + len(parts[-1]), int(from_first_host(keep))
        progress("Sweeping", total, total)
        table = joined(parts)
        parts.clear()
        if checkpoint is not None:
            progress("Writing", 0, None)
            write_table(table, checkpoint.output)
            checkpoint.clear()
    table.attrs["resumed"] = resumed
    return table


class _Sweeper:
    """One host's part."""

    def open(self, study: Study | Path, samples: int | None, seed: int, needs_digests: bool) -> bytes:
        self.study = study if isinstance(study, Study) else read_study(study)
        self.designs = Designs(self.study.variables, samples, seed)
        self.evaluator = Evaluator(self.study, -(-self.designs.count // jax.process_count()))
        return json.dumps(fingerprint(self.study, samples, seed) if needs_digests else {}).encode()

    @property
    def least_chunk(self) -> int:
        return self.evaluator.least * jax.process_count()

    def next_size(self, size: int, elapsed_s: float) -> int:
        """A chunk that was slow may only have compiled something, so the next is at least half its size."""
        wanted = min(size * min(max(_CHUNK_S / elapsed_s, 0.5), _GROWTH), self.evaluator.most * jax.process_count())
        return max(int(wanted) // self.least_chunk, 1) * self.least_chunk

    def chunk(self, start: int, stop: int) -> pd.DataFrame:
        """Each host takes an equal run of the designs."""
        hosts, host = jax.process_count(), jax.process_index()
        first, last = (start + (stop - start) * place // hosts for place in (host, host + 1))

        def table() -> pd.DataFrame:
            return self.evaluator.table(self.designs.between(first, last), last - first)

        if hosts == 1:
            return table()
        return joined(
            [unpacked(part) for part in from_each_host(lambda: packed(table()) if last > first else b"") if part]
        )
