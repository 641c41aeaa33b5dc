"""How much of a GPU is left for the KV cache."""

from jaxsim.errors import InputError
from jaxsim.specs.gpu import Gpu
from jaxsim.specs.model import BYTES_PER_ELEMENT, ModelShape
from jaxsim.specs.units import GIB

# vLLM sizes the cache after a trial of top-p sampling, which holds 16-bit logits (2), their 32-bit copy (4),
# and sorted values with 64-bit indices (12) in each of a radix sort's two buffers.
_SAMPLER_BYTES_PER_LOGIT = 2 + 4 + 2 * 12
# Round allowances for what is allocated outside PyTorch.
_LIBRARY_BYTES = GIB // 8
_NCCL_BYTES = GIB // 2


def kv_blocks(
    model: ModelShape,
    gpu: Gpu,
    tensor_parallel_size: int,
    block_size: int,
    gpu_memory_utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
) -> int:
    """An estimate of vLLM's `num_gpu_blocks`. One of them is a placeholder that no request can use."""
    model.check_tensor_parallel_size(tensor_parallel_size)
    if not 0 < gpu_memory_utilization <= 1:
        raise InputError(f"gpu_memory_utilization is {gpu_memory_utilization}; give a fraction above 0, up to 1.")
    if min(block_size, max_num_batched_tokens, max_num_seqs) < 1:
        raise InputError("block_size, max_num_batched_tokens and max_num_seqs must each be at least 1.")

    allowed_bytes = gpu.memory_bytes * gpu_memory_utilization
    weight_bytes = model.parameters(tensor_parallel_size) * BYTES_PER_ELEMENT
    working_bytes = _activation_bytes(model, tensor_parallel_size, max_num_batched_tokens, max_num_seqs)
    working_bytes += _LIBRARY_BYTES + (_NCCL_BYTES if tensor_parallel_size > 1 else 0)
    block_bytes = block_size * model.layers * model.kv_width(tensor_parallel_size) * BYTES_PER_ELEMENT
    free_bytes = allowed_bytes - weight_bytes - working_bytes
    if free_bytes < 2 * block_bytes:
        raise InputError(
            f"{model.name} does not fit on {gpu.name} at tensor-parallel size {tensor_parallel_size}, by "
            f"{(2 * block_bytes - free_bytes) / GIB:.2f} GiB a GPU: weights take {weight_bytes / GIB:.1f} GiB and "
            f"working memory {working_bytes / GIB:.1f} of the {allowed_bytes / GIB:.1f} allowed. "
            "Raise the tensor-parallel size or the memory utilization, or choose a larger GPU."
        )
    return int(free_bytes // block_bytes)


def _activation_bytes(model: ModelShape, tensor_parallel_size: int, tokens: int, sequences: int) -> int:
    """The peak of a full step: inside the MLP or inside the sampler, which never overlap."""
    # Gate, up and their product, then the output, for each expert that a token visits.
    mlp_width = 3 * model.intermediate_size // tensor_parallel_size + model.hidden_size
    layer_width = 2 * model.hidden_size + max(1, model.experts_per_token) * mlp_width  # With input and residual.
    sampler_bytes = min(sequences, tokens) * model.vocab_size * _SAMPLER_BYTES_PER_LOGIT
    return max(tokens * layer_width * BYTES_PER_ELEMENT, sampler_bytes)
