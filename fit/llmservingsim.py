"""Reading LLMServingSim's profiles: `meta.yaml`, and a `tpN` folder of CSV files for each tensor-parallel size."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.files import read_text
from jaxsim.fit.measurements import Reading, attention_readings
from jaxsim.fit.pack.usable import TOO_FAST
from jaxsim.fit.peak import Peak
from jaxsim.fit.table import S_PER_US, Table, read_csv
from jaxsim.specs import ModelShape

_ONCE_A_STEP = ["embedding", "final_layernorm"]
_ATTENTION_SIZES = ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode"]
_RECORDED = ("model", "gpu", "variant", "vllm_version", "cuda_version", "profiler_version", "profiled_at")
# skew.csv is read with attention.csv, and skew_fit.csv is that project's own fit.
_FILES = ("dense.csv", "per_sequence.csv", "attention.csv", "moe.csv", "skew.csv", "skew_fit.csv")


def is_llmservingsim(path: Path) -> bool:
    """Only its place says which model, GPU and tensor-parallel size a file is of."""
    in_shard = re.fullmatch(r"tp\d+", path.resolve().parent.name) is not None
    return in_shard and path.name in _FILES and (_folder(path) / "meta.yaml").exists()


def read_manifests(files: Sequence[Path]) -> dict[Path, dict[str, Any]]:
    """Each profile's `meta.yaml`, by its folder."""
    return {folder: _read_meta(folder / "meta.yaml") for folder in dict.fromkeys(map(_folder, files))}


def read_llmservingsim(
    files: Sequence[Path], peak: Peak, provenance: Provenance, use_skew: bool | None
) -> list[Reading]:
    readings = []
    for folder, meta in read_manifests(files).items():
        _check_model(peak.model, meta, folder)
        provenance.profiles.append({"name": folder.name} | {key: str(meta[key]) for key in _RECORDED if key in meta})
        with_skew = _claims_skew(meta, folder, provenance) if use_skew is None else use_skew
        for path in files:
            if _folder(path) == folder:
                readings += _read_file(path, peak, provenance, with_skew)
    return readings


def _folder(path: Path) -> Path:
    return path.resolve().parent.parent


def _read_meta(path: Path) -> dict[str, Any]:
    text = read_text(path, "a profile's manifest")
    try:
        meta = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(meta, dict) or not all(isinstance(meta.get(key), str) for key in ("model", "hardware")):
        raise InputError(f"{path} must name the `model` and the `hardware`.")
    if meta.get("variant", "bf16") not in ("bf16", "fp16"):
        raise InputError(f"{path} is a profile of the {meta['variant']} variant. Only bf16 and fp16 are read.")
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
    remedy = f"Give the config.json of {meta['model']} as --model."
    if model.precisions != {"bf16"}:
        raise InputError(f"{folder} measured 16-bit weights, and {model.name} is quantised. {remedy}")
    match meta:
        case {"engine_effective": {"hf_overrides": {"num_attention_heads": int(heads), "vocab_size": int(vocab)}}}:
            if heads < 1 or model.heads % heads or abs(model.vocab_size * heads / model.heads - vocab) >= 1:
                raise InputError(
                    f"{folder} measured a shard with {heads} heads and a vocabulary of {vocab}, which is not one of "
                    f"{model.name}. {remedy}"
                )


def _read_file(path: Path, peak: Peak, provenance: Provenance, use_skew: bool) -> list[Reading]:
    match path.name:
        case "dense.csv":
            mlp = [] if peak.model.experts else ["gate_up_proj", "down_proj"]
            needed = [*_ONCE_A_STEP, "layernorm", "qkv_proj", "o_proj", *mlp]
            table = _open(path, peak, provenance, labels=["layer"], sizes=["tokens"])
            operators_s = _operators_s(table, "tokens", needed, peak)
            return [
                Reading("layer", _total(table, operators_s.drop(columns=_ONCE_A_STEP), {"layernorm": 2})),
                Reading("embedding", _total(table, operators_s[_ONCE_A_STEP], {}).assign(file=None)),
            ]
        case "per_sequence.csv":
            table = _open(path, peak, provenance, labels=["layer"], sizes=["sequences"])
            return [Reading("head", _total(table, _operators_s(table, "sequences", ["lm_head", "sampler"], peak), {}))]
        case "attention.csv":
            table = _open(path, peak, provenance, sizes=_ATTENTION_SIZES)
            table.drop(table.rows.prefill_chunk + table.rows.n_decode == 0, "no work")
            readings = _attention(table, table.rows.n_decode * table.rows.kv_decode, peak)
            skew = path.with_name("skew.csv")
            return readings + (_read_skew(skew, table, peak) if use_skew and skew.exists() else [])
        case "moe.csv":
            return [_read_moe(_open(path, peak, provenance, sizes=["tokens", "activated_experts"]), peak)]
    return []


def _open(
    path: Path, peak: Peak, provenance: Provenance, times: Sequence[str] = ("time_us",), **columns: Sequence[str]
) -> Table:
    """The first of `times` becomes `time_s`."""
    degree = int(path.resolve().parent.name.removeprefix("tp"))
    peak.model.check_tensor_parallel_size(degree)
    table = Table(path, read_csv(path), provenance)
    table.parse(numbers=times, **columns)
    table.drop_untimed(*times)
    time_s = table.rows[times[0]] * S_PER_US
    table.rows = table.rows.assign(time_s=time_s, degree=degree, with_launch=False, file=table.name)
    return table


def _operators_s(table: Table, size: str, needed: list[str], peak: Peak) -> pd.DataFrame:
    """Seconds, with a row for each size and a column for each operator."""
    table.drop(table.rows[size] == 0, "no work")
    for name, rows in table.rows.groupby("layer"):
        too_fast = rows.time_s < peak.gemm_s(str(name), rows, rows[size])
        table.drop(too_fast.reindex(table.rows.index, fill_value=False), TOO_FAST)
    if missing := sorted(set(needed) - set(table.rows.layer)):
        raise InputError(
            f"{table.path} has no usable rows for {', '.join(missing)}. "
            f"Is it a profile of {peak.model.name} on {peak.gpu.name}, in microseconds?"
        )
    operators = table.rows.groupby(size).layer.transform("nunique")
    table.drop(operators < table.rows.layer.nunique(), "another operator is missing at this size")
    if table.rows.empty:
        raise InputError(f"{table.path} has no number of {size} at which every operator was measured.")
    return table.rows.pivot_table(index=size, columns="layer", values="time_s")


def _total(table: Table, operators_s: pd.DataFrame, repeats: Mapping[str, int]) -> pd.DataFrame:
    time_s = operators_s.to_numpy() @ [repeats.get(name, 1) for name in operators_s.columns]
    common = {name: table.rows[name].iloc[0] for name in ("degree", "with_launch", "file")}
    return pd.DataFrame({"size": operators_s.index, "time_s": time_s, **common})


def _attention(table: Table, context_sum: pd.Series, peak: Peak) -> list[Reading]:
    rows = table.rows
    table.rows = rows.assign(
        tokens=rows.prefill_chunk,
        cached=rows.kv_prefill,
        decodes=rows.n_decode,
        context_sum=context_sum,
        context_max=rows.kv_decode * (rows.n_decode > 0),
    )
    table.drop(table.rows.time_s < peak.attention_s(table.rows), TOO_FAST)
    return attention_readings(table.rows)


def _read_skew(path: Path, equal: Table, peak: Peak) -> list[Reading]:
    sizes = ["pc", "kp", "n", "kv_big", "nb", "kvs"]
    table = _open(path, peak, equal.provenance, ["t_skew_us", "t_max_us"], sizes=sizes)
    rows = table.rows
    table.drop((rows.n == 0) | (rows.nb == 0) | (rows.nb > rows.n) | (rows.kvs > rows.kv_big), "not a possible batch")
    table.rows = table.rows.rename(columns=dict(zip(sizes, _ATTENTION_SIZES, strict=False)))
    # The profiler sums this file's iterations but averages attention.csv's. Batches in both give the factor.
    in_both = table.rows.merge(equal.rows, on=_ATTENTION_SIZES)
    factor = (in_both.t_max_us / in_both.time_us).median()
    if in_both.empty:
        table.drop(table.rows.n_decode > 0, "no batch is in attention.csv too, to set the scale")
    else:
        table.provenance.notes.append(
            f"{table.name} was divided by {factor:.2f}, its ratio to attention.csv on batches that are in both."
        )
    table.rows = rows = table.rows.assign(time_s=table.rows.time_s / factor)
    return _attention(table, rows.nb * rows.kv_decode + (rows.n_decode - rows.nb) * rows.kvs, peak)


def _read_moe(table: Table, peak: Peak) -> Reading:
    model, rows = peak.model, table.rows
    table.rows = rows = rows.assign(assignments=rows.tokens * model.experts_per_token, experts=rows.activated_experts)
    most = rows.assignments.clip(upper=model.experts)
    table.drop(~rows.experts.between(1, most), "these tokens cannot activate that many experts")
    table.drop(table.rows.time_s < peak.moe_s(table.rows), TOO_FAST)
    return Reading("moe", table.rows)
