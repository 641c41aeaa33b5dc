"""Errors on closed-loop benchmarks of real servers: held out by deployment and by model, and with no calibration.

python benchmarks/points_accuracy.py DATA/benchmark_points.csv
"""

import sys
from collections.abc import Callable, Hashable
from pathlib import Path

from jaxsim.costs.servers import ErrorSpread
from jaxsim.fit.observation import Observation
from jaxsim.fit.points import error_spreads, fit_servers
from jaxsim.fit.prediction import predict, set_up_all
from jaxsim.fit.prediction.comparison import Prediction, comparison_rows
from jaxsim.fit.readers.benchmark_table import read_benchmark_table

TITLES = {
    "deployment": "Each deployment held out",
    "model": "Each model held out",
    "uncalibrated": "Kernel times alone",
    "shipped": "Shipped, on the rows that it was fitted to",
}
WORST = 6


def spread(predictions: list[Prediction], latency: str) -> ErrorSpread:
    return error_spreads(comparison_rows(predictions))[f"mean_{latency}_ms"]


def cells(predictions: list[Prediction]) -> str:
    """The median and p90 errors of TPOT and of TTFT."""
    return " | ".join("{:.1f} / {:.0f}".format(*spread(predictions, latency)) for latency in ("tpot", "ttft"))


def split(predictions: list[Prediction], key: Callable[[Observation], Hashable]) -> dict[Hashable, list[Prediction]]:
    parts = {}
    for prediction in predictions:
        parts.setdefault(key(prediction.observation), []).append(prediction)
    return parts


def print_tables(predictions: dict[str, list[Prediction]]) -> None:
    print("| | TPOT | TTFT |\n| --- | --- | --- |")
    for name, title in TITLES.items():
        print(f"| {title} | {cells(predictions[name])} |")

    print("\n| Model | Rows | TPOT | TTFT | TPOT, model held out | TTFT, model held out |\n|" + " --- |" * 6)
    seen, unseen = (split(predictions[name], lambda row: row.settings["model"]) for name in ("deployment", "model"))
    for model in sorted(seen):
        print(f"| {model} | {len(seen[model])} | {cells(seen[model])} | {cells(unseen[model])} |")

    print("\n| Deployment held out | Rows | TPOT | TTFT |\n| --- | --- | --- | --- |")
    deployments = split(predictions["deployment"], lambda row: row.group).values()
    for rows in sorted(deployments, key=lambda rows: spread(rows, "tpot"), reverse=True)[:WORST]:
        settings = rows[0].observation.settings
        words = [settings["model"], settings.get("quantization", ""), settings["gpu"]]
        words.append(f"TP {settings.get('tensor_parallel_size', 1)}")
        if settings.get("enable_expert_parallel"):
            words.append("EP")
        print(f"| {', '.join(words)} | {len(rows)} | {cells(rows)} |")


if __name__ == "__main__":
    table = read_benchmark_table(Path(sys.argv[1]))
    _, held_out = fit_servers(table)
    print_tables(held_out | {"shipped": predict(set_up_all(table))})
