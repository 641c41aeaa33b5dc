"""Tables of closed-loop benchmarks: one row for each deployment and load, with its mean TTFT and TPOT."""

from jaxsim.fit.points.notes import points_notes
from jaxsim.fit.points.predict import predict_points
from jaxsim.fit.points.read import DEPLOYMENT, METRICS, is_points_table, read_points
from jaxsim.fit.points.setup import Point, set_up_points

__all__ = [
    "DEPLOYMENT",
    "METRICS",
    "Point",
    "is_points_table",
    "points_notes",
    "predict_points",
    "read_points",
    "set_up_points",
]
