"""Finding a model by name, path or Hugging Face id."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.specs.model import ModelShape
from jaxsim.specs.model_config import QUANT_CONFIG, read_config, unsupported
from jaxsim.specs.names import suggest

# Name, layers, hidden, heads, KV heads, head, intermediate, vocabulary, length[, experts, experts per token].
_QWEN3_32B = ModelShape("Qwen3-32B", 64, 5120, 64, 8, 128, 25600, 151936, 40960, qk_norm=True)
_QWEN3_30B = ModelShape("Qwen3-30B-A3B", 48, 2048, 32, 4, 128, 768, 151936, 40960, 128, 8, qk_norm=True)
_QWEN3_235B = ModelShape("Qwen3-235B-A22B", 94, 4096, 64, 4, 128, 1536, 151936, 40960, 128, 8, qk_norm=True)
_MINIMAX = ModelShape("MiniMax-M2.5", 62, 3072, 48, 8, 128, 1536, 200064, 196608, 256, 8)
_DEEPSEEK = replace(
    ModelShape("DeepSeek-R1", 61, 7168, 128, 128, 128, 2048, 129280, 163840, 256, 8),
    shared_intermediate_size=2048,
    dense_layers=3,
    dense_intermediate_size=18432,
    kv_lora_rank=512,
    q_lora_rank=1536,
    rope_head_dim=64,
)
BUILTIN_MODELS = (
    ModelShape("Meta-Llama-3.1-8B", 32, 4096, 32, 8, 128, 14336, 128256, 131072),
    ModelShape("Meta-Llama-3.1-70B", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
    ModelShape("Meta-Llama-3.1-405B", 126, 16384, 128, 8, 128, 53248, 128256, 131072),
    ModelShape("Mixtral-8x7B-v0.1", 32, 4096, 32, 8, 128, 14336, 32000, 32768, 8, 2),
    ModelShape("Qwen3-8B", 36, 4096, 32, 8, 128, 12288, 151936, 40960, qk_norm=True),
    _QWEN3_32B,
    replace(_QWEN3_32B, name="Qwen3-32B-FP8").quantized("fp8_block"),
    _QWEN3_30B,
    replace(_QWEN3_30B, name="Qwen3-30B-A3B-Instruct-2507", max_model_len=262144),
    _QWEN3_235B,
    replace(_QWEN3_235B, name="Qwen3-235B-A22B-FP8").quantized("fp8_block"),
    replace(_MINIMAX, qk_norm=True, qk_norm_across_heads=True).quantized("fp8_block"),
    _DEEPSEEK.quantized("fp8_block"),
    replace(_DEEPSEEK, name="DeepSeek-V3").quantized("fp8_block"),
    replace(
        _DEEPSEEK,
        name="Kimi-K2.5",
        heads=64,
        kv_heads=64,
        vocab_size=163840,
        max_model_len=262144,
        experts=384,
        dense_layers=1,
        expert_precision="int4",
    ),
    replace(
        ModelShape("gpt-oss-120b", 36, 2880, 64, 8, 64, 2880, 201088, 131072, 128, 4),
        attention_sinks=True,
        sliding_window=128,
        sliding_layers=18,
        expert_precision="mxfp4",
    ),
)
# Megatron-LM's sizes (arXiv 2104.04473 and 2205.05198), for training. Layers, hidden, heads.
_GPT_SIZES = {
    "1.7B": (24, 2304, 24),
    "3.6B": (30, 3072, 32),
    "7.5B": (36, 4096, 32),
    "18B": (40, 6144, 48),
    "22B": (48, 6144, 64),
    "39B": (48, 8192, 64),
    "76B": (60, 10240, 80),
    "146B": (80, 12288, 96),
    "175B": (96, 12288, 96),
    "310B": (96, 16384, 128),
    "530B": (105, 20480, 128),
    "1T": (128, 25600, 160),
}
GPT_MODELS = tuple(
    ModelShape(f"GPT-{size}", layers, h, a, a, h // a, 4 * h, 51200, 2048, tied_embeddings=True, gated_mlp=False)
    for size, (layers, h, a) in _GPT_SIZES.items()
)
_LATER_RELEASES = {  # Other weights, of the same shapes.
    "DeepSeek-R1-0528": "DeepSeek-R1",
    **dict.fromkeys(("DeepSeek-V3-0324", "DeepSeek-V3.1", "DeepSeek-V3.1-Terminus"), "DeepSeek-V3"),
}
_UNSUPPORTED = {"Qwen3.5-397B-A17B": "linear attention", "DeepSeek-V3.2": "sparse attention"}
_PUBLISHER_OF = {  # By the start of a model's name.
    **{"Meta-Llama": "meta-llama", "Mixtral": "mistralai", "Qwen": "Qwen", "DeepSeek": "deepseek-ai"},
    **{"Kimi": "moonshotai", "MiniMax": "MiniMaxAI", "gpt-oss": "openai"},
}
_PUBLISHERS = [publisher.lower() for publisher in _PUBLISHER_OF.values()]


def load_model(name_or_path: str | Path) -> ModelShape:
    """A `config.json` or its folder; a built-in model, by its name or id in any case; or an id on Hugging Face."""
    name, path = str(name_or_path), Path(name_or_path)
    if name.lower().endswith(".json"):
        return read_config(path)
    if name and (path / "config.json").is_file():
        return read_config(path / "config.json")
    for model in BUILTIN_MODELS + GPT_MODELS:
        if _key(model.name) == _key(name):
            return model
    if release := next((each for each in _LATER_RELEASES if _key(each) == _key(name)), None):
        return replace(load_model(_LATER_RELEASES[release]), name=release)
    for known, features in _UNSUPPORTED.items():
        if _key(known) == _key(name):
            raise unsupported(known, features)
    remedy = (
        f"{suggest(path.name, (model.name for model in BUILTIN_MODELS + GPT_MODELS))} "
        "For another, give its Hugging Face id, its config.json or the folder that holds it."
    )
    if isinstance(name_or_path, Path) or name.count("/") != 1 or name.startswith((".", "/")) or path.exists():
        raise InputError(f"Unknown model {name!r}. {remedy}")

    from huggingface_hub import errors, hf_hub_download  # Slow to import, and built-in models never need it.

    try:
        config = hf_hub_download(name, "config.json")
        with suppress(errors.EntryNotFoundError):  # Most models have none. It lands beside the config.
            hf_hub_download(name, QUANT_CONFIG)
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot fetch the config.json of {name!r} from Hugging Face ({reason}). {remedy}") from error
    return read_config(Path(config), name)


def hub_id(name: str) -> str:
    """A built-in model's bare name as Hugging Face has it. Any other name is kept."""
    for known in (*(model.name for model in BUILTIN_MODELS), *_LATER_RELEASES):
        if "/" not in name and _key(known) == _key(name):
            publisher = next(each for start, each in _PUBLISHER_OF.items() if known.startswith(start))
            return f"{publisher}/{(name if 'instruct' in name.lower() else known).removeprefix('Meta-')}"
    return name


def _key(name: str) -> str:
    """What the spellings of one model share. Instruction tuning changes no shape."""
    publisher, _, model = name.lower().rpartition("/")
    return (model if publisher in _PUBLISHERS else name.lower()).removeprefix("meta-").replace("-instruct", "")
