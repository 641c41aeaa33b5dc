"""Settings that can be simulated, but that `vllm serve` rejects. The rules are from its source, at 0.19 and 0.36."""

from collections.abc import Iterator

from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated
from jaxsim.specs import Precision
from jaxsim.specs.parallelism import GATHERING, LOW_LATENCY
from jaxsim.specs.units import GIB

# The weights in a row that share a scale, which no GPU's slice may cut. MXFP4 experts are padded instead.
_SCALE_GROUPS: dict[Precision, int] = {"fp8_block": 128, "int4": 32, "nvfp4": 16, "nvfp4_w4a16": 16}
_KERNEL_BLOCK_TOKENS = 16
_WIDEST_LOW_LATENCY_HIDDEN = 8192
_CUDA_CONTEXT_BYTES = GIB // 2


def launch_refusal(deployment: Deployment | Disaggregated) -> str:
    """Why vLLM would not start, with the remedy, or nothing if it would."""
    reasons = [reason for pool in deployment.pools for reason in _of_pool(pool)]
    if isinstance(deployment, Disaggregated) and deployment.decode.parallelism.pipeline > 1:
        reasons.insert(0, "with NIXL, only the prefill pool may have pipeline stages. Give the decode pool one")
    return f"vLLM would not start: {reasons[0]}." if reasons else ""


def _of_pool(pool: Deployment) -> Iterator[str]:
    gpu, scheduler, backend = pool.hardware.gpu, pool.scheduler, pool.parallelism.all2all_backend
    yield from _cut_scales(pool)
    if backend != GATHERING and (gpu.is_on_pcie or not gpu.fp8_flops_per_s):
        yield f"{backend} needs NVLink and Hopper or newer, unlike {gpu.name}. Leave --all2all-backend out"
    if backend == LOW_LATENCY and pool.model.hidden_size > _WIDEST_LOW_LATENCY_HIDDEN:
        yield f"{backend} takes a hidden size of up to {_WIDEST_LOW_LATENCY_HIDDEN:,}. Choose another --all2all-backend"
    if scheduler.block_size % _KERNEL_BLOCK_TOKENS:
        yield f"its attention kernels need a --block-size that is a multiple of {_KERNEL_BLOCK_TOKENS}"
    if (scheduler.long_prefill_token_threshold or 0) > scheduler.max_model_len:
        yield f"--long-prefill-token-threshold is over the --max-model-len of {scheduler.max_model_len:,}. Lower it"
    if (1 - pool.gpu_memory_utilization) * gpu.usable_bytes < _CUDA_CONTEXT_BYTES:
        yield "the CUDA context takes about 0.5 GiB before vLLM asks for its share. Lower --gpu-memory-utilization"
    if scheduler.num_gpu_blocks > pool.most_gpu_blocks:
        yield f"all of the GPU's memory holds {pool.most_gpu_blocks:,} KV blocks. Lower --num-gpu-blocks-override"


def _cut_scales(pool: Deployment) -> Iterator[str]:
    model, engine = pool.model, pool.shard.parallelism
    matrices = model.attention_matrices(engine.tensor) | model.mlp_matrices(engine.tensor)
    slices = [
        (name, matrix.inputs, matrix.precision, "Choose a smaller --tensor-parallel-size")
        for name, matrix in matrices.items()
        if engine.tensor > 1 and ("down_proj" in name or "o_proj" in name)
    ]
    if model.experts and engine.expert_slices > 1:
        width = model.intermediate_size // engine.expert_slices
        slices.append(("an expert", width, model.expert_precision, "Add --enable-expert-parallel, or use fewer GPUs"))
    for name, width, precision, remedy in slices:
        if width % (group := _SCALE_GROUPS.get(precision, 1)):
            yield (
                f"each GPU's slice of {name} is {width:,} wide, which cuts the groups of {group} weights that share a "
                f"scale in {precision}. {remedy}"
            )
