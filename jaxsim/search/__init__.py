"""Studies of a design space, and the sweeps and optimisers that search them."""

from jaxsim.search.evaluator import Evaluator
from jaxsim.search.goals import Bound, Objective
from jaxsim.search.pareto import pareto_front
from jaxsim.search.study import Study
from jaxsim.search.study_file import read_study
from jaxsim.search.sweeping import sweep
from jaxsim.search.tables import read_sweep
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
