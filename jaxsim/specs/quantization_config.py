"""The precision of each matrix, as a checkpoint's `quantization_config` describes it."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from jaxsim.specs.model import Model, OtherPrecision
from jaxsim.specs.operators import Gemm
from jaxsim.specs.precision import KvPrecision, Precision

Config = dict[str, Any]
_Matches = Callable[[str], bool]  # Of a module's full name.

_IGNORE_KEYS = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")
# Checkpoints that name a module otherwise than the layer kinds do.
_SPARSE_BLOCK = {
    f"mlp.experts.0.{matrix}_proj": f"block_sparse_moe.experts.0.w{number}"
    for matrix, number in {"gate": 1, "down": 2, "up": 3}.items()
}
_SHARED_EXPERT = {
    f"mlp.shared_experts.{each}_proj": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")
}
_OTHER_NAMES = {"mixtral": _SPARSE_BLOCK, "minimax_m2": _SPARSE_BLOCK, "qwen2_moe": _SHARED_EXPERT}
_VISION_PREFIX = "language_model."  # Where a vision-language checkpoint keeps its text model.


def with_quantization(model: Model, config: Config | None, model_type: str) -> Model:
    """The 16-bit `model` as `config` stores it. `NotImplementedError` names a scheme that is not modelled."""
    if not config:
        return model
    precision_of = _precision_by_module(config)
    layers: dict[tuple[str, Precision], list[int]] = defaultdict(list)
    for layer, matrix, modules in _modules(model, model_type):
        precision, *others = {precision_of(f"model.layers.{layer}.{module}") for module in modules}
        if others:
            raise NotImplementedError(f"different precisions in {' and '.join(modules)}, which vLLM runs as one")
        layers[matrix, precision].append(layer)

    # The model's own two fields take the precisions of most weights, and the rest are exceptions.
    weights_of = {gemm.name: gemm.weights for gemm in model.operators_of(Gemm)}
    dense: Counter[Precision] = Counter()
    routed: Counter[Precision] = Counter({"bf16": 0})
    for (matrix, precision), held in layers.items():
        if matrix == "experts":
            routed[precision] += len(held)
        else:
            dense[precision] += len(held) * weights_of[matrix]
    usual, usual_routed = (weights.most_common(1)[0][0] for weights in (dense, routed))
    exceptions = tuple(
        OtherPrecision(matrix, precision, tuple(sorted(held)))
        for (matrix, precision), held in layers.items()
        if precision != (usual_routed if matrix == "experts" else usual)
    )
    return replace(
        model,
        precision=usual,
        expert_precision=usual_routed,
        other_precisions=exceptions,
        kv_precision=_kv_precision(config),
    )


def _modules(model: Model, model_type: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each layer's matrices, with the checkpoint's modules that vLLM joins into each."""
    other_names = _OTHER_NAMES.get(model_type, {})
    for kind, layers in model.kinds:
        for matrix, modules in kind.checkpoint_modules().items():
            for layer in layers:
                yield layer, matrix, [other_names.get(module, module) for module in modules]


def _precision_by_module(config: Config) -> Callable[[str], Precision]:
    # compressed-tensors names a module in full. The other formats also name what holds it, or use wildcards.
    is_exact = config.get("quant_method") == "compressed-tensors"
    ignored = [name for key in _IGNORE_KEYS for name in config.get(key) or ()]
    ignored += [f"re:{rule[2:]}" for rule in config.get("dynamic") or () if rule.startswith("-:")]  # GPTQ's.
    schemes: list[tuple[_Matches, Precision]] = [(_matcher(ignored, is_exact), "bf16")]
    if groups := config.get("config_groups"):
        # A group that names modules goes before one for every linear layer.
        for group in sorted(groups.values(), key=lambda group: "Linear" in group.get("targets", ["Linear"])):
            targets = ["re:" if name == "Linear" else name for name in group.get("targets", ["Linear"])]
            schemes.append((_matcher(targets, is_exact), _group_precision(group)))
    elif config.get("quant_method") == "mxfp4":  # vLLM has only the experts' kernel.
        schemes.append((_matcher(["experts"], is_exact), "mxfp4"))
    else:
        schemes.append((lambda _: True, _method_precision(config)))
    return lambda module: next((precision for matches, precision in schemes if matches(module)), "bf16")


def _matcher(patterns: Iterable[str], is_exact: bool) -> _Matches:
    names, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(pattern.removeprefix("re:"))
        elif "*" in pattern:
            glob = pattern.replace(_VISION_PREFIX, "")
            expressions += [fnmatch.translate(each) for each in (glob, f"{glob}.*")]
        else:
            names.add(pattern.replace(_VISION_PREFIX, ""))
    try:
        compiled = [re.compile(expression) for expression in expressions]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} in its quantization_config is not a regular expression") from error

    def matches(module: str) -> bool:
        # A list may also use the name of the joined matrix.
        joined = re.sub(r"\b(gate|up)_proj$", "gate_up_proj", re.sub(r"\b[qkv]_proj$", "qkv_proj", module))
        spellings = {module, joined, _VISION_PREFIX + module}
        parts = module.split(".")
        runs = [".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop)]
        is_named = not names.isdisjoint(spellings if is_exact else [*spellings, *runs])
        return is_named or any(expression.match(spelling) for expression in compiled for spelling in spellings)

    return matches


def _method_precision(config: Config) -> Precision:
    match config | {"quant_algo": str(config.get("quant_algo")).upper()}:
        case {"quant_algo": "FP8_PB_WO"}:
            return "fp8_block"
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8" | "FP8_PER_CHANNEL_PER_TOKEN"}:
            return "fp8_block" if config.get("weight_block_size") else "fp8"
        case {"quant_algo": "NVFP4"}:
            return "nvfp4"
        case {"quant_algo": "W4A16_NVFP4"}:
            return "nvfp4_w4a16"
        case {"quant_method": "awq" | "gptq", "bits": 4}:
            return "int4"
    bits = f"{config['bits']}-bit " if "bits" in config else ""
    raise NotImplementedError(f"{bits}{config.get('quant_algo', config.get('quant_method', 'unnamed'))} quantisation")


def _group_precision(group: Config) -> Precision:
    weights, activations = group["weights"], group.get("input_activations")
    match weights["num_bits"], weights["type"], weights.get("group_size"), activations and activations["num_bits"]:
        case 8, "float", _, 8:
            return "fp8_block" if weights.get("block_structure") else "fp8"
        case 8, "float", _, None:
            return "fp8_w8a16"
        case 4, "int", _, None:
            return "int4"
        case 4, "float", 16, 4:
            return "nvfp4"
        case 4, "float", 16, None:
            return "nvfp4_w4a16"
        case 4, "float", 32, 4 | None:  # vLLM multiplies both in 16 bits.
            return "mxfp4"
    beside = f" with {activations['num_bits']}-bit activations" if activations else ""
    raise NotImplementedError(f"{weights['num_bits']}-bit {weights['type']} weights{beside}")


def _kv_precision(config: Config) -> KvPrecision:
    if (algorithm := str(config.get("kv_cache_quant_algo") or "none").upper()) not in ("NONE", "FP8"):
        raise NotImplementedError(f"a KV cache in {algorithm}")
    scheme = config.get("kv_cache_scheme")
    if isinstance(scheme, dict) and scheme.get("num_bits", 8) != 8:
        raise NotImplementedError(f"a KV cache in {scheme['num_bits']} bits")
    return "fp8" if scheme or algorithm == "FP8" else "bf16"
