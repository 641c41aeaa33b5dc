"""The kernels of a step other than attention, each for the whole model."""

from jaxsim.costs import Calibration
from jaxsim.costs.derived import streaming_s
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.step.experts import experts_s
from jaxsim.step.hardware import Hardware
from jaxsim.step.shard import Shard

_SAMPLER_BYTES_PER_LOGIT = 2 + 4 + 4  # It reads the logits, writes them in 32 bits, and reads those.


def by_tokens_s(shard: Shard, calibration: Calibration, tokens: Sizes) -> dict[str, Seconds]:
    """Those whose time follows the step's tokens."""
    model, kernels, pack = shard.model, shard.kernels, shard.hardware.pack
    dense_s = {name: count * pack.gemm_s(shape, tokens) for name, (count, shape) in shard.gemms.items()}
    for name, (count, bytes_per_token) in shard.streams.items():
        dense_s[name] = count * stream_s(shard.hardware, tokens * bytes_per_token)
    if kernels.layer is not None:
        dense_s["dense_layers"] = model.layers * kernels.layer(tokens)
    if kernels.embedding is not None:
        dense_s["embedding"] = kernels.embedding(tokens)
    times_s = {
        name: (calibration.moe if name == "router" else calibration.dense) * time_s for name, time_s in dense_s.items()
    }
    return times_s | (_experts(shard, calibration, tokens) if model.experts and shard.parallelism.data == 1 else {})


def by_group_tokens_s(shard: Shard, calibration: Calibration, group_tokens: Sizes) -> dict[str, Seconds]:
    """Those that follow the tokens of all ranks together."""
    return _experts(shard, calibration, group_tokens) if shard.parallelism.data > 1 else {}


def by_sequences_s(shard: Shard, calibration: Calibration, sequences: Sizes) -> dict[str, Seconds]:
    """Those that run on one token of each sequence."""
    logits = sequences * shard.model.vocab_size
    if shard.kernels.head is None:
        times_s = {
            "lm_head": calibration.head * shard.hardware.pack.gemm_s(shard.head_shape, sequences),
            "sampler": calibration.head * sampler_s(shard.hardware, logits),
        }
    else:
        times_s = {"lm_head_and_sampler": calibration.head * shard.kernels.head(sequences)}
    times_s["host"] = calibration.step_s + calibration.sequence_s * sequences
    return times_s


def stream_s(hardware: Hardware, moved_bytes: Sizes) -> Seconds:
    return _moving_s(hardware, moved_bytes) + hardware.terms.launch_s


def sampler_s(hardware: Hardware, logits: Sizes) -> Seconds:
    """Greedy sampling, as the profiles measure it."""
    return _moving_s(hardware, logits * _SAMPLER_BYTES_PER_LOGIT) + hardware.terms.sampler_launch_s


def _moving_s(hardware: Hardware, moved_bytes: Sizes) -> Seconds:
    return streaming_s(hardware.terms, moved_bytes, hardware.gpu.l2_cache_bytes, hardware.memory_bandwidth_bytes_per_s)


def _experts(shard: Shard, calibration: Calibration, tokens: Sizes) -> dict[str, Seconds]:
    return {"experts": calibration.moe * shard.model.moe_layers * experts_s(shard, tokens)}
