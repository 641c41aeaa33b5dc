"""The precisions that a checkpoint's `quantization_config` describes."""

from typing import Any

from jaxsim.specs.precision import KvPrecision, Precision

_IGNORE_KEYS = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")


def precisions(config: dict[str, Any] | None, has_experts: bool) -> tuple[Precision, Precision, KvPrecision]:
    """Of the projections, the routed experts and the KV cache. `NotImplementedError` names any other scheme."""
    if not config:
        return "bf16", "bf16", "bf16"
    stored = _weights(config)
    ignored = [name for key in _IGNORE_KEYS for name in config.get(key) or ()]
    only_experts = any("self_attn" in name and "norm" not in name for name in ignored)
    if only_experts and not has_experts:
        raise NotImplementedError("quantised MLPs beside 16-bit attention in a model without experts")
    if (cache := str(config.get("kv_cache_quant_algo") or "none").upper()) not in ("NONE", "FP8"):
        raise NotImplementedError(f"a KV cache in {cache}")
    has_fp8_cache = config.get("kv_cache_scheme") or cache == "FP8"
    return "bf16" if only_experts else stored, stored if has_experts else "bf16", "fp8" if has_fp8_cache else "bf16"


def _weights(config: dict[str, Any]) -> Precision:
    match config | {"quant_algo": str(config.get("quant_algo")).upper()}:
        case {"quant_algo": "FP8_PB_WO"}:
            return "fp8_block"
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8" | "FP8_PER_CHANNEL_PER_TOKEN"}:
            return "fp8_block" if config.get("weight_block_size") else "fp8"
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case {"quant_algo": "NVFP4"}:
            return "nvfp4"
        case {"quant_method": "awq" | "gptq", "bits": 4}:
            return "int4"
        case {"config_groups": dict(groups)} if groups:
            first, *others = {_group(group["weights"]) for group in groups.values()}
            if others:
                raise NotImplementedError("several quantisation schemes in one checkpoint")
            return first
    bits = f"{config['bits']}-bit " if "bits" in config else ""
    raise NotImplementedError(f"{bits}{config.get('quant_algo', config.get('quant_method', 'unnamed'))} quantisation")


def _group(weights: dict[str, Any]) -> Precision:
    match weights["num_bits"], weights["type"], weights.get("group_size"):
        case 8, "float", _:
            return "fp8_block" if weights.get("block_structure") else "fp8"
        case 4, "int", _:
            return "int4"
        case 4, "float", 16:
            return "nvfp4"
        case 4, "float", 32:
            return "mxfp4"
    raise NotImplementedError(f"{weights['num_bits']}-bit {weights['type']} weights")
