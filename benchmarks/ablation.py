"""Four predictors of prefill attention, on the same held-out contexts of every per-model profile.

Prints a Markdown table of errors on single-request rows, and plots time against cached tokens.
"""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from fit_accuracy import per_model_profiles, print_table
from sklearn.ensemble import RandomForestRegressor

from jaxsim.fit import read_profile
from jaxsim.fit.holdout import Predictor, affordable_folds, held_out_errors
from jaxsim.fit.kernels.gate import has_enough_contexts, prefill_predictor
from jaxsim.fit.profiles.base import Measurements

DEGREES = (1, 2, 4)
NAMES = ("A: forest, all unmixed rows", "B: forest, single requests", "C: reference form", "D: default")
PLOTTED_TOKENS = (256, 1024)


def forest(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    def features(rows: pd.DataFrame) -> np.ndarray:
        return np.column_stack([rows.cached, rows.tokens**2])

    # In microseconds: scikit-learn stops splitting where the variance is under an absolute threshold.
    return RandomForestRegressor(random_state=0).fit(features(train), train.time_s * 1e6).predict(features(test)) / 1e6


def other_unmixed_rows(rows: Measurements) -> pd.DataFrame:
    """Steps without both prefill and decode, on the two features that the files' own columns give them.

    A decode's chunk size is 0, and so is that of Frontier's batches of several prefills.
    """
    others = [pd.DataFrame(columns=["tokens", "cached", "time_s"], dtype=float)]
    if "decode" in rows:
        equal = rows["decode"].query("context_sum == decodes * context_max")
        others.append(equal.assign(cached=equal.context_max))
    if "chunks" in rows:
        others.append(rows["chunks"].assign(tokens=0))
    return pd.concat(others)[["tokens", "cached", "time_s"]]


def predictors(rows: Measurements) -> dict[str, Predictor]:
    others = other_unmixed_rows(rows)

    def forest_on_all(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        held = set(rows["prefill"].cached) - set(train.cached)
        return forest(pd.concat([train, others[~others.cached.isin(held)]]), test)

    return dict(zip(NAMES, (forest_on_all, forest, *map(prefill_predictor, ("reference", "ramps"))), strict=True))


def scores(rows: Measurements) -> list[str]:
    prefills = rows["prefill"]
    if not has_enough_contexts(prefills):
        return ["too few contexts", *[""] * (len(NAMES) - 1)]
    folds = affordable_folds(prefills.cached)
    percents = [100 * held_out_errors(prefills, "cached", each, folds).abs() for each in predictors(rows).values()]
    return [f"{percent.mean():.1f} ({percent.max():.0f})" for percent in percents]


def plot(axes: plt.Axes, title: str, rows: Measurements) -> None:
    """Fits to all rows, drawn between the measured contexts and past them."""
    prefills, by_name = rows["prefill"], predictors(rows)
    sizes = np.unique(prefills.tokens[prefills.cached > 0])
    cached = np.linspace(0, 1.3 * prefills.cached.max(), 400).round()
    lines = {
        "Forest (B)": (by_name[NAMES[1]], {"color": "tab:orange"}),
        "Reference form (C)": (by_name[NAMES[2]], {"color": "tab:green", "linestyle": ":"}),
        "Default (D)": (by_name[NAMES[3]], {"color": "tab:blue"}),
    }
    chosen = [sizes[abs(sizes - wanted).argmin()] for wanted in PLOTTED_TOKENS]
    grid = pd.DataFrame({"tokens": np.repeat(chosen, len(cached)), "cached": np.tile(cached, len(chosen))})
    for label, (predict, style) in lines.items():
        times_us = 1e6 * np.asarray(predict(prefills, grid)).reshape(len(chosen), -1)
        axes.plot(cached, times_us.T, linewidth=1.3, **style)[0].set_label(label)
    for tokens, end_us in zip(chosen, times_us[:, -1], strict=True):
        axes.annotate(f"q = {tokens}", (cached[-1], end_us), (0, 3), textcoords="offset points", ha="right", fontsize=9)
    measured = prefills[prefills.tokens.isin(chosen)]
    axes.scatter(measured.cached, 1e6 * measured.time_s, s=10, color="black", zorder=3, label="Measured")
    axes.set(title=title, xlabel="KV: cached tokens", ylabel="Microseconds, one layer", ylim=(0, 1.1 * times_us.max()))
    axes.locator_params(nbins=6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", type=Path, help="a folder that holds llmservingsim/ and frontier/")
    parser.add_argument("--plot", type=Path, default=Path("ablation.png"), help="the image to write")
    arguments = parser.parse_args()

    table = []
    with tempfile.TemporaryDirectory() as scratch:
        sources = per_model_profiles(arguments.profiles, Path(scratch))
        figure, panels = plt.subplots(-(-len(sources) // 3), 3, figsize=(14, 8), layout="constrained")
        for source, axes in zip(sources, panels.flat, strict=False):
            by_degree = {tp: rows for tp, rows in read_profile(*source).by_degree.items() if tp in DEGREES}
            for degree, rows in by_degree.items():
                counts = f"{len(rows['prefill']):,}", f"{len(other_unmixed_rows(rows)):,}"
                table.append([source.folder.name, str(degree), *counts, *scores(rows)])
            degree = next(tp for tp, rows in by_degree.items() if has_enough_contexts(rows["prefill"]))
            plot(axes, f"{source.folder.name}, TP {degree}", by_degree[degree])
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(arguments.plot, dpi=90)
    print_table(["Profile", "TP", "Single-request rows", "Further rows in A", *NAMES], table)


if __name__ == "__main__":
    main()
