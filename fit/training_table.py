"""A table of measured training runs, and the job and layout of each."""

import dataclasses
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxsim.costs import Costs, Provenance
from jaxsim.errors import InputError
from jaxsim.fit.devices import check_same_gpu, named_gpu
from jaxsim.fit.table import Table, read_csv
from jaxsim.specs import Gpu, ModelShape, load_model
from jaxsim.training import RECOMPUTE, Job, Layout, TrainingScale, iteration, search, training_job
from jaxsim.training.recipe import check_choice

_REQUIRED = ("gpus", "global_batch")
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab", "gated_mlp", "experts", "top_k")
_DEGREES = {name: name for name in ("tp", "cp", "dp", "pp", "ep", "interleave")} | {"micro_batch": "micro_batch_size"}
_WHOLE = (*_SHAPE, *_DEGREES, "seq_len", "hb_domain_gpus", "sequence_parallel")
_NUMBERS = ("nic_gbps_per_gpu", "iteration_s")
_CHOICES = ("precision", "recompute", "dp_sharding", "preset", "attention", "overlap", "iteration_basis")
_TEXTS = ("run_id", "model", "gpu_type", "notes", *_CHOICES)
_PRECISIONS = dict.fromkeys(("16bit", "bf16", "fp16"), "bf16") | dict.fromkeys(("8bit", "fp8"), "fp8")
_ZERO_STAGES = {"none": 0, "optimizer": 1, "fsdp": 3} | {f"zero{stage}": stage for stage in range(4)}
_NUDGE = 1e-4


class Run(NamedTuple):
    name: str
    job: Job
    layout: Layout
    measured_s: float  # NaN if the table leaves it empty.
    is_timed: bool  # Its source gives seconds, rather than rounded TFLOP/s.

    def predicted_s(self, scale: TrainingScale | None = None) -> Float[Array, "*scales"]:
        return iteration(dataclasses.replace(self.job, scale=scale or self.job.scale), self.layout).time_s

    def shares(self, scale: TrainingScale | None = None) -> Float[np.ndarray, " ratios"]:
        """Of the measured time, what each ratio of `scale` accounts for. A time is linear in them between its kinks."""
        ratios = np.array(scale or TrainingScale())
        nudged = ratios[:, None] * (1 + _NUDGE * np.eye(len(ratios), len(ratios) + 1))
        times_s = np.asarray(self.predicted_s(TrainingScale(*nudged)))
        return (times_s[:-1] - times_s[-1]) / _NUDGE / self.measured_s


def is_training_table(columns: Iterable[str]) -> bool:
    return "global_batch" in columns


def read_training_table(path: str | Path) -> pd.DataFrame:
    """Indexed by line number, with every column that `set_up_run` reads. An empty cell is NaN, or "" if text."""
    table = Table(Path(path), read_csv(Path(path), dtype=str), Provenance([], {}, {}, []))
    table.require_columns(["gpu_type", *_REQUIRED, "iteration_s"])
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
    return rows.assign(run_id=rows.run_id.where(rows.run_id != "", "line " + rows.index.astype(str)))


def read_runs(path: str | Path, preset: str | None = None) -> list[Run]:
    return [set_up_run(row, preset=preset) for row in read_training_table(path).itertuples()]


def set_up_run(row: Any, gpu: Gpu | None = None, costs: Costs | None = None, preset: str | None = None) -> Run:
    """Of one row of the table. What it leaves empty of the layout is searched, and its time plays no part in that."""
    whole = {name: int(value) for name in _WHOLE if not math.isnan(value := getattr(row, name))}
    model, given = _model(row.model, whole), costs.gpu if costs else gpu
    if given is not None:
        check_same_gpu(row.gpu_type, given)
    sharding = _sharding(row.dp_sharding)
    if row.precision:
        check_choice("precision", row.precision, tuple(_PRECISIONS))
    job = training_job(
        model,
        None if costs else gpu or named_gpu(row.gpu_type),
        row.gpus,
        row.global_batch,
        costs=costs,
        preset=preset or row.preset or _usual_preset(row, model),
        seq_length=whole.get("seq_len"),
        precision=_PRECISIONS.get(row.precision),
        attention=row.attention or None,
        overlap={"": None, "none": ()}.get(row.overlap, row.overlap.replace(",", " ").split()),
        hb_domain_size=whole.get("hb_domain_gpus"),
        nic_bandwidth=None if math.isnan(row.nic_gbps_per_gpu) else f"{row.nic_gbps_per_gpu}Gb/s",
        gpu_memory_utilization=1.0,  # The run did fit.
    )
    fixed: dict[str, Any] = {field: whole.get(name) for name, field in _DEGREES.items()}
    fixed |= {"sequence_parallel": whole.get("sequence_parallel"), "zero_stage": sharding}
    if None in fixed.values() or not row.recompute:
        layout = search(job, 1, **fixed, recompute=row.recompute or None).best
    else:
        check_choice("recompute", row.recompute, RECOMPUTE)
        layout = Layout(**fixed, recompute=RECOMPUTE.index(row.recompute))
    return Run(row.run_id, job, layout, row.iteration_s, row.iteration_basis in ("", "reported"))


def _sharding(text: str) -> int | None:
    """The ZeRO stage, from a name such as fsdp, ZeRO-2, FSDP (ZeRO 2) or distributed optimizer."""
    if stage := re.search(r"(?:zero[\W_]*|^)([0-3])\b", text):
        return int(stage[1])
    name = next((name for name in _ZERO_STAGES if name in text), text)
    if name:
        check_choice("dp_sharding", name, tuple(_ZERO_STAGES))
    return _ZERO_STAGES.get(name)


def _model(name: str, whole: dict[str, int]) -> ModelShape:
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
    )


def _usual_preset(row: Any, model: ModelShape) -> str:
    """GPT on A100s is taken for the Megatron-LM of its time, unless the row uses what that lacked."""
    is_modern = model.gated_mlp or model.experts or row.cp > 1 or row.dp_sharding not in ("", "none")
    if is_modern or "a100" not in row.gpu_type.lower():
        return "default"
    return "megatron-2021" if "2021 software" in row.notes else "megatron-2022"
