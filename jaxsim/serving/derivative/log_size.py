"""How many rows to set aside for a run's log. Shapes must be fixed before the run, and spare rows cost time."""

from typing import Any

import numpy as np
from jax.core import Tracer

from jaxsim.serving.cluster import Cluster
from jaxsim.serving.scheduler import MAX_NUM_SEQS
from jaxsim.workload import Workload

_ROWS_FOR_ANY_RUN = 16_384
_ROWS_PER_UNKNOWN_REQUEST = 32


def log_rows_for(cluster: Cluster, workload: Workload) -> int:
    """A generous guess: a request takes about three rows, one for each further chunk, and three if preempted."""
    if not cluster.is_one_engine:
        return 0
    scheduler = cluster.pools[0].scheduler
    if isinstance(workload.prompt_tokens, Tracer) or isinstance(workload.output_tokens, Tracer):
        return _ROWS_PER_UNKNOWN_REQUEST * len(workload) + _ROWS_FOR_ANY_RUN
    prompt, output = (float(np.asarray(tokens).mean()) for tokens in (workload.prompt_tokens, workload.output_tokens))
    budget = _known(scheduler.max_num_batched_tokens, otherwise=512)
    rows = 3.5 + 1.5 * prompt / min(budget, _known(scheduler.long_prefill_token_threshold, otherwise=budget))
    pool_tokens = _known(scheduler.num_gpu_blocks, otherwise=0) * scheduler.block_size
    if 2 * _known(scheduler.max_num_seqs, otherwise=MAX_NUM_SEQS) * (prompt + output) > pool_tokens:
        # Preemption has no tight bound. It grows with the share of the KV that admission cannot foresee.
        rows += 24 * output / (prompt + output)
    return int(rows * len(workload)) + _ROWS_FOR_ANY_RUN


def _known(limit: Any, otherwise: int) -> int:
    return otherwise if limit is None or isinstance(limit, Tracer) else int(limit)
