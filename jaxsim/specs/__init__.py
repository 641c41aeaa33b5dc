"""Model shapes, GPUs, memory and units."""

from jaxsim.specs.builtin_gpus import BUILTIN_GPUS, load_gpu
from jaxsim.specs.builtin_models import BUILTIN_MODELS, load_model
from jaxsim.specs.gpu import Gpu, default_limits
from jaxsim.specs.memory import kv_blocks
from jaxsim.specs.model import Matrix, ModelShape
from jaxsim.specs.parallelism import Parallelism
from jaxsim.specs.precision import BYTES_PER_ELEMENT, BYTES_PER_WEIGHT, KvPrecision, Precision
from jaxsim.specs.units import parse_bandwidth, parse_duration, parse_size

__all__ = [
    "BUILTIN_GPUS",
    "BUILTIN_MODELS",
    "BYTES_PER_ELEMENT",
    "BYTES_PER_WEIGHT",
    "Gpu",
    "KvPrecision",
    "Matrix",
    "ModelShape",
    "Parallelism",
    "Precision",
    "default_limits",
    "kv_blocks",
    "load_gpu",
    "load_model",
    "parse_bandwidth",
    "parse_duration",
    "parse_size",
]
