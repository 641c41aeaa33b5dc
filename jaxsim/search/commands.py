"""The arguments that start a design in vLLM or in Megatron-LM."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from jaxsim.search.settings import Settings
from jaxsim.serving import Deployment
from jaxsim.serving.disaggregation import by_pool
from jaxsim.specs import load_model
from jaxsim.specs.builtin_models import hub_id
from jaxsim.specs.parallelism import GATHERING
from jaxsim.training import RECOMPUTE, Job, Layout
from jaxsim.training.layout import AXES, in_domain

_IF_GIVEN = ("max_model_len", "block_size", "num_gpu_blocks_override", "long_prefill_token_threshold")
_KV_TRANSFER = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"}, separators=(",", ":"))
_SHARDED = {2: "optim_grads", 3: "optim_grads_params"}


class Command(NamedTuple):
    what: str
    line: str  # Quoted for a POSIX shell.
    notes: tuple[str, ...] = ()  # What the arguments cannot say.


def _words(options: dict[str, Any]) -> list[str]:
    """True is a bare flag, and False or None is left out."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return [word for name, value in given.items() for word in (f"--{name}", str(value))[: 1 if value is True else None]]


def vllm_commands(deployment: Any, settings: Settings) -> list[Command]:
    """One for each pool, from a design's deployment and its `Study.settings`."""
    if len(deployment.pools) == 1:
        return [_vllm(deployment, settings, "")]
    return list(map(_vllm, deployment.pools, by_pool(settings), ("prefill ", "decode ")))


def _vllm(pool: Deployment, settings: Settings, role: str) -> Command:
    split, scheduler, notes = pool.parallelism, pool.scheduler, []
    source = settings["model"]
    stored = source if not isinstance(source, str | Path) else load_model(source)
    weights = settings.get("quantization")
    is_converted = (pool.model.precision, pool.model.expert_precision) != (stored.precision, stored.expert_precision)
    is_online = is_converted and (weights, stored.precision, stored.expert_precision) == ("fp8", "bf16", "bf16")
    if is_converted and not is_online:
        notes.append(f"Put a checkpoint with {weights} weights in the model's place: vLLM does not convert to them.")
    if pool.replicas > 1:
        notes.append(f"Put a {pool.router.policy} router in front of the {role}replicas.")
    cache = settings.get("kv_cache_dtype", "auto")
    options = {
        "tensor-parallel-size": split.tensor,
        "pipeline-parallel-size": split.pipeline if split.pipeline > 1 else None,
        "data-parallel-size": split.data if split.data > 1 else None,
        "enable-expert-parallel": bool(split.expert),
        "all2all-backend": split.all2all_backend if split.all2all_backend != GATHERING else None,
        "quantization": "fp8" if is_online else None,
        "kv-cache-dtype": {"auto": None, "bf16": "bfloat16"}.get(cache, cache),
        # vLLM's defaults for these differ between its releases.
        "max-num-seqs": int(scheduler.max_num_seqs),
        "max-num-batched-tokens": int(scheduler.max_num_batched_tokens),
        "gpu-memory-utilization": settings.get("gpu_memory_utilization", 0.9),
        **{name.replace("_", "-"): settings.get(name) or None for name in _IF_GIVEN},
        "no-enable-prefix-caching": not scheduler.enable_prefix_caching,
        "no-enable-chunked-prefill": not scheduler.enable_chunked_prefill,
        "async-scheduling" if scheduler.async_scheduling else "no-async-scheduling": True,
        "enforce-eager": bool(settings.get("enforce_eager")),
        "kv-transfer-config": _KV_TRANSFER if role else None,
    }
    what = f"{pool.replicas} {role}replica{'s' * (pool.replicas > 1)} of {split.gpus} {pool.hardware.gpu.name}"
    return Command(what, shlex.join(["vllm", "serve", _checkpoint(source), *_words(options)]), tuple(notes))


def _checkpoint(model: Any) -> str:
    if isinstance(model, Path):
        return str(model.parent if model.suffix == ".json" else model)
    return hub_id(model if isinstance(model, str) else model.name)


def megatron_command(job: Job, layout: Layout) -> Command:
    """The layout and the recipe. The model's shape, the data and the schedule of the learning rate are the user's."""
    recipe, notes = job.recipe, []
    tp, cp, pp, ep, chunks, zero = map(
        int, (layout.tp, layout.cp, layout.pp, layout.ep, layout.interleave, layout.zero_stage)
    )
    recompute, is_even = RECOMPUTE[int(layout.recompute)], job.model.layers % pp == 0
    options = {
        "tensor-model-parallel-size": tp,
        "pipeline-model-parallel-size": pp,
        "context-parallel-size": cp if cp > 1 else None,
        "expert-model-parallel-size": ep if ep > 1 else None,
        "sequence-parallel": bool(layout.sequence_parallel),
        "num-virtual-stages-per-pipeline-rank": chunks if chunks > 1 and is_even else None,
        "pipeline-model-parallel-layout": None if is_even else _pipeline_layout(job.model.layers, pp, chunks),
        "micro-batch-size": int(layout.micro_batch_size),
        "global-batch-size": recipe.global_batch_size,
        "seq-length": recipe.seq_length,
        "recompute-granularity": None if recompute == "none" else recompute,
        **({"recompute-method": "uniform", "recompute-num-layers": 1} if recompute == "full" else {}),
        "use-distributed-optimizer": zero > 0,
        "use-megatron-fsdp": zero in _SHARDED,
        "data-parallel-sharding-strategy": _SHARDED.get(zero),
        "ckpt-format": "fsdp_dtensor" if zero in _SHARDED else None,
        "no-gradient-accumulation-fusion": zero in _SHARDED or not recipe.gradient_accumulation_fusion,
        "bf16": True,
        "fp8-format": "hybrid" if recipe.precision == "fp8" else None,
        "grad-reduce-in-bf16": recipe.grad_reduce_in_bf16,
        "attention-backend": "unfused" if recipe.attention == "unfused" else None,
        **({} if recipe.dropout else {"attention-dropout": 0, "hidden-dropout": 0}),
        "tp-comm-overlap": "tp" in recipe.overlap and bool(layout.sequence_parallel),
        "overlap-moe-expert-parallel-comm": "ep" in recipe.overlap and ep > 1,
        "overlap-grad-reduce": "dp" in recipe.overlap,
        "overlap-param-gather": "dp" in recipe.overlap and zero > 0,
        # Megatron-LM interleaves two stages only with their sends overlapped.
        "no-overlap-p2p-communication": "pp" not in recipe.overlap and chunks > 1 and pp > 2,
    }
    placed = {axis: round(float(count)) for axis, count in in_domain(layout, job.fabric.hb_domain_size).items()}
    usual = in_domain(layout._replace(**{f"{axis}_hb": 1 for axis in AXES}), job.fabric.hb_domain_size)
    if any(abs(float(usual[axis]) - placed[axis]) > 1e-6 for axis in AXES):
        members = " x ".join(f"{count} {axis.upper()}" for axis, count in placed.items() if count > 1)
        notes.append(f"Number the ranks so that each HB domain holds {members}, which is not Megatron-LM's own order.")
    if zero in _SHARDED and pp > 1:
        notes.append(f"Check that your release runs ZeRO-{zero} in a pipeline, or set zero-stage = [0, 1].")
    what = f"Megatron-LM's arguments, on {job.gpus:,} {job.hardware.gpu.name}"
    return Command(what, shlex.join(_words(options)), tuple(notes))


def _pipeline_layout(layers: int, stages: int, chunks: int) -> str:
    """Chunks in the order that they run. The first and the last stage give up the layers that are missing."""
    size = -(-layers // stages) // chunks
    counts, spare = [size] * (stages * chunks), -layers % stages
    ends = (range(0, len(counts), stages), spare // 2), (range(len(counts) - 1, -1, -stages), spare - spare // 2)
    for places, missing in ends:
        for place in places:
            counts[place], missing = max(size - missing, 0), max(missing - size, 0)
    return "E" + "|".join(f"t*{count}" if count > 1 else "t" * count for count in counts) + "L"
