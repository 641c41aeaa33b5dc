"""A table of measured training runs: one row for each job and layout, with its iteration time."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsim.errors import InputError
from jaxsim.fit.observation import ITERATION_TIME, Measurement, Observation, TrainingBatch
from jaxsim.fit.table import Table, empty_provenance, read_csv
from jaxsim.specs import Model, ModelShape, load_model
from jaxsim.training.recipe import check_choice

_REQUIRED = ("gpus", "global_batch")
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab", "gated_mlp", "experts", "top_k")
# Columns of whole numbers, each with the setting that it gives.
_WHOLE_SETTINGS = {
    **{name: name for name in ("tp", "cp", "dp", "pp", "ep", "interleave", "sequence_parallel")},
    "micro_batch": "micro_batch_size",
    "hb_domain_gpus": "hb_domain_size",
}
_WHOLE = (*_SHAPE, *_WHOLE_SETTINGS, "seq_len")
_NUMBERS = ("nic_gbps_per_gpu", ITERATION_TIME)
_CHOICES = ("precision", "recompute", "dp_sharding", "preset", "attention", "overlap", "iteration_basis")
_TEXTS = ("run_id", "model", "gpu_type", "release", "source", *_CHOICES)
_PRECISIONS = dict.fromkeys(("16bit", "bf16", "fp16"), "bf16") | dict.fromkeys(("8bit", "fp8"), "fp8")
_ZERO_STAGES = {"none": 0, "optimizer": 1, "fsdp": 3} | {f"zero{stage}": stage for stage in range(4)}
_YEAR = re.compile(r"\b20\d\d\b(?!\.\d{4})")  # Not the start of an arXiv number.


def is_training_table(columns: Iterable[str]) -> bool:
    return "global_batch" in columns


def read_training_table(path: Path) -> list[Observation]:
    """Read each row. An empty cell gives no setting, and an unknown column is ignored."""
    return [_observation(row) for row in _checked_rows(path).itertuples()]


def _checked_rows(path: Path) -> pd.DataFrame:
    """Every column that is read, by line number. An empty cell is NaN, or "" in a column of text."""
    table = Table(path, read_csv(path, dtype=str), empty_provenance())
    table.require_columns(["gpu_type", *_REQUIRED, ITERATION_TIME])
    rows = table.rows.assign(**{name: None for name in (*_WHOLE, *_NUMBERS, *_TEXTS) if name not in table.rows})
    rows = rows.assign(**{name: rows[name].astype("string").fillna("").str.strip() for name in _TEXTS})
    truths = {"true": "1", "yes": "1", "false": "0", "no": "0"}
    flags = {
        name: rows[name].astype("string").str.lower().replace(truths) for name in ("gated_mlp", "sequence_parallel")
    }
    table.rows = rows.assign(**flags, **{name: rows[name].str.lower() for name in _CHOICES})
    table.parse(sizes=_REQUIRED, numbers=[*_WHOLE, *_NUMBERS])
    rows = table.rows
    for name in _WHOLE:
        is_whole = rows[name].between(0, 2**40) & (rows[name] % 1 == 0)
        table.require(name, rows[name].isna() | is_whole, "a whole number, or empty")
    for name in _NUMBERS:
        table.require(name, rows[name].isna() | rows[name].between(0, math.inf, "neither"), "above 0, or empty")
    return rows


def _observation(row: Any) -> Observation:
    name = row.run_id or f"line {row.Index}"
    whole = {column: int(value) for column in _WHOLE if not math.isnan(value := getattr(row, column))}
    load = TrainingBatch(row.global_batch, whole.get("seq_len"))
    measured = Measurement({ITERATION_TIME: row.iteration_s}, is_derived=row.iteration_basis not in ("", "reported"))
    try:
        settings = _settings(row, whole)
    except InputError as error:
        return Observation(name, {}, load, row.model, measured, cell=name, refusal=str(error))
    return Observation(name, settings, load, settings["model"].name, measured, cell=name)


def _settings(row: Any, whole: dict[str, int]) -> dict[str, Any]:
    model, zero_stage = _model(row.model, whole), _zero_stage(row.dp_sharding)
    if row.precision:
        check_choice("precision", row.precision, tuple(_PRECISIONS))
    settings = {
        "model": model,
        "gpu": row.gpu_type,
        "gpus": row.gpus,
        "preset": row.preset or _usual_preset(row, model),
        "precision": _PRECISIONS.get(row.precision),
        "attention": row.attention or None,
        "overlap": {"": None, "none": ()}.get(row.overlap, row.overlap.replace(",", " ").split()),
        "nic_bandwidth": None if math.isnan(row.nic_gbps_per_gpu) else f"{row.nic_gbps_per_gpu}Gb/s",
        "recompute": row.recompute or None,
        "zero_stage": zero_stage,
        **{setting: whole.get(column) for column, setting in _WHOLE_SETTINGS.items()},
    }
    return {name: value for name, value in settings.items() if value is not None}


def _zero_stage(text: str) -> int | None:
    """The ZeRO stage, from a name such as fsdp, ZeRO-2, FSDP (ZeRO 2) or distributed optimizer."""
    if stage := re.search(r"(?:zero[\W_]*|^)([0-3])\b", text):
        return int(stage[1])
    name = next((name for name in _ZERO_STAGES if name in text), text)
    if name:
        check_choice("dp_sharding", name, tuple(_ZERO_STAGES))
    return _ZERO_STAGES.get(name)


def _model(name: str, whole: dict[str, int]) -> Model:
    """The model of the row's own dimensions, or else the one that it names."""
    if "layers" not in whole:
        return load_model(name)
    if missing := [size for size in ("hidden", "heads", "ffn_hidden", "vocab", "seq_len") if not whole.get(size)]:
        raise InputError(f"The row gives layers but not {', '.join(missing)}. Give them, or only the model's name.")
    hidden, heads, is_gated = whole["hidden"], whole["heads"], bool(whole.get("gated_mlp", 1))
    experts = whole.get("experts", 0) if whole.get("experts", 0) > 1 else 0
    return ModelShape(
        name,
        whole["layers"],
        hidden,
        heads,
        whole.get("kv_heads", heads),
        whole.get("head_dim", hidden // heads),
        whole["ffn_hidden"],
        whole["vocab"],
        whole["seq_len"],
        experts=experts,
        experts_per_token=whole.get("top_k", 0) if experts else 0,
        tied_embeddings=not is_gated,  # GPT ties them, and the large gated models do not.
        gated_mlp=is_gated,
    ).model()


def _usual_preset(row: Any, model: Model) -> str:
    """GPT on A100s is taken for the Megatron-LM of its time, unless the row uses what that lacked.

    The time is the year of the software's `release`, or else of the `source` that published the run.
    """
    is_modern = model.is_gated or model.experts or row.cp > 1 or row.dp_sharding not in ("", "none")
    if is_modern or "a100" not in row.gpu_type.lower():
        return "default"
    year = _YEAR.search(row.release) or _YEAR.search(row.source)
    return "megatron-2021" if year and int(year[0]) <= 2021 else "megatron-2022"
