"""The arguments that start a training design in Megatron-LM."""

import shlex

from jaxsim.search.command import Command, words
from jaxsim.training import RECOMPUTE, Job, Layout
from jaxsim.training.layout import AXES, in_domain

_SHARDED = {2: "optim_grads", 3: "optim_grads_params"}
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def megatron_command(job: Job, layout: Layout) -> Command:
    """The layout and the recipe. The model's shape, the data and the schedule of the learning rate are the user's."""
    recipe, notes = job.recipe, []
    tp, cp, pp, ep, chunks, zero = map(
        int, (layout.tp, layout.cp, layout.pp, layout.ep, layout.interleave, layout.zero_stage)
    )
    recompute, is_even = RECOMPUTE[int(layout.recompute)], job.model.layers % pp == 0
    splits_sequence, experts = bool(layout.sequence_parallel) and tp > 1, job.model.experts
    overlaps_ep = "ep" in recipe.overlap and ep > 1 and bool(layout.can_overlap_ep)
    options = {
        "tensor-model-parallel-size": tp,
        "pipeline-model-parallel-size": pp,
        "context-parallel-size": cp if cp > 1 else None,
        "expert-model-parallel-size": ep if ep > 1 else None,
        "sequence-parallel": splits_sequence,
        # Without these, it gathers every token to every rank, and multiplies one expert at a time.
        "num-experts": experts or None,
        "moe-token-dispatcher-type": "alltoall" if experts else None,
        "moe-grouped-gemm": experts > 0,
        "moe-permute-fusion": experts > 0,
        "disable-bias-linear": experts > 0,  # It refuses biases in experts that TP splits.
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
        "no-gradient-accumulation-fusion": not recipe.gradient_accumulation_fusion,
        "bf16": True,
        "fp8-format": "hybrid" if recipe.precision == "fp8" else None,
        "grad-reduce-in-bf16": recipe.grad_reduce_in_bf16,
        "attention-backend": "unfused" if recipe.attention == "unfused" else None,
        **({} if recipe.dropout else {"attention-dropout": 0, "hidden-dropout": 0}),
        "tp-comm-overlap": "tp" in recipe.overlap and splits_sequence,
        "overlap-moe-expert-parallel-comm": overlaps_ep,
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
    environment: tuple[str, ...] = ()
    is_before_blackwell = not job.hardware.gpu.fp4_flops_per_s
    if zero in _SHARDED:
        notes.append(f"Leave {_CONNECTIONS} unset: Megatron's FSDP stops if it is 1.")
    elif tp * cp > 1 and is_before_blackwell and not overlaps_ep:
        environment = (f"{_CONNECTIONS}=1",)
        notes.append(f"Set {environment[0]} in the environment: with TP or CP, Megatron-LM stops without it.")
    what = f"Megatron-LM's arguments, on {job.gpus:,} {job.hardware.gpu.name}"
    return Command(what, shlex.join(words(options)), tuple(notes), environment)


def _pipeline_layout(layers: int, stages: int, chunks: int) -> str:
    """Chunks in the order that they run. The first and the last stage give up the layers that are missing."""
    size = -(-layers // stages) // chunks
    counts, spare = [size] * (stages * chunks), -layers % stages
    ends = (range(0, len(counts), stages), spare // 2), (range(len(counts) - 1, -1, -stages), spare - spare // 2)
    for places, missing in ends:
        for place in places:
            counts[place], missing = max(size - missing, 0), max(missing - size, 0)
    return "E" + "|".join(f"t*{count}" if count > 1 else "t" * count for count in counts) + "L"
