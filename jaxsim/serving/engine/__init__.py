"""vLLM's V1 scheduler, and clusters of its engines, as one compiled event loop."""

from jaxsim.serving.engine.loop import PoolUse, Run, run_cluster

__all__ = ["PoolUse", "Run", "run_cluster"]
