"""Model shapes, GPUs, memory and units."""

from jaxsim.specs.builtin_models import load_model
from jaxsim.specs.gpu import Gpu, default_limits, load_gpu
from jaxsim.specs.memory import kv_blocks
from jaxsim.specs.model import BYTES_PER_ELEMENT, ModelShape
from jaxsim.specs.units import parse_bandwidth, parse_duration, parse_size

__all__ = [
    "BYTES_PER_ELEMENT",
    "Gpu",
    "ModelShape",
    "default_limits",
    "kv_blocks",
    "load_gpu",
    "load_model",
    "parse_bandwidth",
    "parse_duration",
    "parse_size",
]
