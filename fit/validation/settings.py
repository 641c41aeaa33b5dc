"""From the engine settings that a run recorded to arguments of `deploy`."""

import inspect
from collections.abc import Mapping
from typing import Any, get_args

from jaxsim.errors import InputError
from jaxsim.fit.engines import engine_refusal, named_engine
from jaxsim.serving import deploy
from jaxsim.serving.disaggregation import PREFIXES
from jaxsim.serving.flags import POOL_FLAGS
from jaxsim.specs.names import suggest

_NOT_FROM_FILES = ("model", "gpu", "costs", "derived_terms", "prices")
_NOT_MODELLED = {
    "speculative_config": "speculative decoding",
    "spec_decode_acceptance_rate": "speculative decoding",
    "enable_lora": "LoRA",
    "cpu_offload_gb": "offloading weights",
    "kv_offloading_size": "KV offloading",
    "kv_transfer_config": "a KV connector",
}
_SHORT_NAMES = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_SGLANG_KEYS = ("mean_e2e_latency_ms", "server_info")  # Only its own client writes them.
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def settings_in(record: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The entries that are named as `deploy`'s arguments. `--metadata` leaves its values as text."""
    parameters = inspect.signature(deploy).parameters
    named = {_flag_name(key): value for key, value in record.items() if value is not None}
    settings = {
        name: _typed(value, parameters[plain].annotation, f"{source}: {name}")
        for name, value in named.items()
        if (plain := _of_a_pool(name)) in parameters and plain not in _NOT_FROM_FILES
    }
    return _without_empty_pool(settings)


def _flag_name(key: str) -> str:
    name = key.lower().replace("-", "_")
    plain = _of_a_pool(name)
    return name.removesuffix(plain) + _SHORT_NAMES.get(plain.removesuffix("_size"), plain)


def _without_empty_pool(settings: dict[str, Any]) -> dict[str, Any]:
    """Some harnesses record servers that do both as one pool, beside another of no replicas."""
    for empty, other in PREFIXES, PREFIXES[::-1]:
        if settings.get(f"{empty}replicas") == 0:
            plain = {name: value for name, value in settings.items() if not name.startswith(PREFIXES)}
            return plain | {
                name.removeprefix(other): value for name, value in settings.items() if name.startswith(other)
            }
    return settings


def records_layout(settings: Mapping[str, Any]) -> bool:
    return any(name.endswith("_parallel_size") for name in settings)


def _of_a_pool(name: str) -> str:
    return name.partition("_")[2] if name.startswith(PREFIXES) else name


def check_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None. A misspelt one would otherwise look like a fault of every run."""
    for name in settings:
        if _of_a_pool(name) not in POOL_FLAGS:
            raise InputError(f"There is no setting {name}. {suggest(name, POOL_FLAGS, 'Settings')}")
    return {name: value for name, value in settings.items() if value is not None}


def _typed(value: Any, annotation: Any, where: str) -> Any:
    kinds, text = get_args(annotation) or (annotation,), str(value).strip()
    try:
        if bool in kinds:
            return _TRUTH[text.lower()]
        if float in kinds and not (str in kinds and isinstance(value, str)):
            return float(text)
        return int(text.removesuffix(".0")) if int in kinds else text
    except (KeyError, ValueError):
        wanted = "true or false" if bool in kinds else "a number" if float in kinds else "a whole number"
        raise InputError(f"{where} is {value!r:.40}; give {wanted}.") from None


def refusal_of(record: Mapping[str, Any]) -> str:
    """What the server used that is not modelled, or nothing."""
    if refusal := engine_refusal(_engine_of(record)):
        return refusal
    used = [feature for key, feature in _NOT_MODELLED.items() if record.get(key)]
    if (policy := record.get("policy") or record.get("scheduling_policy")) not in (None, "fcfs"):
        used.append(f"the {policy} scheduling policy")
    if record.get("dtype") in ("float", "float32"):
        used.append("32-bit weights")
    return f"The server used what is not modelled: {', '.join(used)}." if used else ""


def _engine_of(record: Mapping[str, Any]) -> str:
    """A `backend` is the client's protocol, such as openai, and only some name an engine."""
    backend = str(record.get("backend") or record.get("endpoint_type") or "")
    by_client = "sglang" if "vllm" not in backend and any(key in record for key in _SGLANG_KEYS) else ""
    return str(record.get("engine") or record.get("framework") or named_engine(backend) or by_client)


def text_in(record: Mapping[str, Any], key: str, source: str) -> str | None:
    value = record.get(key)
    if isinstance(value, list | dict):
        raise InputError(f"{source}: {key} is {value!r:.40}; give text.")
    return None if value in (None, "") else str(value)
