"""The network between GPUs."""

from jaxsim.topology.link import Link

__all__ = ["Link"]
