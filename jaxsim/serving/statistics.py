"""The statistics of `vllm bench serve`. Values are exact; derivatives of ranks and counts are smoothed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsim.module import Module
from jaxsim.serving.engine.token_gaps import TokenGaps
from jaxsim.workload import Column

PERCENTILES = {"median": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
_FRACTIONS = np.array(list(PERCENTILES.values()))
# A percentile moves as the samples within this many ranks of it do, as a fraction of all.
_RANK_WINDOWS = np.minimum(0.025, (1 - _FRACTIONS) / 2)
# A request's chance of meeting a limit falls off over this fraction of the limit.
_SLO_SOFTNESS = 0.02

Summary = dict[str, Array]


class Slo(Module):
    """A request counts towards goodput if it meets every limit that is given."""

    ttft_s: Float[ArrayLike, ""] | None = None
    tpot_s: Float[ArrayLike, ""] | None = None
    e2el_s: Float[ArrayLike, ""] | None = None


class Times(NamedTuple):
    sent_s: Float[Array, "*n"]
    scheduled_s: Float[Array, "*n"]
    first_token_s: Float[Array, "*n"]
    finish_s: Float[Array, "*n"]

    def latencies_s(self, output_tokens: Int[ArrayLike, "*n"]) -> dict[str, Float[Array, "*n"]]:
        return {
            "ttft": self.first_token_s - self.sent_s,
            "tpot": (self.finish_s - self.first_token_s) / jnp.maximum(output_tokens - 1, 1),
            "e2el": self.finish_s - self.sent_s,
        }


class Spread(NamedTuple):
    std_s: Float[Array, ""]
    percentiles_s: Float[Array, " percentiles"]


def gap_spread(gaps: TokenGaps) -> Spread:
    variance_s2 = ratio(gaps.sum_s2, gaps.total) - ratio(gaps.sum_s, gaps.total) ** 2
    return Spread(_root(variance_s2), gaps.percentiles_s(jnp.asarray(_FRACTIONS)))


def summarise(
    times: Times,
    itl: Spread,
    slo: Slo | None,
    served: Bool[Array, " n"],
    prompt_tokens: Int[ArrayLike, " n"],
    output_tokens: Int[Column, " n"],
) -> Summary:
    """Throughputs and latencies. As in vLLM, a statistic of no samples is 0."""
    latencies_s = {name: jnp.where(served, value, 0.0) for name, value in times.latencies_s(output_tokens).items()}
    first, last = jnp.argmax(served), jnp.argmax(jnp.where(served, times.finish_s, -jnp.inf))
    duration_s = jnp.where(served[first], times.finish_s[last] - times.sent_s[first], 0.0)
    completed, inputs, outputs = (jnp.sum(served * jnp.int64(each)) for each in (1, prompt_tokens, output_tokens))
    summary = {
        "duration": duration_s,
        "request_throughput": ratio(completed, duration_s),
        "output_throughput": ratio(outputs, duration_s),
        "total_token_throughput": ratio(inputs + outputs, duration_s),
    }
    for name, samples_s in latencies_s.items():
        counted = served & (output_tokens > 1) if name == "tpot" else served
        mean_s = mean(samples_s, counted)
        spread = Spread(_root(mean((samples_s - mean_s) ** 2, counted)), _percentiles(samples_s, counted))
        summary |= _described(name, mean_s, spread)
    decoding_s = jnp.sum(latencies_s["e2el"] - latencies_s["ttft"])
    summary |= _described("itl", ratio(decoding_s, outputs - completed), itl)
    if slo is not None:
        limits_s = {"ttft": slo.ttft_s, "tpot": slo.tpot_s, "e2el": slo.e2el_s}
        good = _count_within(
            [(latencies_s[name], limit) for name, limit in limits_s.items() if limit is not None], served
        )
        summary["request_goodput"] = ratio(good, duration_s)
    return summary


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """0 where the denominator is, in value and in derivative."""
    usable = jnp.asarray(denominator) != 0
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), 0.0)


def mean(samples: Float[Array, " n"], counted: Bool[Array, "*k n"]) -> Float[Array, "*k"]:
    return ratio(jnp.sum(jnp.where(counted, samples, 0.0), axis=-1), jnp.sum(counted, axis=-1))


def _root(variance: Array) -> Array:
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1.0)), 0.0)


def _described(name: str, mean_s: Array, spread: Spread) -> Summary:
    values_s = {"mean": mean_s, "std": spread.std_s, **dict(zip(PERCENTILES, spread.percentiles_s, strict=True))}
    return {f"{statistic}_{name}_ms": 1e3 * value_s for statistic, value_s in values_s.items()}


def _ranked(samples: Array, counted: Array, fractions: np.ndarray) -> tuple[Array, Array, Array]:
    """The samples just below and above each fraction, and the value between them."""
    # Floats that are not negative sort as their bits do, and XLA sorts integers four times as fast.
    bits = lax.sort(lax.bitcast_convert_type(jnp.where(counted, samples, jnp.inf), jnp.int64), is_stable=False)
    rank = fractions * (jnp.sum(counted) - 1)
    below, above = (
        jnp.where(jnp.any(counted), lax.bitcast_convert_type(bits[whole(rank).astype(int)], jnp.float64), 0.0)
        for whole in (jnp.floor, jnp.ceil)
    )
    return below, above, below + (rank - jnp.floor(rank)) * (above - below)


@jax.custom_jvp
def _percentiles(samples: Float[Array, " n"], counted: Bool[Array, " n"]) -> Float[Array, " percentiles"]:
    return _ranked(samples, counted, _FRACTIONS)[2]


@_percentiles.defjvp
def _percentiles_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    samples, counted = primals
    below, above, value = _ranked(samples, counted, _FRACTIONS + np.outer([-1, 0, 1], _RANK_WINDOWS))
    near = counted & (samples >= below[0, :, None]) & (samples <= above[2, :, None])
    return value[1], ratio(value[1], mean(samples, near)) * mean(tangents[0], near)


@jax.custom_jvp
def _count_within(limits: list[tuple[Array, Array]], served: Bool[Array, " n"]) -> Float[Array, ""]:
    for samples, limit in limits:
        served &= samples <= limit
    return jnp.sum(served, dtype=float)


@_count_within.defjvp
def _count_within_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def soft_count(limits: list[tuple[Array, Array]]) -> Array:
        chance = primals[1].astype(float)
        for samples, limit in limits:
            chance *= jax.nn.sigmoid((1 - samples / limit) / _SLO_SOFTNESS)
        return jnp.sum(chance)

    return _count_within(*primals), jax.jvp(soft_count, primals[:1], tangents[:1])[1]
