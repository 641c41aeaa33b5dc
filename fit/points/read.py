"""Reading a table of benchmarks."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.fit.engines import engine_refusal, named_engine
from jaxsim.fit.table import Table, read_csv

METRICS = ("mean_ttft_ms", "mean_tpot_ms")
LOAD = ("input_len", "output_len", "max_concurrency")
DEGREES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
DEPLOYMENT = ("model", "gpu", "quantization", *DEGREES, "enable_expert_parallel")
# What a table may record, and what is otherwise assumed.
TEXT_SETTINGS = ("engine_version", "kv_cache_dtype")
WHOLE_SETTINGS = ("max_num_seqs", "max_num_batched_tokens", "num_prompts", "replicas")
FRACTIONS = ("gpu_memory_utilization", "min_length_ratio")
_ENGINES = ("engine", "framework")
# What a row may have that is not modelled, or that makes it no closed loop.
_DESCRIPTIONS = (*_ENGINES, "backend", "mode", "speculative_method", "load", "request_rate")

_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


def is_points_table(columns: Iterable[str]) -> bool:
    return "max_concurrency" in columns


def read_points(path: str | Path) -> pd.DataFrame:
    """Indexed by line number, with every column that `set_up_points` reads. An empty setting is "", 0 or NaN.

    A row that cannot be simulated as it ran has a `refusal`.
    """
    path = Path(path)
    table = Table(path, read_csv(path, dtype=str), Provenance([], {}, {}, []))
    table.require_columns(["model", "gpu", *LOAD])
    metrics = [name for name in METRICS if name in table.rows]
    if not metrics:
        raise InputError(f"{path} has no measured column. Give it {' or '.join(METRICS)}.")
    texts = ["id", "model", "gpu", "quantization", "enable_expert_parallel", *TEXT_SETTINGS, *_DESCRIPTIONS]
    optional = [*texts, *DEGREES, *WHOLE_SETTINGS, *FRACTIONS]
    rows = table.rows.assign(**{name: None for name in optional if name not in table.rows})
    rows = rows.assign(**{name: rows[name].astype("string").fillna("").str.strip() for name in texts})
    rows = rows.assign(
        refusal=[_refusal(row) for row in rows[[*_DESCRIPTIONS, "engine_version"]].to_dict("records")],
        records_layout=rows[list(DEGREES)].notna().any(axis=1),
        # Sending all the prompts at once is a closed loop with a place for each.
        max_concurrency=rows.max_concurrency.fillna(rows.num_prompts.where(rows.load.str.lower() == "burst")),
    )
    # Other engines and loads spell these in their own ways, and a refused row's are never used.
    rows.loc[rows.refusal != "", [*LOAD, *DEGREES, *WHOLE_SETTINGS, *FRACTIONS]] = "1"
    table.rows = rows.fillna(dict.fromkeys(DEGREES, "1") | dict.fromkeys(WHOLE_SETTINGS, "0"))
    table.parse(sizes=[*LOAD, *DEGREES, *WHOLE_SETTINGS], numbers=[*metrics, *FRACTIONS])
    rows = table.rows
    for name in ("model", "gpu"):
        table.require(name, rows[name] != "", "a name or a path")
    for name in (*LOAD, *DEGREES):
        table.require(name, rows[name] >= 1, "a whole number of at least 1")
    for name in metrics:
        table.require(name, rows[name].isna() | rows[name].between(0, math.inf, "neither"), "a positive time, or empty")
    for name in FRACTIONS:
        table.require(name, rows[name].isna() | rows[name].between(0, 1), "from 0 to 1, or empty")
    expert_parallel = rows.enable_expert_parallel.replace("", "0").str.lower().map(_TRUTH)
    table.require("enable_expert_parallel", expert_parallel.notna(), "1 or 0")
    rows = rows.assign(
        id=rows.id.where(rows.id != "", "line " + rows.index.astype(str)),
        enable_expert_parallel=expert_parallel.astype(bool),
        **{name: rows[name].str.lower() for name in ("quantization", "kv_cache_dtype")},
    )
    settings = [*DEPLOYMENT, *TEXT_SETTINGS, *WHOLE_SETTINGS, *FRACTIONS, "records_layout", "refusal"]
    return rows[["id", *settings, *LOAD, *metrics]]


def _refusal(row: dict[Any, str]) -> str:
    engines = [*(row[name] for name in _ENGINES), named_engine(f"{row['backend']} {row['engine_version']}") or ""]
    if refusal := next(filter(None, map(engine_refusal, engines)), ""):
        return refusal
    if row["speculative_method"].lower() not in ("", "none"):
        return f"It used speculative decoding ({row['speculative_method']}), which is not modelled."
    if row["mode"].lower().startswith("disagg"):
        return "It is disaggregated, and a table's row is read as one pool. Give that run's own result file."
    if row["request_rate"].lower() not in ("", "inf"):
        return "It has a request_rate, and a table's row is read as a closed loop. Give that run's own result file."
    return ""


def row_digests(table: pd.DataFrame) -> list[str]:
    """Alike for the same load and times, however the table was saved and whatever it calls the row."""
    numbers = table.reindex(columns=[*LOAD, *METRICS]).to_numpy(float)
    return [hashlib.sha256(" ".join(f"{each:.6g}" for each in row).encode()).hexdigest()[:8] for row in numbers]
