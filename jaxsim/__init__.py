"""A differentiable simulator of LLM clusters. Importing it turns on JAX's 64-bit mode."""

import lazy_loader

from jaxsim.jax_settings import configure_jax

# A week in float32 resolves only 60 ms, and a user's own `jit` would round times before jaxsim saw them.
configure_jax(lambda config: config.update("jax_enable_x64", True))

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
