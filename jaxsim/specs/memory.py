"""How much of a GPU is left for the KV cache."""

from jaxsim.errors import InputError
from jaxsim.specs.gpu import Gpu
from jaxsim.specs.model import ModelShape
from jaxsim.specs.precision import BYTES_PER_ELEMENT
from jaxsim.specs.units import GIB

# vLLM sizes the cache after a trial of top-p sampling, which holds 16-bit logits (2), their 32-bit copy (4),
# and sorted values with 64-bit indices (12) in each of a radix sort's two buffers.
_SAMPLER_BYTES_PER_LOGIT = 2 + 4 + 2 * 12
# Round allowances for what is allocated outside PyTorch.
_LIBRARY_BYTES = GIB // 8
_NCCL_BYTES = GIB // 2
_LEAST_BLOCKS = 2


def kv_blocks(
    model: ModelShape,
    gpu: Gpu,
    tensor_parallel_size: int,
    block_size: int,
    gpu_memory_utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
) -> int:
    """An estimate of vLLM's `num_gpu_blocks`. A block spans all layers, and one is a placeholder."""
    model.check_tensor_parallel_size(tensor_parallel_size)
    if not 0 < gpu_memory_utilization <= 1:
        raise InputError(f"gpu_memory_utilization is {gpu_memory_utilization}; give a fraction above 0, up to 1.")
    if min(block_size, max_num_batched_tokens, max_num_seqs) < 1:
        raise InputError("block_size, max_num_batched_tokens and max_num_seqs must each be at least 1.")
    allowed_bytes = gpu.memory_bytes * gpu_memory_utilization

    def block_bytes(degree: int) -> int:
        return block_size * model.layers * model.kv_bytes(degree)

    def working_bytes(degree: int) -> int:
        activation_bytes = _activation_bytes(model, degree, max_num_batched_tokens, max_num_seqs)
        return activation_bytes + _LIBRARY_BYTES + (_NCCL_BYTES if degree > 1 else 0)

    def blocks(degree: int) -> float:
        return (allowed_bytes - model.weight_bytes(degree) - working_bytes(degree)) / block_bytes(degree)

    degree = tensor_parallel_size
    if blocks(degree) < _LEAST_BLOCKS:
        fitting = [other for other in model.tensor_parallel_sizes if blocks(other) >= _LEAST_BLOCKS]
        raise InputError(
            f"{model.name} does not fit on {gpu.name} at tensor-parallel size {degree}, by "
            f"{(_LEAST_BLOCKS - blocks(degree)) * block_bytes(degree) / GIB:.2f} GiB a GPU: weights take "
            f"{model.weight_bytes(degree) / GIB:.1f} GiB and working memory {working_bytes(degree) / GIB:.1f} of the "
            f"{allowed_bytes / GIB:.1f} allowed. {_remedy(fitting, gpu)}"
        )
    return int(blocks(degree))


def _remedy(fitting: list[int], gpu: Gpu) -> str:
    others = "Choose a larger GPU, a smaller --quantization or a higher --gpu-memory-utilization."
    if not fitting:
        return f"It fits at no tensor-parallel size. {others}"
    if fitting[0] > gpu.hb_domain_size:
        return f"It needs tensor-parallel size {fitting[0]}, but the HB domain has {gpu.hb_domain_size} GPUs. {others}"
    return f"It fits with --tensor-parallel-size {fitting[0]}."


def _activation_bytes(model: ModelShape, tensor_parallel_size: int, tokens: int, sequences: int) -> int:
    """The peak of a full step: inside an MLP or inside the sampler, which never overlap."""

    def mlp_width(size: int) -> int:  # Gate, up and their product, then the output.
        return 3 * size // tensor_parallel_size + model.hidden_size

    visited = max(1, model.experts_per_token)
    widest = max(visited * mlp_width(model.intermediate_size), mlp_width(model.dense_intermediate_size))
    layer_width = 2 * model.hidden_size + widest  # With input and residual.
    sampler_bytes = min(sequences, tokens) * model.vocab_size * _SAMPLER_BYTES_PER_LOGIT
    return max(tokens * layer_width * BYTES_PER_ELEMENT, sampler_bytes)
