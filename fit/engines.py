"""Telling vLLM's measurements from those of engines that are not modelled."""

import re

_OTHER_ENGINES = {
    "SGLang": "sglang|sgl",
    "TensorRT-LLM": "trt|tensorrt",
    "TGI": "tgi|text.generation.inference",
    "LMDeploy": "lmdeploy",
    "DeepSpeed-MII": "deepspeed",
    "llama.cpp": "llama.?cpp",
    "ScaleLLM": "scalellm",
}


def named_engine(text: str) -> str | None:
    """The other engine that `text` names, such as a client's backend or a version, if any."""
    return next((name for name, start in _OTHER_ENGINES.items() if re.search(rf"\b({start})", text.lower())), None)


def engine_refusal(engine: str) -> str:
    """Why a measurement of `engine` is not predicted, or nothing if that is vLLM or empty."""
    if not engine or "vllm" in engine.lower():
        return ""
    return f"It ran on {named_engine(engine) or engine}, which is not modelled. Only vLLM is."
