"""AIConfigurator's Parquet files of vLLM and NCCL kernel times."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsim.costs import Provenance
from jaxsim.errors import InputError

_PRECISIONS = {
    **dict.fromkeys(("bfloat16", "float16", "half"), "bf16"),
    **{name: name for name in ("fp8", "fp8_block", "nvfp4")},
    "w4a16_mxfp4": "mxfp4",
    "int4_wo": "int4",
}
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "half": 2, "int8": 1}

Converted = tuple[pd.DataFrame, dict[str, pd.Series]]  # Our columns, and the rows to leave out, by reason.


def parquet_files(paths: Iterable[str | Path]) -> list[Path]:
    """The files, with each folder replaced by the Parquet files under it."""
    files = []
    for path in map(Path, paths):
        found = sorted(path.rglob("*.parquet")) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no Parquet file. Give one GPU's folder of AIConfigurator's data.")
        files += found
    return files


def read_aiconfigurator(path: Path, provenance: Provenance) -> tuple[str, pd.DataFrame]:
    """The file's operator, or "collectives", and its rows. Each names its `file`; the unusable give a `reason`."""
    try:
        raw = pd.read_parquet(path).reset_index(drop=True)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}. Give a file of AIConfigurator's data.") from error
    if raw.empty:
        raise InputError(f"{path} has no rows. Leave it out.")
    try:
        name = raw["op_name"].iloc[0]
        if name not in _FORMATS:
            raise InputError(f"{path} times {name!r}, which packs do not model. Leave it out.")
        operator, convert = _FORMATS[name]
        rows, unusable = convert(_Columns(path, raw))
        rows["time_s"] = pd.to_numeric(raw["latency"], errors="coerce") / 1e3
        source = {column: str(raw[column].iloc[0]) for column in ("device", "framework", "version")}
    except KeyError as error:
        raise InputError(f"{path} has no column {error}. Give a file of AIConfigurator's data.") from error

    rows["file"] = file = "/".join(path.resolve().parts[-3:])  # The same on every machine.
    provenance.sha256[file] = hashlib.sha256(path.read_bytes()).hexdigest()
    provenance.profiles.append({"name": file, **source})
    unusable["a precision or routing that packs do not model"] = rows.drop(columns="time_s").isna().any(axis=1)
    rows["reason"] = np.select(list(unusable.values()), list(unusable), "")
    return operator, rows


class _Columns:
    """A file's columns, checked as they are asked for."""

    def __init__(self, path: Path, raw: pd.DataFrame) -> None:
        self._path, self.raw = path, raw

    def count(self, column: str, least: int = 1) -> pd.Series:
        numbers = pd.to_numeric(self.raw[column], errors="coerce")
        if (bad := ~((numbers >= least) & (numbers % 1 == 0))).any():
            row = int(bad.argmax())
            raise InputError(
                f"{self._path}, row {row + 1}: {column} is '{self.raw[column][row]}'; "
                f"it must be a whole number of at least {least}."
            )
        return numbers.astype(int)

    def precision(self, column: str) -> pd.Series:
        return self.raw[column].map(_PRECISIONS)


def _gemm(file: _Columns) -> Converted:
    columns = {"tokens": file.count("m"), "n": file.count("n"), "k": file.count("k")}
    rows = pd.DataFrame(columns).assign(precision=file.precision("gemm_dtype"))
    # On Hopper that kernel is a sawtooth in m, which no rising cost can follow. CUDA graphs pad to aligned sizes.
    return rows, {"fp8_block at an m that is no multiple of 4": (rows.precision == "fp8_block") & (rows.tokens % 4 > 0)}


def _attention_sizes(file: _Columns) -> pd.DataFrame:
    batch, tokens, step = file.count("batch_size"), file.count("isl"), file.count("step", least=0)
    if "context" in file.raw["op_name"].iloc[0]:
        sizes = {"tokens": tokens, "cached": step, "chunks": batch}
    else:
        sizes = {"decodes": batch, "context_sum": batch * (tokens + step), "context_max": tokens + step}
    return pd.DataFrame(sizes).assign(heads=file.count("num_heads"), kv_precision=file.precision("kv_cache_dtype"))


def _attention(file: _Columns) -> Converted:
    rows = _attention_sizes(file).assign(kv_heads=file.count("num_key_value_heads"), head_size=file.count("head_dim"))
    rows["window"] = file.count("window_size", least=0) if "window_size" in file.raw else 0
    if "decodes" in rows:
        rows["context_max"] = rows.context_max.clip(upper=rows.window.where(rows.window > 0, rows.context_max))
        rows["context_sum"] = rows.decodes * rows.context_max
    return rows, {}


def _mla(file: _Columns) -> Converted:
    is_module = "gemm_type" in file.raw
    rows = _attention_sizes(file).assign(weight_precision=file.precision("gemm_type") if is_module else "bf16")
    rows["with_projections"] = is_module
    return rows, {"FP8 queries, which vLLM does not use by default": file.precision("mla_dtype") != "bf16"}


def _moe(file: _Columns) -> Converted:
    names = {"tokens": "num_tokens", "hidden_size": "hidden_size", "intermediate_size": "inter_size"}
    names |= {"experts": "num_experts", "experts_per_token": "topk", "tp": "moe_tp_size", "ep": "moe_ep_size"}
    rows = pd.DataFrame({ours: file.count(theirs) for ours, theirs in names.items()})
    exponent = file.raw["distribution"].replace("balanced", "0").str.removeprefix("power_law_")
    return rows.assign(precision=file.precision("moe_dtype"), skew=pd.to_numeric(exponent, errors="coerce")), {}


def _collectives(file: _Columns) -> Converted:
    raw, is_engines_own = file.raw, "allreduce_dtype" in file.raw
    element_bytes = raw["allreduce_dtype" if is_engines_own else "nccl_dtype"].map(_ELEMENT_BYTES)
    rows = pd.DataFrame({"gpus": file.count("num_gpus"), "bytes": file.count("message_size") * element_bytes})
    rows["kind"] = "graph_all_reduce" if is_engines_own else raw["op_name"].replace("alltoall", "all_to_all")
    if "backend" in raw:  # TensorRT-LLM's files have only rows under a graph.
        return rows, {"not under a CUDA graph": raw["backend"] != "vllm_graph"}
    return rows, {"a sum of 8-bit integers": rows.kind.str.contains("reduce") & (element_bytes == 1)}


_FORMATS: dict[str, tuple[str, Callable[[_Columns], Converted]]] = {
    "gemm": ("gemm", _gemm),
    "context_attention": ("prefill", _attention),
    "generation_attention": ("decode", _attention),
    **dict.fromkeys(("context_mla", "mla_context_module"), ("mla_prefill", _mla)),
    **dict.fromkeys(("generation_mla", "mla_generation_module"), ("mla_decode", _mla)),
    "moe": ("moe", _moe),
    **dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "alltoall"), ("collectives", _collectives)),
}
