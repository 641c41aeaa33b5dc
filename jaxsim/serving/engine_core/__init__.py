"""A cluster's engine cores, each a scheduler with its KV cache and GPUs, as one compiled event loop.

A jump is one or more consecutive steps of the same batch, which the loop takes at once.
"""

from jaxsim.serving.engine_core.loop import Run, run_cluster

__all__ = ["Run", "run_cluster"]
