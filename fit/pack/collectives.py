"""Fitting a collective: for each number of GPUs, a latency and a rising curve in bytes."""

import dataclasses

import numpy as np
import pandas as pd

from jaxsim.costs import Curve
from jaxsim.costs.pack import Collective, SpecSheet
from jaxsim.costs.pack.collective import ring_share
from jaxsim.fit.solver import UNFITTED, fit_weights

_REWEIGHTINGS = 3
_NOISE = 0.05  # Rows that miss by much more than this count for less in the next round.
_KNOTS_A_DOUBLING = 2


def fit_collective(kind: str, rows: pd.DataFrame, spec: SpecSheet) -> Collective:
    """`rows` have `gpus`, `bytes` and `time_s`."""
    counts, hops, link_bytes = [], [], []
    for gpus, measured in rows.groupby("gpus"):
        curve = _fit_time(measured["bytes"].to_numpy(), measured.time_s.to_numpy())
        latency_s, *steps_s = np.asarray(curve.weights)
        counts.append(int(gpus))  # type: ignore[call-overload]
        hops.append(latency_s / spec.link_latency_s)
        weights = np.array([0, *steps_s]) * spec.link_bytes_per_s / ring_share(kind, gpus)
        link_bytes.append(dataclasses.replace(curve, weights=weights.round(1)))
    return Collective(kind, spec.name, tuple(counts), np.round(hops, 4), tuple(link_bytes))


def _fit_time(tensor_bytes: np.ndarray, time_s: np.ndarray) -> Curve:
    sizes = np.unique(tensor_bytes)[::-1]
    _, largest = np.unique(np.ceil(np.log2(sizes) * _KNOTS_A_DOUBLING), return_index=True)
    curve = Curve(UNFITTED, tuple(sizes[largest]))
    basis, importance = curve.basis(tensor_bytes), np.ones(len(time_s))
    for _ in range(_REWEIGHTINGS):
        curve = fit_weights(curve, basis, time_s, importance)
        importance = 1 / np.hypot(curve(tensor_bytes) / time_s - 1, _NOISE)
    return curve
