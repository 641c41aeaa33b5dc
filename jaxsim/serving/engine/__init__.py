"""vLLM's V1 scheduler as one compiled event loop. Values only; `derivative` differentiates its record."""

from jaxsim.serving.engine.loop import Run, run_engine

__all__ = ["Run", "run_engine"]
