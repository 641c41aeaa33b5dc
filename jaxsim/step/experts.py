"""The routed experts on the busiest GPU, which the others wait for."""

import math
from statistics import NormalDist

import numpy as np

from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.pack.served import served_s
from jaxsim.specs import ModelShape, Parallelism
from jaxsim.specs.parallelism import GATHERING, LOW_LATENCY
from jaxsim.step.shard import Shard

_LOW_LATENCY_TOKENS = 256  # vLLM's VLLM_MOE_DP_CHUNK_SIZE.


def experts_s(shard: Shard, group_tokens: Sizes) -> Seconds:
    """One layer, for the tokens of all the ranks."""
    model, parallelism, measured = shard.model, shard.parallelism, shard.kernels.moe
    rounds = dispatch_rounds(parallelism, group_tokens)
    if measured is not None:
        tokens = group_tokens / rounds
        # The module is of a GPU that holds a tensor-parallel slice of each expert.
        slices = parallelism.tensor / parallelism.expert_slices
        sizes = busiest_visits(model, parallelism, tokens), most_active_experts(model, parallelism, tokens)
        return rounds * measured(*(slices * size for size in sizes))
    return rounds * served_s(shard.hardware.pack, shard.moe_shape, pack_tokens(shard, group_tokens))


def pack_tokens(shard: Shard, group_tokens: Sizes) -> Sizes:
    """The tokens at which to read `shard.moe_shape`, in each round."""
    model, parallelism = shard.model, shard.parallelism
    tokens = group_tokens / dispatch_rounds(parallelism, group_tokens)
    if parallelism.all2all_backend != GATHERING:
        return busiest_visits(model, parallelism, tokens)
    # A pack's rows are the busiest GPU's already, under the profiler's routing. Only its balanced rows need the excess.
    return tokens if parallelism.expert_skew is None else tokens * load_excess(model, parallelism, tokens)


def dispatch_rounds(parallelism: Parallelism, group_tokens: Sizes) -> Sizes:
    """The low-latency kernels' buffers are small, so a large step runs its experts several times."""
    held_tokens = _LOW_LATENCY_TOKENS * parallelism.expert_gpus
    return np.maximum(group_tokens / (held_tokens if parallelism.all2all_backend == LOW_LATENCY else np.inf), 1)


def load_excess(model: ModelShape, parallelism: Parallelism, tokens: Sizes) -> Sizes:
    """The visits to the busiest GPU's experts, over those that perfect balance would give it."""
    tokens = np.maximum(tokens, 1)
    even = tokens * model.experts_per_token * parallelism.local_experts(model) / model.experts
    return busiest_visits(model, parallelism, tokens) / even


def busiest_visits(model: ModelShape, parallelism: Parallelism, tokens: Sizes) -> Sizes:
    """The most visits of a token to an expert that one GPU is expected to get."""
    local, chosen = parallelism.local_experts(model), model.experts_per_token / model.experts
    mean = tokens * chosen * local
    variance = mean * (1 - chosen) + (mean * parallelism.skew) ** 2 / local
    return np.minimum(
        _expected_most(mean, variance, model.experts / local), tokens * min(model.experts_per_token, local)
    )


def most_active_experts(model: ModelShape, parallelism: Parallelism, tokens: Sizes) -> Sizes:
    """The most experts whose weights one GPU is expected to read."""
    local, missed = parallelism.local_experts(model), 1 - model.experts_per_token / model.experts
    idle = missed**tokens
    if (skew := parallelism.skew) and missed:
        # Popularity is gamma distributed, at the scale with which one token leaves the right share idle.
        idle = np.exp(-np.logaddexp(0, np.log(np.maximum(tokens, 1e-300)) + _log_scale(missed, skew)) / skew**2)
    mean = local * (1 - idle)
    most = np.minimum(_expected_most(mean, mean * idle, model.experts / local), local)
    return np.minimum(most, busiest_visits(model, parallelism, tokens))


def _log_scale(missed: float, skew: float) -> float:
    exponent = max(-(skew**2) * math.log(missed), 1e-300)
    return exponent + math.log(-math.expm1(-exponent))


def _expected_most(mean: Sizes, variance: Sizes, gpus: float) -> Sizes:
    """Of so many counts: Blom's rule for normal ones, and Cornish and Fisher's term for the long tail of small ones."""
    deviations = NormalDist().inv_cdf((gpus - 3 / 8) / (gpus + 1 / 4))
    lean = np.maximum(2 * variance / np.maximum(mean, 1e-300) - 1, 0)  # A count's third cumulant, over its variance.
    most = mean + deviations * np.sqrt(variance) + max(deviations**2 - 1, 0) / 6 * lean
    return np.maximum(most, np.minimum(mean * gpus, 1))  # A token that goes anywhere goes whole.
