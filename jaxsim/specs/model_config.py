"""Reading a Hugging Face `config.json`, and refusing by name what is not modelled."""

import json
from pathlib import Path
from typing import Any

from jaxsim.errors import InputError
from jaxsim.specs.model import ModelShape

# Other architectures may use the same keys for different layers (an ungated MLP, say), so they are not guessed at.
_MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


def read_config(path: Path) -> ModelShape:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a model's config.json or its folder.") from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.") from error
    try:
        config = {key: value for key, value in (config | config.get("text_config", {})).items() if value is not None}
        if features := _unsupported_features(config):
            raise unsupported(str(path), ", ".join(features))
        return _shape(path.resolve().parent.name if path.name == "config.json" else path.stem, config)
    except KeyError as error:
        raise InputError(f"{path} has no {error}. Give the model's Hugging Face config.json.") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not a Hugging Face model config: {error}.") from error


def unsupported(name: str, features: str) -> InputError:
    return InputError(
        f"{name} needs what jaxsim does not model: {features}. "
        "Choose a 16-bit model with grouped-query attention and a dense or plain mixture-of-experts MLP."
    )


def _unsupported_features(config: dict[str, Any]) -> list[str]:
    layer_types = config.get("layer_types", ())
    dtype = config.get("dtype", config.get("torch_dtype", "bfloat16"))
    shared_expert_keys = ("n_shared_experts", "shared_expert_intermediate_size", "shared_intermediate_size")
    found = {
        "multi-head latent attention (MLA)": config.get("kv_lora_rank"),
        "sliding-window attention": "sliding_attention" in layer_types
        or (config.get("sliding_window") and config.get("use_sliding_window", True)),
        "linear attention": "linear_attention" in layer_types,
        "quantised weights": config.get("quantization_config"),
        f"{dtype} weights": dtype not in ("bfloat16", "float16"),
        "shared experts": any(config.get(key) for key in shared_expert_keys),
        "dense layers among MoE layers": config.get("first_k_dense_replace")
        or config.get("mlp_only_layers")
        or config.get("decoder_sparse_step", 1) != 1,
    }
    features = [feature for feature, is_used in found.items() if is_used]
    if not features and config["model_type"] not in _MODEL_TYPES:
        return [f"the {config['model_type']} architecture (known: {', '.join(_MODEL_TYPES)})"]
    return features


def _shape(name: str, config: dict[str, Any]) -> ModelShape:
    heads = config["num_attention_heads"]
    experts = config.get("num_experts", config.get("num_local_experts", 0))
    return ModelShape(
        name=name,
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_dim=config.get("head_dim", config["hidden_size"] // heads),
        intermediate_size=config.get("moe_intermediate_size") or config["intermediate_size"],
        vocab_size=config["vocab_size"],
        max_model_len=_max_model_len(config),
        experts=experts,
        experts_per_token=config["num_experts_per_tok"] if experts else 0,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _max_model_len(config: dict[str, Any]) -> int:
    """As vLLM derives it: RoPE scaling stretches the trained length, unless the config already counts it."""
    length = config["max_position_embeddings"]
    rope = config.get("rope_scaling", config.get("rope_parameters", {}))
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "yarn":
        length = rope.get("original_max_position_embeddings", length)
    return int(length * rope["factor"]) if kind in ("yarn", "linear", "dynamic") else length
