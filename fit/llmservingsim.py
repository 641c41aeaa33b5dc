"""Reading LLMServingSim's profiles: `meta.yaml`, and a `tpN` folder of CSV files for each tensor-parallel size."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.fit.measurements import Measurements, Profile
from jaxsim.fit.table import Table
from jaxsim.specs import Gpu, ModelShape, load_gpu, load_model

_S_PER_US = 1e-6
_ONCE_A_STEP = ["embedding", "final_layernorm"]
_ATTENTION_SIZES = ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode"]
_RECORDED = ("model", "gpu", "variant", "vllm_version", "cuda_version", "profiler_version", "profiled_at")


def read_profiles(
    folders: list[Path], model: ModelShape | None, gpu_memory_bytes: int | None, use_skew: bool | None
) -> Profile:
    """Join profiles of one model on one GPU, each with tensor-parallel sizes of its own."""
    metas = [_read_meta(folder / "meta.yaml") for folder in folders]
    model = model or load_model(metas[0]["model"])
    provenance = Provenance(profiles=[], sha256={}, unusable_rows={}, notes=[])
    by_degree: dict[int, Measurements] = {}
    for folder, meta in zip(folders, metas, strict=True):
        if any(meta[key] != metas[0][key] for key in ("model", "hardware")):
            raise InputError(
                f"{folders[0]} and {folder} differ in model or GPU. A cost file holds one pair; fit them separately."
            )
        shards = {int(path.name[2:]): path for path in folder.glob("tp*/") if path.name[2:].isdecimal()}
        if not shards:
            raise InputError(f"{folder} has no folder such as tp1. Give the folder that holds meta.yaml and tpN.")
        _check_model(model, meta, folder)
        provenance.profiles.append(
            {"name": folder.resolve().name} | {key: str(meta[key]) for key in _RECORDED if key in meta}
        )
        with_skew = _claims_skew(meta, folder, provenance) if use_skew is None else use_skew
        for degree, path in sorted(shards.items()):
            model.check_tensor_parallel_size(degree)
            if degree in by_degree:
                raise InputError(f"{path} repeats tensor-parallel size {degree}. Give one profile of each size.")
            by_degree[degree] = _read_shard(path, model, provenance, with_skew)
    return Profile(model, _gpu(metas[0]["hardware"], gpu_memory_bytes), provenance, dict(sorted(by_degree.items())))


def _read_meta(path: Path) -> dict[str, Any]:
    try:
        meta = yaml.safe_load(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a folder with meta.yaml and tpN.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(meta, dict) or not all(isinstance(meta.get(key), str) for key in ("model", "hardware")):
        raise InputError(f"{path} must name the `model` and the `hardware`.")
    if meta.get("variant", "bf16") not in ("bf16", "fp16"):
        raise InputError(f"{path} is a profile of the {meta['variant']} variant. Only bf16 and fp16 are modelled.")
    return meta


def _claims_skew(meta: dict[str, Any], folder: Path, provenance: Provenance) -> bool:
    """A `skew.csv` beside a manifest that says none was measured is left from some other profiling run."""
    match meta:
        case {"skew_profile": {"enabled": False}}:
            if any(folder.glob("tp*/skew.csv")):
                provenance.notes.append(
                    "skew.csv was left out, because meta.yaml says that this profile did not measure it. "
                    "Give --skew to use it."
                )
            return False
    return True


def _check_model(model: ModelShape, meta: dict[str, Any], folder: Path) -> None:
    """The profiler records the heads and vocabulary of one GPU's shard. Both must be the same part of the model's."""
    match meta:
        case {"engine_effective": {"hf_overrides": {"num_attention_heads": int(heads), "vocab_size": int(vocab)}}}:
            if heads < 1 or model.heads % heads or abs(model.vocab_size * heads / model.heads - vocab) >= 1:
                raise InputError(
                    f"{folder} measured a shard with {heads} heads and a vocabulary of {vocab}, which is not one of "
                    f"{model.name}. Give the config.json of {meta['model']} as --model."
                )


def _gpu(name: str, memory_bytes: int | None) -> Gpu:
    try:
        known = load_gpu(name)
    except InputError as error:
        if memory_bytes is None:
            raise InputError(f"{error} For another, give its memory, such as --gpu-memory 48GiB.") from error
        return Gpu(name.lower(), memory_bytes)
    return known if memory_bytes is None else dataclasses.replace(known, memory_bytes=memory_bytes)


def _read_shard(folder: Path, model: ModelShape, provenance: Provenance, use_skew: bool) -> Measurements:
    needed = [
        *_ONCE_A_STEP,
        "layernorm",
        "qkv_proj",
        "o_proj",
        *([] if model.experts else ["gate_up_proj", "down_proj"]),
    ]
    dense_s = _read_operators(folder / "dense.csv", "tokens", needed, provenance)
    head_s = _read_operators(folder / "per_sequence.csv", "sequences", ["lm_head", "sampler"], provenance)
    has_moe = model.experts > 0 and (folder / "moe.csv").exists()
    return Measurements(
        layer=_total(dense_s.drop(columns=_ONCE_A_STEP), {"layernorm": 2}),
        embedding=_total(dense_s[_ONCE_A_STEP], {}),
        head=_total(head_s, {}),
        attention=_read_attention(folder, provenance, use_skew),
        moe=_read_moe(folder / "moe.csv", model, provenance) if has_moe else None,
    )


def _read_operators(path: Path, size: str, needed: list[str], provenance: Provenance) -> pd.DataFrame:
    """Seconds, with a row for each size and a column for each operator."""
    table = Table(path, provenance, labels=["layer"], sizes=[size], times=["time_us"])
    table.drop(table.rows[size] == 0, "no work")
    if missing := sorted(set(needed) - set(table.rows.layer)):
        raise InputError(f"{path} has no usable rows for {', '.join(missing)}. Is it a profile of this model?")
    operators = table.rows.groupby(size).layer.transform("nunique")
    table.drop(operators < table.rows.layer.nunique(), "another operator is missing at this size")
    if table.rows.empty:
        raise InputError(f"{path} has no number of {size} at which every operator was measured.")
    return table.rows.pivot_table(index=size, columns="layer", values="time_us") * _S_PER_US


def _total(operators_s: pd.DataFrame, repeats: Mapping[str, int]) -> pd.DataFrame:
    time_s = operators_s.to_numpy() @ [repeats.get(name, 1) for name in operators_s.columns]
    return pd.DataFrame({"size": operators_s.index, "time_s": time_s})


def _read_attention(folder: Path, provenance: Provenance, use_skew: bool) -> pd.DataFrame:
    path = folder / "attention.csv"
    table = Table(path, provenance, sizes=_ATTENTION_SIZES, times=["time_us"])
    table.drop(table.rows.prefill_chunk + table.rows.n_decode == 0, "no work")
    equal = table.rows
    prefills, decodes = equal.prefill_chunk > 0, equal.n_decode > 0
    for kind, is_kind, context in (
        ("prefill", prefills & ~decodes, "kv_prefill"),
        ("decode", ~prefills & decodes, "kv_decode"),
        ("mixed", prefills & decodes, "kv_decode"),
    ):
        if equal[context][is_kind].nunique() < 2:
            raise InputError(f"{path} needs {kind} rows at two or more values of {context}, to give a slope.")
    rows = _attention_rows(equal, equal.n_decode * equal.kv_decode, equal.time_us)
    if not (use_skew and (folder / "skew.csv").exists()):
        return rows
    return pd.concat([rows, _read_skew(folder / "skew.csv", equal, provenance)], ignore_index=True)


def _read_skew(path: Path, equal: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    table = Table(path, provenance, sizes=["pc", "kp", "n", "kv_big", "nb", "kvs"], times=["t_max_us", "t_skew_us"])
    rows = table.rows
    table.drop((rows.n == 0) | (rows.nb == 0) | (rows.nb > rows.n) | (rows.kvs > rows.kv_big), "not a possible batch")
    table.rows = table.rows.rename(columns=dict(zip(["pc", "kp", "n", "kv_big"], _ATTENTION_SIZES, strict=True)))
    # The profiler sums this file's iterations but averages attention.csv's. Batches in both give the factor.
    in_both = table.rows.merge(equal, on=_ATTENTION_SIZES)
    factor = (in_both.t_max_us / in_both.time_us).median()
    if in_both.empty:
        table.drop(table.rows.n_decode > 0, "no batch is in attention.csv too, to set the scale")
    else:
        provenance.notes.append(
            f"{table.name} was divided by {factor:.2f}, its ratio to attention.csv on batches that are in both."
        )
    rows = table.rows
    return _attention_rows(
        rows, rows.nb * rows.kv_decode + (rows.n_decode - rows.nb) * rows.kvs, rows.t_skew_us / factor
    )


def _attention_rows(rows: pd.DataFrame, context_sum: pd.Series, time_us: pd.Series) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "tokens": rows.prefill_chunk,
            "cached": rows.kv_prefill,
            "decodes": rows.n_decode,
            "context_sum": context_sum,
            "context_max": rows.kv_decode * (rows.n_decode > 0),
            "time_s": time_us * _S_PER_US,
        }
    )


def _read_moe(path: Path, model: ModelShape, provenance: Provenance) -> pd.DataFrame:
    table = Table(path, provenance, sizes=["tokens", "activated_experts"], times=["time_us"])
    most = (table.rows.tokens * model.experts_per_token).clip(upper=model.experts)
    table.drop(~table.rows.activated_experts.between(1, most), "these tokens cannot activate that many experts")
    rows = table.rows
    if rows.empty:
        raise InputError(f"{path} has no usable rows.")
    return pd.DataFrame(
        {
            "assignments": rows.tokens * model.experts_per_token,
            "experts": rows.activated_experts,
            "time_s": rows.time_us * _S_PER_US,
        }
    )
