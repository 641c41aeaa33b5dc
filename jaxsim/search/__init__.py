"""Studies of a design space, and the sweeps and optimisers that search them."""

from jaxsim.search.evaluator import Evaluator
from jaxsim.search.goals import Bound, Objective
from jaxsim.search.study import Study, read_study
from jaxsim.search.sweep_table import pareto_front, read_sweep
from jaxsim.search.sweeping import sweep
from jaxsim.search.variables import Choices, Range

__all__ = [
    "Bound",
    "Choices",
    "Evaluator",
    "Objective",
    "Range",
    "Study",
    "pareto_front",
    "read_study",
    "read_sweep",
    "sweep",
]
