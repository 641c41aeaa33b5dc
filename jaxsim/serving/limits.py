"""The limits that `vllm serve` starts with: those that were given, its defaults, and what the KV cache leaves."""

import bisect
import functools
from dataclasses import replace

from jaxsim.errors import InputError
from jaxsim.serving.scheduler import Scheduler
from jaxsim.specs import Gpu, ModelShape, Parallelism, default_limits, kv_blocks
from jaxsim.specs.memory import sequence_blocks

_SHORTEST = 2  # A prompt token and an output token.


def with_limits(
    scheduler: Scheduler,
    model: ModelShape,
    gpu: Gpu,
    engine: Parallelism,
    gpu_memory_utilization: float,
    *,
    max_num_seqs: int | None,
    max_num_batched_tokens: int | None,
    max_model_len: int | None,
    num_gpu_blocks: int | None,
) -> Scheduler:
    """`scheduler` with these four limits. One that is None takes its default; the length's is the longest that fits."""
    default_budget, default_seqs = default_limits(gpu)

    def step_limits(length: int) -> tuple[int, int]:
        budget, seqs = max_num_batched_tokens, default_seqs if max_num_seqs is None else max_num_seqs
        if budget is None:
            budget = min(
                default_budget if scheduler.enable_chunked_prefill else max(default_budget, length), seqs * length
            )
        return budget, min(seqs, budget) if max_num_seqs is None else seqs

    @functools.cache
    def blocks_left(budget: int, seqs: int) -> int:
        if num_gpu_blocks is not None:
            return num_gpu_blocks
        return kv_blocks(model, gpu, engine, scheduler.block_size, gpu_memory_utilization, budget, seqs)

    def limited(length: int, blocks: int) -> Scheduler:
        budget, seqs = step_limits(length)
        return replace(
            scheduler, max_num_seqs=seqs, max_num_batched_tokens=budget, max_model_len=length, num_gpu_blocks=blocks
        )

    def is_too_long(length: int) -> bool:
        budget, seqs = step_limits(length)
        try:
            return _blocks_demanded(scheduler, model, engine, length, budget) > blocks_left(budget, seqs)
        except InputError:  # Without chunked prefill, a step of this length leaves no room for a cache.
            return True

    length = model.max_model_len if max_model_len is None else max_model_len
    _check_model_length(model, length)
    limited(length, _SHORTEST if num_gpu_blocks is None else num_gpu_blocks).check()
    if is_too_long(length):
        # This refuses a model that leaves no room at all.
        blocks_left(*step_limits(length if scheduler.enable_chunked_prefill else _SHORTEST))
        longest = bisect.bisect_left(range(length), True, lo=_SHORTEST, key=is_too_long) - 1
        if max_model_len is not None or longest < _SHORTEST:
            raise _too_long(model, gpu, length, longest)
        length = longest
    return limited(length, blocks_left(*step_limits(length)))


def check_length(scheduler: Scheduler, model: ModelShape, gpu: Gpu, engine: Parallelism) -> None:
    """Refuse a `max_model_len` that is past the model's, or that the KV cache cannot hold."""
    length, budget = int(scheduler.max_model_len), int(scheduler.max_num_batched_tokens)
    _check_model_length(model, length)

    def is_too_long(tokens: int) -> bool:
        return _blocks_demanded(scheduler, model, engine, tokens, budget) > int(scheduler.num_gpu_blocks)

    if is_too_long(length):
        raise _too_long(model, gpu, length, bisect.bisect_left(range(length), True, key=is_too_long) - 1)


def _blocks_demanded(scheduler: Scheduler, model: ModelShape, engine: Parallelism, length: int, budget: int) -> int:
    steps_in_flight = engine.pipeline + scheduler.async_scheduling
    return sequence_blocks(model, length, scheduler.block_size, steps_in_flight * budget)


def _check_model_length(model: ModelShape, length: int) -> None:
    if length > model.max_model_len:
        raise InputError(f"max_model_len is {length:,}, but {model.name} allows at most {model.max_model_len:,}.")


def _too_long(model: ModelShape, gpu: Gpu, length: int, longest: int) -> InputError:
    shorter = f"Give a --max-model-len of at most {longest:,}, or make" if longest >= _SHORTEST else "Make"
    return InputError(
        f"vLLM would not start: the KV cache of {model.name} on {gpu.name} cannot hold one sequence of {length:,} "
        f"tokens. {shorter} room with more GPUs, --kv-cache-dtype fp8 or a higher --gpu-memory-utilization."
    )
