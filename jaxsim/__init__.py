"""A differentiable simulator of LLM clusters. Importing it turns on JAX's 64-bit mode."""

import jax

# A week in float32 resolves only 60 ms, and a user's own `jit` would round times before jaxsim saw them.
jax.config.update("jax_enable_x64", True)

from jaxsim.costs import load_costs, save_costs  # noqa: E402
from jaxsim.errors import InputError  # noqa: E402
from jaxsim.serving import Deployment, Failure, Result, Slo, deploy, elasticities, simulate  # noqa: E402
from jaxsim.training import train, training_job  # noqa: E402
from jaxsim.workload import Workload, generate, make_workload, read_trace  # noqa: E402

__all__ = [
    "Deployment",
    "Failure",
    "InputError",
    "Result",
    "Slo",
    "Workload",
    "deploy",
    "elasticities",
    "generate",
    "load_costs",
    "make_workload",
    "read_trace",
    "save_costs",
    "simulate",
    "train",
    "training_job",
]
