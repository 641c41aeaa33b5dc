"""`optimize`: the search for a study's best design.

A `Strategy` adds exact simulations to the `Trials`. It takes designs from a Gaussian-process sampler, and from gradient
descents on a relaxation.
"""

from collections.abc import Callable
from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.search.devices import single_threaded_blas
from jaxsim.search.evaluator import Evaluator
from jaxsim.search.optimizer.goal import goal_of
from jaxsim.search.optimizer.relaxations import relaxation_of
from jaxsim.search.optimizer.result import OptimizeResult, result_of
from jaxsim.search.optimizer.space import space_of
from jaxsim.search.optimizer.strategy import Strategy, usual_patience
from jaxsim.search.optimizer.trials import Trials
from jaxsim.search.study import Study, read_study
from jaxsim.workload.limits import whole_number

# A space this small takes hardly longer to try whole than to search, and then the answer is certain.
_SMALL_SPACE = {"serving": 256, "training": 64}
_MAX_DESIGNS = 100_000
_EXHAUSTIVE_BATCH = 64


def optimize(
    study: Study | Evaluator | str | Path,
    *,
    top: int = 5,
    seed: int = 0,
    patience: int | None = None,
    max_designs: int = 2000,
    exhaustive: bool | None = None,
    gradients: bool | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> OptimizeResult:
    """Find the best design that keeps a study's constraints, or its Pareto front. This is `jaxsim optimize`.

    An objective that is a function is given a design's settings and metrics as a dict, whose `.result` is the whole
    `Result` or `Ranking`.

    Args:
        study: A `Study` with one objective, or two for a front. The path of a study file or an `Evaluator` will do.
        top: How many designs to return, counting the best. Default 5.
        seed: Of the search. The load has its own, in the study. Default 0.
        patience: Stop after this many designs in a row that are no better. By default 16, and 8 for each variable.
        max_designs: Stop after this many designs in all. Default 2,000.
        exhaustive: Whether to try every design, of up to 100,000. By default, if there are at most 256 serving or 64
            training designs.
        gradients: Whether to follow gradients. By default in training, and in serving with two or more continuous
            variables.
        progress: Called with a line of text whenever more designs have been tried.

    Returns:
        An `OptimizeResult`. If no design keeps the constraints, its `feasible` is False and its `best` is the nearest.
    """
    evaluator = None
    if isinstance(study, Evaluator):
        evaluator, study = study, study.study
    elif not isinstance(study, Study):
        study = read_study(study)
    space, goal = space_of(study), goal_of(study)
    top, seed = whole_number("--top", top, 1, 1000), whole_number("--seed", seed, 0, 2**64 - 1)
    max_designs = whole_number("--max-designs", max_designs, 1, _MAX_DESIGNS)
    patience = whole_number("--patience", usual_patience(space) if patience is None else patience, 1, _MAX_DESIGNS)
    if exhaustive and space.size > _MAX_DESIGNS:
        raise InputError(
            f"--exhaustive takes up to {_MAX_DESIGNS:,} designs, and this study has {space.size:,}. "
            "Leave it out, or use `jaxsim sweep`."
        )
    if exhaustive is None:
        exhaustive = space.size <= min(_SMALL_SPACE[study.kind], max_designs)

    def report_progress() -> None:
        progress(f"Searching: {len(trials):,} designs tried")

    trials = Trials(evaluator or Evaluator(study), space, space.size if exhaustive else max_designs, report_progress)
    if exhaustive or space.size == 1:
        points = space.all_points()
        for start in range(0, space.size, _EXHAUSTIVE_BATCH):
            trials.evaluate(points[start : start + _EXHAUSTIVE_BATCH])
    else:
        with single_threaded_blas():
            Strategy(trials, relaxation_of(trials, gradients), seed).search(goal, patience)
    return result_of(trials, goal, top)
