"""The `vllm serve` line that starts a serving design."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from jaxsim.search.command import Command, words
from jaxsim.search.settings import Settings
from jaxsim.serving import Deployment, Disaggregated
from jaxsim.serving.disaggregation import by_pool
from jaxsim.specs import ModelShape, load_model
from jaxsim.specs.builtin_models import hub_id

_IF_GIVEN = ("block_size", "num_gpu_blocks_override", "long_prefill_token_threshold")
_NIXL_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_ON_LOADING = {"fp8": "fp8", "fp8_block": "fp8_per_block"}  # What vLLM converts 16-bit weights to, with its name.
_WITH_OWN_CODE = ("moonshotai/", "MiniMaxAI/")
# Published checkpoints of built-in models, with every matrix of their layers in one precision.
_CHECKPOINTS = {
    ("Qwen3-32B", "fp8_block"): "Qwen/Qwen3-32B-FP8",
    ("Qwen3-32B", "nvfp4"): "nvidia/Qwen3-32B-NVFP4",
    ("Qwen3-32B-FP8", "bf16"): "Qwen/Qwen3-32B",
    ("Qwen3-235B-A22B", "fp8_block"): "Qwen/Qwen3-235B-A22B-FP8",
    ("Qwen3-235B-A22B", "int4"): "Qwen/Qwen3-235B-A22B-GPTQ-Int4",
    ("Qwen3-235B-A22B-FP8", "bf16"): "Qwen/Qwen3-235B-A22B",
    ("Meta-Llama-3.1-70B", "int4"): "hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4",
}


class _Weights(NamedTuple):
    """Where weights of the modelled precision come from."""

    checkpoint: str  # As the shell reads it.
    quantization: str | None = None
    note: str = ""
    has_known_cache: bool = True  # Whether `--kv-cache-dtype auto` is known to give the modelled cache.


def vllm_commands(deployment: Deployment | Disaggregated, settings: Settings) -> list[Command]:
    """One for each pool, from a design's deployment and its `Study.settings`."""
    if isinstance(deployment, Deployment):
        return [_command(deployment, settings, "", {})]
    pools = list(zip(deployment.pools, by_pool(settings), _NIXL_ROLES, strict=True))
    commands = []
    for pool, own, role in pools:
        transfer: dict[str, Any] = {"kv_connector": "NixlConnector", "kv_role": _NIXL_ROLES[role]}
        if len({_weights(each.model, theirs["model"]).checkpoint for each, theirs, _ in pools}) > 1:
            transfer["kv_connector_extra_config"] = {"enforce_handshake_compat": False}  # It compares the names.
        options = {
            "kv-cache-dtype": _cache_dtype(pool.model),  # The two must spell it alike.
            "attention-backend": _shared_backend(deployment),
            "kv-transfer-config": json.dumps(transfer, separators=(",", ":")),
        }
        commands.append(_command(pool, own, f"{role} ", options))
    notes = ["Put a proxy in front of both pools. Servers on one host need their own --port and side-channel port."]
    if _shared_backend(deployment):
        notes.append("NIXL needs one attention backend in both pools. The times are of each GPU's own default.")
    return [commands[0], commands[1]._replace(notes=(*commands[1].notes, *notes))]


def _command(pool: Deployment, settings: Settings, role: str, of_the_pair: dict[str, Any]) -> Command:
    model, split, scheduler = pool.model, pool.parallelism, pool.scheduler
    weights, hosts = _weights(model, settings["model"]), _hosts(pool)
    names_cache = settings.get("kv_cache_dtype", "auto") != "auto" or not weights.has_known_cache
    options = {
        "tensor-parallel-size": split.tensor,
        "pipeline-parallel-size": split.pipeline if split.pipeline > 1 else None,
        "data-parallel-size": split.data if split.data > 1 else None,
        "enable-expert-parallel": bool(split.expert),
        "quantization": weights.quantization,
        "kv-cache-dtype": _cache_dtype(model) if names_cache else None,
        "max-model-len": int(scheduler.max_model_len),
        # vLLM's defaults for these differ between its releases.
        "all2all-backend": split.all2all_backend if split.expert or (model.experts and split.data > 1) else None,
        "max-num-seqs": int(scheduler.max_num_seqs),
        "max-num-batched-tokens": int(scheduler.max_num_batched_tokens),
        "gpu-memory-utilization": pool.gpu_memory_utilization,
        **{name.replace("_", "-"): settings.get(name) or None for name in _IF_GIVEN},
        "no-enable-prefix-caching": not scheduler.enable_prefix_caching,
        "no-enable-chunked-prefill": not scheduler.enable_chunked_prefill,
        "async-scheduling" if scheduler.async_scheduling else "no-async-scheduling": True,
        "enforce-eager": bool(settings.get("enforce_eager")),
        "trust-remote-code": weights.checkpoint.startswith(_WITH_OWN_CODE),
    }
    line = f"vllm serve {weights.checkpoint} {shlex.join(words(options | of_the_pair))}"
    notes = [weights.note] if weights.note else []
    if hosts > 1:
        line += f' --nnodes {hosts} --node-rank 0 --master-addr "$MASTER_ADDR"'
        notes.append(
            f"It spans {hosts} hosts. Set MASTER_ADDR to the first one's address, and run the line on each of the "
            "others with its own --node-rank and --headless."
        )
    if "max_model_len" not in settings and scheduler.max_model_len < model.max_model_len:
        notes.append(
            f"--max-model-len is the longest that the KV cache is estimated to hold, of the model's "
            f"{model.max_model_len:,}. With --max-model-len auto, vLLM works it out on your own GPU."
        )
    if pool.replicas > 1:
        notes.append(f"Put a {pool.router.policy} router in front of the {role}replicas.")
    what = f"{pool.replicas} {role}replica{'s' * (pool.replicas > 1)} of {split.gpus} {pool.hardware.gpu.name}"
    return Command(what, line, tuple(notes))


def _weights(model: ModelShape, source: str | Path | ModelShape) -> _Weights:
    stored = source if isinstance(source, ModelShape) else load_model(source)
    name = _name_of(source)
    if name and model.quantized(kv_cache_dtype="bf16") == stored.quantized(kv_cache_dtype="bf16"):
        return _Weights(shlex.quote(name))
    precision = model.expert_precision if model.experts else model.precision
    if name and model.precisions == {precision}:
        if name == hub_id(name.rpartition("/")[2]) and (published := _CHECKPOINTS.get((model.name, precision))):
            return _Weights(published, has_known_cache=False)
        if stored.precisions == {"bf16"} and precision in _ON_LOADING:
            note = "" if precision == "fp8" else f"vLLM 0.36 has --quantization {_ON_LOADING[precision]}; 0.19 has not."
            return _Weights(shlex.quote(name), _ON_LOADING[precision], note)
    # No checkpoint is known. The shell stops at a variable that is not set, where a stand-in would run the wrong one.
    variable = f"{precision.upper()}_CHECKPOINT"
    kept = "every matrix of its layers" if len(model.precisions) == 1 else "the matrices that the given one quantises"
    note = (
        f"Set {variable} to a checkpoint of {model.name} with {kept} in {precision}. Published ones often keep some in "
        "16 bits, so give yours as the study's model to have its own times."
    )
    return _Weights(f'"${{{variable}:?}}"', note=note, has_known_cache=False)


def _name_of(source: str | Path | ModelShape) -> str | None:
    """What `vllm serve` takes for this model, if anything does."""
    if isinstance(source, Path):
        return str(source) if source.suffix != ".json" else str(source.parent) if source.name == "config.json" else None
    name = hub_id(source if isinstance(source, str) else source.name)
    return name if "/" in name else None


def _cache_dtype(model: ModelShape) -> str:
    return {"bf16": "bfloat16", "fp8": "fp8"}[model.kv_precision]


def _shared_backend(pair: Disaggregated) -> str | None:
    """One that runs on every GPU, if the pools' GPUs are of different families and would each choose their own."""
    if len({pool.hardware.source.spec.family for pool in pair.pools}) == 1:
        return None
    model = pair.decode.model
    return "TRITON_MLA" if model.kv_lora_rank else "TRITON_ATTN" if model.attention_sinks else "FLASHINFER"


def _hosts(pool: Deployment) -> int:
    """The fewest that share a replica's GPUs evenly, where a TP group or a rank fits in a host or fills several."""
    split = pool.parallelism
    groups = split.tensor, split.tensor * split.pipeline, split.gpus
    sizes = range(min(pool.hardware.gpu.gpus_per_host, split.gpus), 0, -1)
    return split.gpus // next(
        size for size in sizes if split.gpus % size == 0 and all(not (size % each and each % size) for each in groups)
    )
