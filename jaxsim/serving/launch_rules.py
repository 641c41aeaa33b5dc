"""Whether a deployment's engine would start with its settings."""

from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated


def launch_refusal(deployment: Deployment | Disaggregated) -> str:
    """Why the engine would not start, with the remedy, or nothing if it would. It can be simulated either way."""
    engine = deployment.pools[0].engine
    reason = next(engine.start_failures(deployment.pools), None)
    return "" if reason is None else f"{engine.name} would not start: {reason}."
