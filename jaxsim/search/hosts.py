"""Keeping the processes of a `jax.distributed` job in step. All of it works in a single process too."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxsim.arrays import next_power_of_two
from jaxsim.errors import InputError

Value = TypeVar("Value")


def join_hosts(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Start `jax.distributed`, and wait for all processes.

    Process 0 listens at the given address alone, where JAX's default is every interface.
    """
    if coordinator_address is None or num_processes is None or process_id is None:
        raise InputError("Give --coordinator-address, --num-processes and --process-id together.")
    host, _, port = coordinator_address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator-address is {coordinator_address}; give HOST:PORT, such as node0:7600.")
    if not 0 <= process_id < num_processes:
        raise InputError(f"--process-id is {process_id}; give at least 0, and less than --num-processes.")
    jax.distributed.initialize(
        coordinator_address,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator_address,
    )
    # On CPUs the first exchange prints that it has connected, and standard output is for results.
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        all_gather(bytes)
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def all_gather(make: Callable[[], bytes]) -> list[bytes]:
    """What `make` returns in each process. If it raises an `InputError` in one, all do, so that none waits."""
    if jax.process_count() == 1:
        return [make()]
    from jax.experimental.multihost_utils import process_allgather

    try:
        data, has_failed = make(), False
    except InputError as error:
        data, has_failed = str(error).encode(), True
    sizes, failures = process_allgather(np.array([len(data), has_failed])).T
    padded_size = max(next_power_of_two(int(sizes.max())), 2**16)  # Few sizes, as each is compiled.
    rows = process_allgather(np.frombuffer(data.ljust(padded_size, b"\0"), np.uint8))
    answers = [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
    if failures.any():
        raise InputError(f"Process {failures.argmax()}: {answers[failures.argmax()].decode()}")
    return answers


def broadcast_from_first(make: Callable[[], bytes]) -> bytes:
    """What `make` returns in process 0, which alone calls it."""
    return all_gather(make if jax.process_index() == 0 else bytes)[0]


def on_every_host(make: Callable[[], Value]) -> Value:
    """What `make` returns in this process, once it has returned in all."""
    made: list[Value] = []

    def keep() -> bytes:
        made.append(make())
        return b""

    all_gather(keep)
    return made[0]
