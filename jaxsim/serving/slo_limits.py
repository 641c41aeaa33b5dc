"""Limits on a run's latency statistics, and whether a run is long enough to be judged by them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from jaxsim.errors import InputError, suggest
from jaxsim.module import Module
from jaxsim.serving.statistics import PERCENTILES, Slo, Summary

LATENCIES = tuple(
    f"{statistic}_{latency}_ms" for latency in ("ttft", "tpot", "itl", "e2el") for statistic in ("mean", *PERCENTILES)
)
# An engine starts empty, and takes about one end-to-end latency to fill. A run must last this many.
STEADY_LATENCIES = 4


class SloLimits(Module):
    """Upper limits on statistics, and the share of the requests that must meet an SLO.

    Attributes:
        limits_ms: Milliseconds, by the names in `LATENCIES`.
        slo: Limits on each request, or None.
        attainment: The share of the requests that must meet `slo`.
    """

    limits_ms: dict[str, Float[ArrayLike, ""]]
    slo: Slo | None
    attainment: Float[ArrayLike, ""]

    @property
    def names(self) -> tuple[str, ...]:
        """The statistics that are limited."""
        names = tuple(sorted(self.limits_ms))
        return names if self.slo is None else (*names, "slo_attainment")

    def excess(self, summary: Summary) -> Float[Array, " names"]:
        """For each of `names`, the logarithm of its ratio to its limit. It is positive if the limit is broken."""
        ratios: list[Any] = [summary[name] / self.limits_ms[name] for name in sorted(self.limits_ms)]
        if self.slo is not None:  # The share is a quotient, so it may fall short of a whole count by rounding.
            ratios.append(self.attainment / (summary["slo_attainment"] + 1e-12))
        return jnp.log(jnp.maximum(jnp.array(ratios, float), 1e-300))


def slo_limits_of(slo: Slo | None, attainment: Any, limits_ms: dict[str, Any]) -> SloLimits:
    """Check the limits that a user gave, as far as their values are known."""
    for name, limit_ms in limits_ms.items():
        if name not in LATENCIES:
            raise InputError(f"{name!r} is not a statistic of latency. {suggest(name, LATENCIES)}")
        if not isinstance(limit_ms, Tracer) and not 0 < limit_ms < math.inf:
            raise InputError(f"The limit on {name} is {limit_ms}; give a positive, finite number of milliseconds.")
    if not isinstance(attainment, Tracer) and not 0 < attainment <= 1:
        raise InputError(f"The attainment is {attainment}; give a share of the requests above 0, up to 1.")
    return SloLimits({name: 1.0 * limit_ms for name, limit_ms in limits_ms.items()}, slo, 1.0 * attainment)


def limits_of(texts: Sequence[str]) -> dict[str, float]:
    """Parse the values of `--limit`, such as "p99_ttft_ms:500", into milliseconds by statistic."""
    limits_ms = {}
    for text in " ".join(texts).replace(",", " ").split():
        name, _, milliseconds = text.lower().replace("=", ":").partition(":")
        name = name.replace("-", "_").removesuffix("_ms") + "_ms"
        if name in limits_ms:
            raise InputError(f"--limit {name} is given twice. Keep one.")
        try:
            limits_ms[name] = float(milliseconds)
        except ValueError:
            raise InputError(f"--limit {text}: give a statistic and milliseconds, as in p99_ttft_ms:500.") from None
    return limits_ms


def is_steady(requests: int, request_rate: Any, latency_s: Any) -> Any:
    """Whether so many requests at this rate and mean latency are enough to reach a steady state."""
    return requests >= STEADY_LATENCIES * request_rate * latency_s


def check_steady(requests: int, request_rate: float, latency_s: float) -> None:
    """Refuse a run that is too short to reach a steady state."""
    if not is_steady(requests, request_rate, latency_s):
        enough = float(f"{2 * STEADY_LATENCIES * request_rate * latency_s:.2g}")
        raise InputError(
            f"{requests:,} requests are too few to show a steady state: at {request_rate:.3g} a second they are all "
            f"sent in {requests / request_rate:.3g} s, and one takes {latency_s:.3g} s. "
            f"Give about {enough:,.0f} or more, with --num-prompts or a longer trace."
        )
