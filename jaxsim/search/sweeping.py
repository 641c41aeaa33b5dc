"""`sweep`: evaluating a study's grid, or samples of it, in chunks that survive a kill."""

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
from jaxsim.search.hosts import all_gather, broadcast_from_first, on_every_host
from jaxsim.search.study import Study, read_study
from jaxsim.search.sweep_table import concat_tables, from_arrow_bytes, is_csv, to_arrow_bytes, write_table

_CHUNK_S = 2.0  # About what a kill loses.
_GROWTH = 8  # The most that a chunk exceeds the one before, as a ratio.


def sweep(
    study: Study | str | Path,
    output: str | Path | None = None,
    *,
    samples: int | None = None,
    sample_seed: int = 0,
    restart: bool = False,
    progress: Callable[[str, int, int | None], None] = lambda stage, done, total: None,
) -> pd.DataFrame:
    """Simulate every design of a study's grid, or random samples of it. This is `jaxsim sweep`.

    After `jax.distributed.initialize`, call it in every process: they share the work, process 0 writes, and all return
    the table.

    Args:
        study: A `Study`, or the path of a study file.
        output: A .parquet or .csv file to write. With one, a sweep that was stopped resumes. Default None.
        samples: How many random designs to draw. The default, None, takes the whole grid.
        sample_seed: The seed of the samples. Default 0.
        restart: Whether to discard an unfinished sweep of this `output`. Default False.
        progress: Called after each chunk with the stage's name, the designs done, and their total if the stage has one.

    Returns:
        A DataFrame with a row for each design: the variables, whether it is `feasible`, the metrics, and the `reason`
        if it is invalid. docs/sweeps.md lists the metrics.
    """
    described = study if isinstance(study, Study) else on_every_host(lambda: read_study(study))
    designs = on_every_host(lambda: Designs(described.variables, samples, sample_seed))
    checkpoint = None if output is None or jax.process_index() else Checkpoint(Path(output))
    on_every_host(lambda: _check_output(checkpoint, described))
    evaluator = on_every_host(lambda: Evaluator(described, -(-designs.count // jax.process_count())))
    is_compared = output is not None or jax.process_count() > 1
    digests = _agreed_fingerprint(lambda: fingerprint(described, samples, sample_seed) if is_compared else {})

    with ExitStack() as stack:

        def stored_rows() -> bytes:
            if checkpoint is None:
                return b""
            stack.enter_context(checkpoint.locked())
            if restart:
                checkpoint.clear()
            return to_arrow_bytes(concat_tables(stored)) if (stored := checkpoint.resume(digests)) else b""

        def keep(start: int, start_s: float) -> bytes:
            """Store the last chunk, and choose the size of the next for all processes."""
            if checkpoint is not None:
                checkpoint.add(start, parts[-1])
            return b"%d" % _next_size(evaluator, len(parts[-1]), time.perf_counter() - start_s)

        parts = [from_arrow_bytes(rows)] if (rows := broadcast_from_first(stored_rows)) else []
        done = resumed = sum(map(len, parts))
        size = evaluator.min_batch * jax.process_count()
        while done < designs.count:
            progress("Sweeping", done, designs.count)
            start_s = time.perf_counter()
            parts.append(_evaluate_chunk(evaluator, designs, done, min(done + size, designs.count)))
            size = int(broadcast_from_first(partial(keep, done, start_s)))
            done += len(parts[-1])
        progress("Sweeping", done, designs.count)
        table = concat_tables(parts)
        parts.clear()
        if checkpoint is not None:
            progress("Writing", 0, None)
            write_table(table, checkpoint.output)
            checkpoint.clear()
    table.attrs["resumed"] = resumed
    return table


def _check_output(checkpoint: Checkpoint | None, study: Study) -> None:
    if checkpoint is not None:
        is_csv(checkpoint.output)  # Refuses any other format.
        check_outputs([checkpoint.output], inputs=[study.source, *study.files().values()])


def _agreed_fingerprint(digests: Callable[[], dict[str, str]]) -> dict[str, str]:
    """The sweep's fingerprint, once every process has found the same."""
    first, *others = map(json.loads, all_gather(lambda: json.dumps(digests()).encode()))
    for process, theirs in enumerate(others, 1):
        if changed := differences(first, theirs):
            raise InputError(f"Processes 0 and {process} differ in {changed}. Give all the same files and options.")
    return first


def _next_size(evaluator: Evaluator, size: int, elapsed_s: float) -> int:
    """The size of the next chunk. A slow one may only have compiled something, so it shrinks by half at most."""
    least, most = evaluator.min_batch * jax.process_count(), evaluator.max_batch * jax.process_count()
    wanted = min(size * min(max(_CHUNK_S / elapsed_s, 0.5), _GROWTH), most)
    return max(int(wanted) // least, 1) * least


def _evaluate_chunk(evaluator: Evaluator, designs: Designs, start: int, stop: int) -> pd.DataFrame:
    """Evaluate the designs from `start` up to `stop`, of which each host takes an equal slice."""
    hosts, host = jax.process_count(), jax.process_index()
    first, last = (start + (stop - start) * place // hosts for place in (host, host + 1))

    def table() -> pd.DataFrame:
        return evaluator.table(designs.between(first, last), last - first)

    if hosts == 1:
        return table()
    parts = all_gather(lambda: to_arrow_bytes(table()) if last > first else b"")
    return concat_tables([from_arrow_bytes(part) for part in parts if part])
