"""The kernels of a step other than attention, each for the whole model."""

from dataclasses import replace

from jaxsim.costs.derived import streaming_s
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.numbers import as_float
from jaxsim.costs.pack.served import served_s
from jaxsim.specs import BYTES_PER_WEIGHT
from jaxsim.step.experts import experts_s
from jaxsim.step.hardware import Hardware
from jaxsim.step.shard import Shard

_SAMPLER_BYTES_PER_LOGIT = 2 + 4 + 4  # It reads the logits, writes them in 32 bits, and reads those.
_SIDE_STREAM_TOKENS = 256  # Up to here, vLLM runs shared experts beside the routed ones.


def by_tokens_s(shard: Shard, tokens: Sizes) -> dict[str, Seconds]:
    """Those whose time follows the step's tokens."""
    model, kernels, pack = shard.model, shard.kernels, shard.hardware.pack
    dense_s = {name: count * served_s(pack, shape, tokens) for name, (count, shape) in shard.gemms.items()}
    for name, (count, bytes_per_token) in shard.streams.items():
        dense_s[name] = count * stream_s(shard.hardware, tokens * bytes_per_token)
    is_alone = tokens > _SIDE_STREAM_TOKENS
    for name in [name for name in dense_s if name.startswith("shared_")]:
        dense_s[name] = is_alone * dense_s[name] + ~is_alone * _weights_s(shard, name)
    if kernels.layer is not None:
        dense_s["dense_layers"] = model.layers * kernels.layer(tokens)
    if kernels.embedding is not None:
        dense_s["embedding"] = kernels.embedding(tokens)
    return dense_s | (_experts(shard, tokens) if model.experts and shard.parallelism.data == 1 else {})


def by_group_tokens_s(shard: Shard, group_tokens: Sizes) -> dict[str, Seconds]:
    """Those that follow the tokens of all ranks together."""
    return _experts(shard, group_tokens) if shard.parallelism.data > 1 else {}


def by_sequences_s(shard: Shard, sequences: Sizes) -> dict[str, Seconds]:
    """Those that run on one token of each sequence."""
    logits = sequences * shard.model.vocab_size
    if shard.kernels.head is None:
        return {
            "lm_head": shard.hardware.pack.gemm_s(shard.head_shape, sequences),
            "sampler": sampler_s(shard.hardware, logits),
        }
    return {"lm_head_and_sampler": shard.kernels.head(sequences)}


def stream_s(hardware: Hardware, moved_bytes: Sizes) -> Seconds:
    return _moving_s(hardware, moved_bytes) + hardware.terms.launch_s


def sampler_s(hardware: Hardware, logits: Sizes) -> Seconds:
    """Greedy sampling, as the profiles measure it."""
    return _moving_s(hardware, logits * _SAMPLER_BYTES_PER_LOGIT) + hardware.terms.sampler_launch_s


def _moving_s(hardware: Hardware, moved_bytes: Sizes) -> Seconds:
    return streaming_s(hardware.terms, moved_bytes, hardware.gpu.l2_cache_bytes, hardware.memory_bandwidth_bytes_per_s)


def _weights_s(shard: Shard, name: str) -> Seconds | float:
    """What a kernel on a side stream still costs the others: the memory's bandwidth."""
    if name not in shard.gemms:
        return 0.0
    count, shape = shard.gemms[name]
    return count * shape.n * shape.k * BYTES_PER_WEIGHT[shape.precision] / shard.hardware.memory_bandwidth_bytes_per_s


def _experts(shard: Shard, tokens: Sizes) -> dict[str, Seconds]:
    model = shard.model
    _, moe_layers = model.split_by_mlp(range(model.layers))
    parts_s = (
        count * experts_s(replace(shard, model=replace(model, expert_precision=precision)), tokens)
        for precision, count in model.layers_by_precision("experts", moe_layers).items()
    )
    return {"experts": as_float(sum(parts_s))}
