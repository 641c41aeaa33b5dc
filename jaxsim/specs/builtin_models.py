"""Finding a model by name or path."""

from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.specs.model import ModelShape
from jaxsim.specs.model_config import read_config, unsupported
from jaxsim.specs.names import suggest

_MODELS = (
    # Name, layers, hidden, heads, KV heads, head, intermediate, vocabulary, length[, experts, experts per token].
    ModelShape("Meta-Llama-3.1-8B", 32, 4096, 32, 8, 128, 14336, 128256, 131072),
    ModelShape("Meta-Llama-3.1-70B", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
    ModelShape("Meta-Llama-3.1-405B", 126, 16384, 128, 8, 128, 53248, 128256, 131072),
    ModelShape("Mixtral-8x7B-v0.1", 32, 4096, 32, 8, 128, 14336, 32000, 32768, 8, 2),
    ModelShape("Qwen3-8B", 36, 4096, 32, 8, 128, 12288, 151936, 40960),
    ModelShape("Qwen3-32B", 64, 5120, 64, 8, 128, 25600, 151936, 40960),
    ModelShape("Qwen3-30B-A3B", 48, 2048, 32, 4, 128, 768, 151936, 40960, 128, 8),
    ModelShape("Qwen3-30B-A3B-Instruct-2507", 48, 2048, 32, 4, 128, 768, 151936, 262144, 128, 8),
)
_UNSUPPORTED = {
    "DeepSeek-R1": "multi-head latent attention (MLA), quantised weights, shared experts",
    "Kimi-K2.5": "multi-head latent attention (MLA), quantised weights, shared experts",
    "MiniMax-M2.5": "quantised weights",
    "Qwen3-235B-A22B-FP8": "quantised weights",
    "Qwen3-32B-FP8": "quantised weights",
    "Qwen3.5-397B-A17B": "linear attention, shared experts",
    "gpt-oss-120b": "sliding-window attention, quantised weights",
}
_PUBLISHERS = ("meta-llama", "mistralai", "qwen", "deepseek-ai", "moonshotai", "minimaxai", "openai")


def load_model(name_or_path: str | Path) -> ModelShape:
    """A `config.json` or its folder; or else a built-in model, by its name or Hugging Face id in any case."""
    name, path = str(name_or_path), Path(name_or_path)
    if name.endswith(".json"):
        return read_config(path)
    if name and (path / "config.json").is_file():
        return read_config(path / "config.json")
    for model in _MODELS:
        if _key(model.name) == _key(name):
            return model
    for known, features in _UNSUPPORTED.items():
        if _key(known) == _key(name):
            raise unsupported(known, features)
    hint = suggest(path.name, (model.name for model in _MODELS))
    raise InputError(f"Unknown model {name!r}. {hint} For another, give its config.json or the folder that holds it.")


def _key(name: str) -> str:
    """What the spellings of one model share. Instruction tuning changes no shape."""
    publisher, _, model = name.lower().rpartition("/")
    return (model if publisher in _PUBLISHERS else name.lower()).removeprefix("meta-").replace("-instruct", "")
