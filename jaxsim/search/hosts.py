"""Steps that the processes of a `jax.distributed` job take together. One process alone just takes them."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxsim.errors import InputError

Own = TypeVar("Own")


def join_hosts(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Wait for all processes. Process 0 listens at that address alone, and JAX's default is every interface."""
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
        from_each_host(bytes)
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def from_each_host(make: Callable[[], bytes]) -> list[bytes]:
    """What `make` returns in each process. If it refuses its input in one, all raise, so that none is left waiting."""
    if jax.process_count() == 1:
        return [make()]
    from jax.experimental.multihost_utils import process_allgather

    try:
        data, has_failed = make(), False
    except InputError as error:
        data, has_failed = str(error).encode(), True
    sizes, failures = process_allgather(np.array([len(data), has_failed])).T
    room = 1 << max(int(sizes.max()).bit_length(), 16)  # Few sizes, as each is compiled.
    rows = process_allgather(np.frombuffer(data.ljust(room, b"\0"), np.uint8))
    answers = [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
    if failures.any():
        raise InputError(f"Process {failures.argmax()}: {answers[failures.argmax()].decode()}")
    return answers


def from_first_host(make: Callable[[], bytes | None]) -> bytes:
    """Only process 0 calls `make`."""
    return from_each_host(lambda: (jax.process_index() == 0 and make()) or b"")[0]


def together(make: Callable[[], Own]) -> Own:
    """What `make` returns in this process, once it has returned in all."""
    made: list[Own] = []

    def keep() -> bytes:
        made.append(make())
        return b""

    from_each_host(keep)
    return made[0]
