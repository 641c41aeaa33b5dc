"""This process's cores and devices, and running elementwise functions on them."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, PartitionSpec
from threadpoolctl import ThreadpoolController

from jaxsim.event_loop.launch import batches_in_lockstep, chosen_devices
from jaxsim.programs import KeptJit

AXIS = "designs"
_CPU_ROWS, _ACCELERATOR_ROWS = 2**12, 2**17  # In one call. A CPU's stay in its cache.


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def threads() -> ThreadPoolExecutor:
    """One for each core. They are enough, as compiled code and NumPy release the interpreter's lock."""
    return ThreadPoolExecutor(cores(), "jaxsim")


def single_threaded_blas() -> Any:
    """A context. The cores are busy already, and the threads of NumPy's BLAS would spin on them."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def spare_bytes() -> int:
    """What one device may take: half of what is free."""
    if chosen_devices()[0].platform == "cpu":
        return psutil.virtual_memory().available // (2 * len(chosen_devices()))
    statistics = chosen_devices()[0].memory_stats()
    return (statistics["bytes_limit"] - statistics["bytes_in_use"]) // 2


def on_each_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """With the arrays' axes that are named `AXIS` shared out."""
    if len(chosen_devices()) == 1:
        return function
    mesh = Mesh(np.array(chosen_devices()), AXIS)
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def over_rows(function: Callable[[Any, Any], Any], shared: Any, rows: Callable[[Any], Any], count: int) -> Any:
    """`function(shared, rows(index))` over `count` rows, in blocks of one size. Each array is [columns, rows]."""
    size = (_ACCELERATOR_ROWS if batches_in_lockstep() else _CPU_ROWS) * len(chosen_devices())
    # The last block repeats its last row.
    blocks = (rows(np.minimum(np.arange(start, start + size), count - 1)) for start in range(0, count, size))
    parts = [jax.device_get(_jitted_by_rows(shared, block, function=function)) for block in blocks]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1)[:, :count], *parts)


def _by_rows(shared: Any, block: Any, function: Callable[[Any, Any], Any]) -> Any:
    columns = PartitionSpec(None, AXIS)
    return on_each_device(function, (PartitionSpec(), columns), columns)(shared, block)


_jitted_by_rows = KeptJit(_by_rows, "function")
