"""Fitting a collective: for each number of GPUs, a latency and a rising curve in bytes."""

import dataclasses

import numpy as np
import pandas as pd

from jaxsim.costs import Curve
from jaxsim.costs.pack import Collective, SpecSheet
from jaxsim.costs.pack.collective import least_link_bytes, ring_share
from jaxsim.errors import InputError
from jaxsim.fit.pack.rows import ByRow
from jaxsim.fit.solver import UNFITTED, fit_weights

_REWEIGHTINGS = 3
_NOISE = 0.05  # Rows that miss by much more than this count for less in the next round.
_KNOTS_A_DOUBLING = 2


def fit_collective(kind: str, rows: pd.DataFrame, spec: SpecSheet) -> Collective:
    """`rows` have `gpus`, `bytes` and `time_s`."""
    if spec.link_latency_s == 0:
        raise InputError(f"Collectives are fitted in hops of the link's latency. Give {spec.name} one above 0.")
    counts, hops, link_bytes = np.unique(rows.gpus).astype(int).tolist(), [], []
    for gpus in counts:
        tensor_bytes, time_s = rows.loc[rows.gpus == gpus, ["bytes", "time_s"]].to_numpy(float).T
        s_per_byte = ring_share(kind, gpus) / spec.link_bytes_per_s
        curve = _fit_rest(tensor_bytes, time_s, least_link_bytes(kind, tensor_bytes) * s_per_byte)
        latency_s, *steps_s = np.asarray(curve.weights)
        hops.append(latency_s / spec.link_latency_s)
        weights = np.array([0, *steps_s]) / s_per_byte + least_link_bytes(kind, np.diff(curve.knots, prepend=0))
        link_bytes.append(dataclasses.replace(curve, weights=weights.round(1)))
    return Collective(kind, spec.name, tuple(counts), np.round(hops, 4), tuple(link_bytes))


def _fit_rest(tensor_bytes: ByRow, time_s: ByRow, least_s: ByRow) -> Curve:
    """The time beyond `least_s`, with errors relative to the whole."""
    sizes = np.unique(tensor_bytes)[::-1]
    _, largest = np.unique(np.ceil(np.log2(sizes) * _KNOTS_A_DOUBLING), return_index=True)
    curve = Curve(UNFITTED, tuple(sizes[largest]))
    rest_s = np.maximum(time_s - least_s, 1e-6 * time_s)
    trust = np.ones(len(time_s))
    for _ in range(_REWEIGHTINGS):
        curve = fit_weights(curve, curve.basis(tensor_bytes), rest_s, trust * (rest_s / time_s) ** 2)
        trust = 1 / np.hypot((curve(tensor_bytes) - rest_s) / time_s, _NOISE)
    return curve
