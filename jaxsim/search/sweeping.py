"""Evaluating a study's grid, or samples of it, in chunks that survive a kill."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
import pandas as pd

from jaxsim.errors import InputError
from jaxsim.files import check_outputs
from jaxsim.search.checkpoint import Checkpoint, differences, fingerprint
from jaxsim.search.designs import Designs
from jaxsim.search.evaluator import Evaluator
from jaxsim.search.hosts import from_each_host, from_first_host, together
from jaxsim.search.study import Study
from jaxsim.search.study_file import read_study
from jaxsim.search.tables import is_csv, joined, packed, unpacked, write_table

_CHUNK_S = 2.0  # About what a kill loses.
_GROWTH = 8


def sweep(
    study: Study | str | Path,
    output: str | Path | None = None,
    *,
    samples: int | None = None,
    sample_seed: int = 0,
    restart: bool = False,
    progress: Callable[[str, int, int | None], None] = lambda stage, done, total: None,
) -> pd.DataFrame:
    """A row for each design of the study's grid, or for random `samples`, as `Evaluator` makes them.

    With an `output`, a .parquet or .csv file, a sweep that was stopped resumes unless `restart` is on. After
    `jax.distributed.initialize`, call it in every process: they share the work, process 0 writes, and all return the
    table.
    """
    described = study if isinstance(study, Study) else together(lambda: read_study(study))
    designs = together(lambda: Designs(described.variables, samples, sample_seed))
    checkpoint = None if output is None or jax.process_index() else Checkpoint(Path(output))
    together(lambda: _check_output(checkpoint, described))
    evaluator = together(lambda: Evaluator(described, -(-designs.count // jax.process_count())))
    is_compared = output is not None or jax.process_count() > 1
    digests = _agreed(lambda: fingerprint(described, samples, sample_seed) if is_compared else {})

    with ExitStack() as stack:

        def stored_rows() -> bytes | None:
            if checkpoint is None:
                return None
            stack.enter_context(checkpoint.held())
            if restart:
                checkpoint.clear()
            return packed(joined(stored)) if (stored := checkpoint.resume(digests)) else None

        def keep(start: int, start_s: float) -> bytes:
            if checkpoint is not None:
                checkpoint.add(start, parts[-1])
            return b"%d" % _next_size(evaluator, len(parts[-1]), time.perf_counter() - start_s)

        parts = [unpacked(rows)] if (rows := from_first_host(stored_rows)) else []
        done = resumed = sum(map(len, parts))
        size = evaluator.least * jax.process_count()
        while done < designs.count:
            progress("Sweeping", done, designs.count)
            start_s = time.perf_counter()
            parts.append(_chunk(evaluator, designs, done, min(done + size, designs.count)))
            size = int(from_first_host(partial(keep, done, start_s)))
            done += len(parts[-1])
        progress("Sweeping", done, designs.count)
        table = joined(parts)
        parts.clear()
        if checkpoint is not None:
            progress("Writing", 0, None)
            write_table(table, checkpoint.output)
            checkpoint.clear()
    table.attrs["resumed"] = resumed
    return table


def _check_output(checkpoint: Checkpoint | None, study: Study) -> None:
    if checkpoint is not None:
        is_csv(checkpoint.output)
        check_outputs([checkpoint.output], inputs=[study.source, *study.files().values()])


def _agreed(digests: Callable[[], dict[str, str]]) -> dict[str, str]:
    first, *others = map(json.loads, from_each_host(lambda: json.dumps(digests()).encode()))
    for process, theirs in enumerate(others, 1):
        if changed := differences(first, theirs):
            raise InputError(f"Processes 0 and {process} differ in {changed}. Give all the same files and options.")
    return first


def _next_size(evaluator: Evaluator, size: int, elapsed_s: float) -> int:
    """A chunk that was slow may only have compiled something, so the next is at least half its size."""
    least, most = evaluator.least * jax.process_count(), evaluator.most * jax.process_count()
    wanted = min(size * min(max(_CHUNK_S / elapsed_s, 0.5), _GROWTH), most)
    return max(int(wanted) // least, 1) * least


def _chunk(evaluator: Evaluator, designs: Designs, start: int, stop: int) -> pd.DataFrame:
    """Each host takes an equal run of the designs."""
    hosts, host = jax.process_count(), jax.process_index()
    first, last = (start + (stop - start) * place // hosts for place in (host, host + 1))

    def table() -> pd.DataFrame:
        return evaluator.table(designs.between(first, last), last - first)

    if hosts == 1:
        return table()
    return joined([unpacked(part) for part in from_each_host(lambda: packed(table()) if last > first else b"") if part])
