"""Simulating every row of a table of benchmarks."""

import math
from collections.abc import Sequence

import pandas as pd

from jaxsim.fit.points.read import METRICS
from jaxsim.fit.points.setup import Point
from jaxsim.serving import serve


def predict_points(table: pd.DataFrame, points: Sequence[Point]) -> pd.DataFrame:
    """`id`, `metric`, `measured`, `predicted` and `reason`, for each row and metric, indexed by the row's line."""
    metrics = [name for name in METRICS if name in table]
    clusters, summaries = {}, {}
    records = []
    for line, point in zip(table.index, points, strict=True):
        predicted, reason = dict.fromkeys(metrics, math.nan), point.reason
        if point.deployment is not None and point.workload is not None:
            key = id(point.deployment), id(point.workload)
            if key not in summaries:
                if key[0] not in clusters:
                    clusters[key[0]] = point.deployment.cluster()
                summaries[key] = serve(clusters[key[0]], point.workload, log_rows=0).summary
            if (lost := point.requests - int(summaries[key]["completed"])) > 0:
                reason = f"The server would turn away {lost} of the {point.requests} requests."
            else:
                predicted = {name: float(summaries[key][name]) for name in metrics}
        records += [(line, point.id, name, table[name][line], predicted[name], reason) for name in metrics]
    return pd.DataFrame(records, columns=["line", "id", "metric", "measured", "predicted", "reason"]).set_index("line")
