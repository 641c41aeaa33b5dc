"""LLMServingSim's profiles: `meta.yaml`, and a `tpN` folder of CSV files for each tensor-parallel size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from jaxsim.costs import Provenance
from jaxsim.errors import InputError
from jaxsim.files import read_text
from jaxsim.fit.profiles.base import KernelRows, Reader, ReadSettings, attention_rows
from jaxsim.fit.profiles.layer import ProfiledLayer
from jaxsim.fit.profiles.usable import TOO_FAST
from jaxsim.fit.table import S_PER_US, Table, read_csv

# skew.csv is read with attention.csv, and skew_fit.csv is that project's own fit.
_FILES = ("dense.csv", "per_sequence.csv", "attention.csv", "moe.csv", "skew.csv", "skew_fit.csv")
_RECORDED = ("model", "gpu", "variant", "vllm_version", "cuda_version", "profiler_version", "profiled_at")
_ONCE_A_STEP = ["embedding", "final_layernorm"]
_REPEATS = {"layernorm": 2}  # In one layer. The other operators run once.
_ATTENTION_SIZES = ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode"]
# In skew.csv, `nb` of the decodes have the context `kv_big`, and the others the shorter `kvs`.
_SKEW_SIZES = {"pc": "prefill_chunk", "kp": "kv_prefill", "n": "n_decode", "kv_big": "kv_decode"}


class LlmServingSim(Reader):
    """Reads LLMServingSim's CSV files. Only a file's place says which model, GPU and tensor-parallel size it is of."""

    title = "LLMServingSim's profiles"

    def __init__(self, paths: Sequence[Path], provenance: Provenance) -> None:
        super().__init__(paths, provenance)
        self._manifests = {folder: _read_manifest(folder) for folder in dict.fromkeys(map(_folder, paths))}
        self.devices = {manifest["hardware"]: folder for folder, manifest in self._manifests.items()}
        self.models = {manifest["model"]: folder for folder, manifest in self._manifests.items()}

    @staticmethod
    def recognises(path: Path) -> bool:
        is_in_shard = re.fullmatch(r"tp\d+", path.resolve().parent.name) is not None
        return is_in_shard and path.name in _FILES and (_folder(path) / "meta.yaml").exists()

    def read(self, settings: ReadSettings) -> Iterator[KernelRows]:
        for folder, manifest in self._manifests.items():
            _check_model(settings.layer, manifest, folder)
            recorded = {key: str(manifest[key]) for key in _RECORDED if key in manifest}
            self.provenance.profiles.append({"name": folder.name} | recorded)
            use_skew = settings.use_skew
            if use_skew is None:
                use_skew = _profiled_skew(manifest, folder, self.provenance)
            for path in self.paths:
                if _folder(path) == folder:
                    yield from _read_file(path, settings.layer, self.provenance, use_skew)


def _folder(path: Path) -> Path:
    return path.resolve().parent.parent


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "meta.yaml"
    text = read_text(path, "a profile's manifest")
    try:
        manifest = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(manifest, dict) or not all(isinstance(manifest.get(key), str) for key in ("model", "hardware")):
        raise InputError(f"{path} must name the `model` and the `hardware`.")
    if manifest.get("variant", "bf16") not in ("bf16", "fp16"):
        raise InputError(f"{path} is a profile of the {manifest['variant']} variant. Only bf16 and fp16 are read.")
    return manifest


def _profiled_skew(manifest: dict[str, Any], folder: Path, provenance: Provenance) -> bool:
    """False if the manifest says that no skew was profiled. A `skew.csv` is then left from some other run."""
    match manifest:
        case {"skew_profile": {"enabled": False}}:
            if any(folder.glob("tp*/skew.csv")):
                provenance.notes.append(
                    "skew.csv was left out, because meta.yaml says that this profile did not measure it. "
                    "Give --skew to use it."
                )
            return False
    return True


def _check_model(layer: ProfiledLayer, manifest: dict[str, Any], folder: Path) -> None:
    """The profiler records the heads and vocabulary of one GPU's shard. Both must be the same part of the model's."""
    model, all_heads = layer.model, layer.sizes.heads
    remedy = f"Give the config.json of {manifest['model']} as --model."
    if model.precisions != {"bf16"}:
        raise InputError(f"{folder} measured 16-bit weights, and {model.name} is quantised. {remedy}")
    match manifest:
        case {"engine_effective": {"hf_overrides": {"num_attention_heads": int(heads), "vocab_size": int(vocab)}}}:
            if heads < 1 or all_heads % heads or abs(model.vocab_size * heads / all_heads - vocab) >= 1:
                raise InputError(
                    f"{folder} measured a shard with {heads} heads and a vocabulary of {vocab}, which is not one of "
                    f"{model.name}. {remedy}"
                )


def _read_file(path: Path, layer: ProfiledLayer, provenance: Provenance, use_skew: bool) -> list[KernelRows]:
    match path.name:
        case "dense.csv":
            return _read_dense(_open(path, layer, provenance, labels=["layer"], sizes=["tokens"]), layer)
        case "per_sequence.csv":
            table = _open(path, layer, provenance, labels=["layer"], sizes=["sequences"])
            return [KernelRows("head", _total(table, _operators_s(table, "sequences", ["lm_head", "sampler"], layer)))]
        case "attention.csv":
            return _read_attention(_open(path, layer, provenance, sizes=_ATTENTION_SIZES), layer, use_skew)
        case "moe.csv":
            return [_read_moe(_open(path, layer, provenance, sizes=["tokens", "activated_experts"]), layer)]
    return []


def _open(
    path: Path,
    layer: ProfiledLayer,
    provenance: Provenance,
    *,
    sizes: Sequence[str],
    labels: Sequence[str] = (),
    times_us: Sequence[str] = ("time_us",),
) -> Table:
    """The file's timed rows. The first of `times_us` becomes `time_s`."""
    degree = int(path.resolve().parent.name.removeprefix("tp"))
    layer.model.check_tensor_parallel_size(degree)
    table = Table(path, read_csv(path), provenance)
    table.parse(sizes=sizes, numbers=times_us, labels=labels)
    table.drop_untimed(*times_us)
    time_s = table.rows[times_us[0]] * S_PER_US
    table.rows = table.rows.assign(time_s=time_s, degree=degree, with_launch=False, file=table.name)
    return table


def _read_dense(table: Table, layer: ProfiledLayer) -> list[KernelRows]:
    needed = [*_ONCE_A_STEP, "layernorm", "qkv_proj", "o_proj"]
    if not layer.sizes.experts:
        needed += ["gate_up_proj", "down_proj"]
    operators_s = _operators_s(table, "tokens", needed, layer)
    return [
        KernelRows("layer", _total(table, operators_s.drop(columns=_ONCE_A_STEP), _REPEATS)),
        KernelRows("embedding", _total(table, operators_s[_ONCE_A_STEP]).assign(file=None)),
    ]


def _operators_s(table: Table, size: str, needed: list[str], layer: ProfiledLayer) -> pd.DataFrame:
    """Times with a row for each value of the column `size`, and a column for each operator."""
    table.drop(table.rows[size] == 0, "no work")
    for name, rows in table.rows.groupby("layer"):
        too_fast = rows.time_s < layer.least_gemm_s(str(name), rows, rows[size])
        table.drop(too_fast.reindex(table.rows.index, fill_value=False), TOO_FAST)
    if missing := sorted(set(needed) - set(table.rows.layer)):
        raise InputError(
            f"{table.path} has no usable rows for {', '.join(missing)}. "
            f"Is it a profile of {layer.model.name} on {layer.gpu.name}, in microseconds?"
        )
    operators = table.rows.groupby(size).layer.transform("nunique")
    table.drop(operators < table.rows.layer.nunique(), "another operator is missing at this size")
    if table.rows.empty:
        raise InputError(f"{table.path} has no number of {size} at which every operator was measured.")
    return table.rows.pivot_table(index=size, columns="layer", values="time_s")


def _total(table: Table, operators_s: pd.DataFrame, repeats: Mapping[str, int] = {}) -> pd.DataFrame:
    """Rows with the sum of the operators' times at each size."""
    time_s = operators_s.to_numpy() @ [repeats.get(name, 1) for name in operators_s.columns]
    common = {name: table.rows[name].iloc[0] for name in ("degree", "with_launch", "file")}
    return pd.DataFrame({"size": operators_s.index, "time_s": time_s, **common})


def _read_attention(table: Table, layer: ProfiledLayer, use_skew: bool) -> list[KernelRows]:
    table.drop(table.rows.prefill_chunk + table.rows.n_decode == 0, "no work")
    kernels = _attention_steps(table, table.rows.n_decode * table.rows.kv_decode, layer)
    skew = table.path.with_name("skew.csv")
    if use_skew and skew.exists():
        kernels += _read_skew(skew, table, layer)
    return kernels


def _attention_steps(table: Table, context_sum: pd.Series, layer: ProfiledLayer) -> list[KernelRows]:
    """The possible rows, with the fields of `AttentionWork`."""
    rows = table.rows
    table.rows = rows.assign(
        tokens=rows.prefill_chunk,
        cached=rows.kv_prefill,
        decodes=rows.n_decode,
        context_sum=context_sum,
        context_max=rows.kv_decode.where(rows.n_decode > 0, 0),
    )
    table.drop(table.rows.time_s < layer.least_attention_s(table.rows), TOO_FAST)
    return attention_rows(table.rows)


def _read_skew(path: Path, equal: Table, layer: ProfiledLayer) -> list[KernelRows]:
    """Batches of unequal contexts, on the scale of the `equal` ones in attention.csv."""
    table = _open(path, layer, equal.provenance, sizes=[*_SKEW_SIZES, "nb", "kvs"], times_us=["t_skew_us", "t_max_us"])
    rows = table.rows
    table.drop((rows.n == 0) | (rows.nb == 0) | (rows.nb > rows.n) | (rows.kvs > rows.kv_big), "not a possible batch")
    table.rows = table.rows.rename(columns=_SKEW_SIZES)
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
    return _attention_steps(table, rows.nb * rows.kv_decode + (rows.n_decode - rows.nb) * rows.kvs, layer)


def _read_moe(table: Table, layer: ProfiledLayer) -> KernelRows:
    sizes, rows = layer.sizes, table.rows
    table.rows = rows = rows.assign(assignments=rows.tokens * sizes.experts_per_token, experts=rows.activated_experts)
    most_experts = rows.assignments.clip(upper=sizes.experts)
    table.drop(~rows.experts.between(1, most_experts), "these tokens cannot activate that many experts")
    table.drop(table.rows.time_s < layer.least_moe_s(table.rows), TOO_FAST)
    return KernelRows("moe", table.rows)
