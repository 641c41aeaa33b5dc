"""Many calls of one function, gathered by shape into batches that keep every core or device busy."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxsim.errors import InputError
from jaxsim.event_loop.launch import batches_in_lockstep, chosen_devices, on_chosen_device
from jaxsim.programs import KeptJit
from jaxsim.search.devices import AXIS, cores, on_each_device, spare_bytes, threads

_CPU_LANES = 16  # Enough that the interpreter's share of a batch is small.
_MOST_LANES = 4096

Output = dict[str, np.ndarray]


class _Program(NamedTuple):
    run: Callable[..., Output]
    lanes: int  # On each device.
    at_once: int  # The batches that memory holds.


def lanes_for(calls: int) -> int:
    """On each device, memory allowing. An accelerator takes about as long over many lanes as over one."""
    if not batches_in_lockstep():
        return _CPU_LANES
    return min(1 << (-(-calls // len(chosen_devices())) - 1).bit_length(), _MOST_LANES)


def in_batches(
    function: Callable[..., Any], calls: Iterable[tuple[int, Any]], count: int, lanes: int
) -> Iterable[tuple[list[int], Output | InputError]]:
    """For each batch, the numbers of its calls and their outputs, or the error with which tracing refused them.

    `calls` makes up to `count` numbered tuples of arguments. It runs beside the batches, and only just ahead of them.
    """
    devices = len(chosen_devices())
    share = count if batches_in_lockstep() or devices > 1 else -(-count // cores())
    waiting: dict[_Program, list[tuple[int, list[np.ndarray]]]] = {}
    running: deque[tuple[list[int], Future[Output]]] = deque()

    def start(program: _Program) -> Iterable[tuple[list[int], Output]]:
        numbers, leaves = zip(*waiting.pop(program), strict=True)
        while len(running) >= program.at_once:
            yield finish()
        running.append((list(numbers), threads().submit(on_chosen_device(_run), program, leaves)))

    def finish() -> tuple[list[int], Output]:
        numbers, future = running.popleft()
        return numbers, future.result()

    for number, arguments in calls:
        leaves, structure = jax.tree.flatten(arguments)
        leaves = list(map(np.asarray, leaves))
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        try:
            program = _compiled(function, structure, types, lanes, batches_in_lockstep())
        except InputError as error:
            yield [number], error
            continue
        waiting.setdefault(program, []).append((number, leaves))
        if len(waiting[program]) >= min(program.lanes * devices, share):
            yield from start(program)
    for program in list(waiting):
        yield from start(program)
    while running:
        yield finish()


def _run(program: _Program, calls: tuple[list[np.ndarray], ...]) -> Output:
    """Calls are dealt to the devices in turn. Lanes to spare repeat the first call."""
    devices = len(chosen_devices())
    dealt = np.arange(program.lanes * devices).reshape(program.lanes, devices).T
    is_used = dealt < len(calls)
    batch = [np.array(leaves) for leaves in zip(*(calls[call] for call in (dealt * is_used).flat), strict=True)]
    places = np.argsort(dealt.ravel())[: len(calls)]
    return {name: np.asarray(values)[places] for name, values in program.run(is_used.sum(axis=1), *batch).items()}


def _batch(used: jax.Array, *batch: jax.Array, function: Callable[..., Any], structure: Any, lockstep: bool) -> Any:
    """`used` has the number of each device's lanes that hold a call."""

    @jax.jit
    def one(leaves: list[jax.Array]) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    def side_by_side(used: jax.Array, batch: list[jax.Array]) -> Any:
        return jax.vmap(one)(batch)

    def in_turn(used: jax.Array, batch: list[jax.Array]) -> Any:
        def add(lane: jax.Array, outputs: Any) -> Any:
            return jax.tree.map(lambda all, new: all.at[lane].set(new), outputs, one([leaf[lane] for leaf in batch]))

        shapes = jax.eval_shape(one, [leaf[0] for leaf in batch])
        empty = jax.tree.map(lambda each: jnp.zeros((len(batch[0]), *each.shape), each.dtype), shapes)
        return lax.fori_loop(0, used[0], add, empty)

    lanes = PartitionSpec(AXIS)
    return on_each_device(side_by_side if lockstep else in_turn, lanes, lanes)(used, list(batch))


_jitted_batch = KeptJit(_batch, "function", "structure", "lockstep")


@functools.lru_cache(256)
def _compiled(function: Callable[..., Any], structure: Any, types: Any, lanes: int, lockstep: bool) -> _Program:
    """With fewer lanes, if memory does not hold a batch for each core or device."""
    devices = len(chosen_devices())
    batch = [jax.ShapeDtypeStruct((lanes * devices, *shape), dtype) for shape, dtype in types]
    used = np.zeros(devices, int)
    compiled = _jitted_batch.compiled(used, *batch, function=function, structure=structure, lockstep=lockstep)
    memory: Any = compiled.memory_analysis()
    # The arguments are held once as they were made, and once stacked.
    fitting = spare_bytes() / (memory.temp_size_in_bytes + 2 * memory.argument_size_in_bytes)
    least, most = (1, 2) if lockstep else (cores(), 4 * cores())
    if lanes == 1 or fitting >= least:
        return _Program(compiled, lanes, max(1, min(int(fitting), most)))
    fewer = 1 << max(int(lanes * fitting).bit_length() - 1, 0) if lockstep else 1
    return _compiled(function, structure, types, fewer, lockstep)
