"""A table of closed-loop benchmarks: one row for each deployment and load, with its mean TTFT and TPOT."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.errors import InputError
from jaxsim.fit.observation import ClosedLoop, Measurement, Observation
from jaxsim.fit.readers.settings import RECORDED_SETTINGS, engine_refusal, named_engine, settings_in
from jaxsim.fit.table import Table, empty_provenance, read_csv

METRICS = ("mean_ttft_ms", "mean_tpot_ms")
LOAD = ("input_len", "output_len", "max_concurrency")

# Rows that agree in model, GPU and these are of one deployment, which is their group. The values stand for empty cells.
_DEPLOYMENT = {
    "quantization": "",
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_expert_parallel": False,
}
# Columns that may show a row to be something else than one pool of plain vLLM in a closed loop.
_DESCRIPTIONS = (
    "engine",
    "framework",
    "backend",
    "engine_version",
    "mode",
    "speculative_method",
    "load",
    "request_rate",
)
_PRECISIONS = ("quantization", "kv_cache_dtype")


def is_benchmark_table(columns: Iterable[str]) -> bool:
    return "max_concurrency" in columns


def read_benchmark_table(path: Path) -> list[Observation]:
    """Read each row. A column that is named as a setting of `deploy` gives it, and an unknown column is ignored."""
    rows, observations, cells = _checked_rows(path), [], dict[str, str]()
    columns = [name for name in RECORDED_SETTINGS if name in rows]
    servers: dict[tuple[str, ...], dict[str, Any]] = {}  # Many rows share one, which is checked once.
    for line, row in rows.to_dict("index").items():
        name = row["id"] or f"line {line}"
        settings = {"model": row["model"], "gpu": row["gpu"]}
        if not row["refusal"]:  # Other engines spell their settings in their own ways.
            if (texts := tuple(row[column] for column in columns)) not in servers:
                servers[texts] = _settings(dict(zip(columns, texts, strict=True)), f"{path}, line {line}")
            settings |= servers[texts]
        load = ClosedLoop(
            **{size: row[size] for size in LOAD},
            num_prompts=row["num_prompts"] or None,
            min_length_ratio=None if math.isnan(row["min_length_ratio"]) else row["min_length_ratio"],
        )
        whole = _DEPLOYMENT | settings
        # Repeats are trials of one cell, which is named after the first.
        experiment = repr([sorted(whole.items()), load, row["engine_version"]])
        observations.append(
            Observation(
                name,
                settings,
                load,
                group=tuple(whole[column] for column in ("model", "gpu", *_DEPLOYMENT)),
                measured=Measurement({metric: row[metric] for metric in METRICS if metric in row}),
                cell=name if row["refusal"] else cells.setdefault(experiment, name),
                refusal=row["refusal"],
                engine_version=row["engine_version"],
            )
        )
    return observations


def _checked_rows(path: Path) -> pd.DataFrame:
    """The columns that are read, by line number, with the load and the times as numbers, and each row's `refusal`."""
    table = Table(path, read_csv(path, dtype=str), empty_provenance())
    table.require_columns(["model", "gpu", *LOAD])
    metrics = [name for name in METRICS if name in table.rows]
    if not metrics:
        raise InputError(f"{path} has no measured column. Give it {' or '.join(METRICS)}.")
    settings = [name for name in RECORDED_SETTINGS if name in table.rows]
    texts = list(dict.fromkeys(["id", "model", "gpu", *_DESCRIPTIONS, *settings]))
    load = [*LOAD, "num_prompts", "min_length_ratio"]
    rows = table.rows.reindex(columns=[*texts, *load, *metrics]).astype(object)
    rows = rows.assign(**{name: rows[name].astype("string").fillna("").str.strip() for name in texts})
    rows = rows.assign(
        refusal=[_refusal(row) for row in rows[list(_DESCRIPTIONS)].to_dict("records")],
        # Sending all the prompts at once is a closed loop with a place for each.
        max_concurrency=rows.max_concurrency.mask(
            rows.max_concurrency.isna() & (rows.load.str.lower() == "burst"), rows.num_prompts
        ),
        num_prompts=rows.num_prompts.mask(rows.num_prompts.isna(), "0"),
    )
    rows.loc[rows.refusal != "", load] = "1"  # A refused row's load is never used, and may be of another kind.
    table.rows = rows
    table.parse(sizes=[*LOAD, "num_prompts"], numbers=[*metrics, "min_length_ratio"])
    rows = table.rows
    for name in ("model", "gpu"):
        table.require(name, rows[name] != "", "a name or a path")
    for name in LOAD:
        table.require(name, rows[name] >= 1, "a whole number of at least 1")
    for name in metrics:
        table.require(name, rows[name].isna() | rows[name].between(0, math.inf, "neither"), "a positive time, or empty")
    shares = rows.min_length_ratio
    table.require("min_length_ratio", shares.isna() | shares.between(0, 1), "from 0 to 1, or empty")
    return rows


def _settings(texts: Mapping[str, str], source: str) -> dict[str, Any]:
    """The settings in a row's filled cells, converted and checked. Errors name `source`."""
    filled = {name: text for name, text in texts.items() if text}
    filled |= {name: filled[name].lower() for name in _PRECISIONS if name in filled}
    settings = {}
    for name, value in settings_in(filled, source).items():
        setting = RECORDED_SETTINGS[name]
        if setting.type in (int, float) and not setting.is_quantity:
            # Tables write 0 for a limit that was left at its default.
            if value == 0 and (setting.min or setting.above is not None) and name not in _DEPLOYMENT:
                continue
            setting.checked(value, f"{source}: {name}")
        settings[name] = value
    return settings


def _refusal(row: Mapping[Any, str]) -> str:
    """Why the row cannot be simulated as it ran; empty if it can."""
    engines = row["engine"], row["framework"], named_engine(f"{row['backend']} {row['engine_version']}")
    if refusal := next(filter(None, map(engine_refusal, engines)), ""):
        return refusal
    if row["speculative_method"].lower() not in ("", "none"):
        return f"It used speculative decoding ({row['speculative_method']}), which is not modelled."
    if row["mode"].lower().startswith("disagg"):
        return "It is disaggregated, and a table's row is read as one pool. Give that run's own result file."
    if row["request_rate"].lower() not in ("", "inf"):
        return "It has a request_rate, and a table's row is read as a closed loop. Give that run's own result file."
    return ""
