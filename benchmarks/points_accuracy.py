"""Errors on closed-loop benchmarks of real servers: held out by deployment and by model, and with no calibration.

python benchmarks/points_accuracy.py DATA/benchmark_points.csv
"""

import sys

import pandas as pd

from jaxsim.fit.points import DEPLOYMENT, predict_points, read_points, set_up_points
from jaxsim.fit.points.calibrate import error_spreads, fit_servers

TITLES = {
    "deployment": "Each deployment held out",
    "model": "Each model held out",
    "uncalibrated": "Kernel times alone",
    "shipped": "Shipped, on the rows that it was fitted to",
}
WORST = 6


def cells(predictions: pd.DataFrame) -> str:
    errors = error_spreads(predictions)
    return " | ".join("{:.1f} / {:.0f}".format(*errors[f"mean_{name}_ms"]) for name in ("tpot", "ttft"))


def print_tables(table: pd.DataFrame, predictions: dict[str, pd.DataFrame]) -> None:
    print("| | TPOT | TTFT |\n| --- | --- | --- |")
    for name, title in TITLES.items():
        print(f"| {title} | {cells(predictions[name])} |")

    print("\n| Model | Rows | TPOT | TTFT | TPOT, model held out | TTFT, model held out |\n|" + " --- |" * 6)
    for model, rows in table.groupby("model"):
        both = " | ".join(cells(predictions[name].loc[rows.index]) for name in ("deployment", "model"))
        print(f"| {model} | {len(rows)} | {both} |")

    print("\n| Deployment held out | Rows | TPOT | TTFT |\n| --- | --- | --- | --- |")
    groups = [(rows, predictions["deployment"].loc[rows.index]) for _, rows in table.groupby(list(DEPLOYMENT))]
    for rows, held_out in sorted(groups, key=lambda group: error_spreads(group[1])["mean_tpot_ms"])[::-1][:WORST]:
        first = rows.iloc[0]
        split = f"TP {first.tensor_parallel_size}{', EP' * bool(first.enable_expert_parallel)}"
        print(f"| {first.model}, {first.quantization}, {first.gpu}, {split} | {len(rows)} | {cells(held_out)} |")


if __name__ == "__main__":
    points = read_points(sys.argv[1])
    shipped = predict_points(points, set_up_points(points))
    print_tables(points, fit_servers(points)[1] | {"shipped": shipped})
