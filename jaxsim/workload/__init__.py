"""Requests to simulate: read from a trace, generated, or given as arrays."""

from jaxsim.workload.prefix_tree import Column, PrefixTree
from jaxsim.workload.requests import Workload, make_workload
from jaxsim.workload.synthetic import generate
from jaxsim.workload.traces import read_trace

__all__ = ["Column", "PrefixTree", "Workload", "generate", "make_workload", "read_trace"]
