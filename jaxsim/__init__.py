"""A differentiable simulator of LLM clusters. Importing it turns on JAX's 64-bit mode."""

import lazy_loader

from jaxsim.jax_settings import enable_x64 as _enable_x64

# A week in float32 resolves only 60 ms, and a user's own `jit` would round times before jaxsim saw them.
_enable_x64()

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
