"""The best design of a study."""

import math
from collections.abc import Callable
from pathlib import Path

from jaxsim.errors import InputError
from jaxsim.search.at_capacity import is_at_capacity, rate_limits
from jaxsim.search.devices import single_threaded_blas
from jaxsim.search.evaluator import Evaluator
from jaxsim.search.optimizer import answer, tradeoffs
from jaxsim.search.optimizer.answer import Answer
from jaxsim.search.optimizer.descent import Relaxation
from jaxsim.search.optimizer.goal import Goal, Limit
from jaxsim.search.optimizer.ledger import Ledger
from jaxsim.search.optimizer.network_relaxation import NetworkRelaxation
from jaxsim.search.optimizer.serving_relaxation import ServingRelaxation
from jaxsim.search.optimizer.space import Space, space_of
from jaxsim.search.optimizer.strategy import Strategy
from jaxsim.search.study import Study
from jaxsim.search.study_file import read_study
from jaxsim.workload.limits import whole_number

# A space this small takes hardly longer to try whole than to search, and then the answer is certain.
_TRIED_WHOLE = {"serving": 256, "training": 64}
_MOST_TRIED_WHOLE = 100_000
_WHOLE_BATCH = 64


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
) -> Answer:
    """The best design that keeps the study's constraints or, with two objectives, their Pareto front.

    The search stops after `patience` designs in a row that are no better, or at `max_designs`. By default a small space
    is tried whole, and `gradients` are followed where they help. An objective that is a function is given a
    design's settings and metrics as a dict, whose `.result` is the whole result.
    """
    evaluator = study if isinstance(study, Evaluator) else None
    study = study.study if isinstance(study, Evaluator) else study if isinstance(study, Study) else read_study(study)
    space, goal = space_of(study), goal_of(study)
    top, seed = whole_number("--top", top, 1, 1000), whole_number("--seed", seed, 0, 2**64 - 1)
    max_designs = whole_number("--max-designs", max_designs, 1, _MOST_TRIED_WHOLE)
    patience = whole_number("--patience", usual_patience(space) if patience is None else patience, 1, 100_000)
    if exhaustive and space.size > _MOST_TRIED_WHOLE:
        raise InputError(
            f"--exhaustive takes up to {_MOST_TRIED_WHOLE:,} designs, and this study has {space.size:,}. "
            "Leave it out, or use `jaxsim sweep`."
        )

    def tell() -> None:
        progress(f"Searching: {len(ledger):,} designs tried")

    ledger = Ledger(evaluator or Evaluator(study), space, space.size if exhaustive else max_designs, tell)
    if (
        exhaustive
        or space.size == 1
        or (exhaustive is None and space.size <= min(_TRIED_WHOLE[study.kind], max_designs))
    ):
        everything = space.everything()
        for start in range(0, space.size, _WHOLE_BATCH):
            ledger.evaluate(everything[start : start + _WHOLE_BATCH])
    else:
        with single_threaded_blas():
            _search(Strategy(ledger, relaxation_of(ledger, gradients), seed), goal, patience)
    return _answer(ledger, goal, top)


def goal_of(study: Study) -> Goal:
    if not study.objectives:
        where = f"{study.source}: " if study.source else ""
        raise InputError(
            f'{where}The study has no objective. Add one, such as minimize = "usd_per_hour" or "iteration_s".'
        )
    setting_rate = rate_limits(study) if is_at_capacity(study) else {}
    limits = [
        Limit(name, is_max, value, setting_rate.get(name) == value)
        for name, bound in study.constraints.items()
        for is_max, value in ((False, bound.min), (True, bound.max))
        if math.isfinite(value)
    ]
    return Goal(study.objectives[0], tuple(limits))


def usual_patience(space: Space) -> int:
    return 16 + 8 * len(space.axes)


def relaxation_of(ledger: Ledger, gradients: bool | None) -> Relaxation | None:
    is_training = ledger.study.kind == "training"
    relaxation = NetworkRelaxation(ledger) if is_training else ServingRelaxation(ledger)
    # The engine's derivative takes long to compile, and surrogates manage one continuous variable well.
    is_wanted = (is_training or len(relaxation.followed) > 1) if gradients is None else gradients
    return relaxation if relaxation.varied and is_wanted else None


def _search(strategy: Strategy, goal: Goal, patience: int) -> None:
    ledger, (_, *second) = strategy.ledger, strategy.ledger.study.objectives
    strategy.improve(goal, patience)
    if second and ledger.scores(goal).violation.min() == 0:
        tradeoffs.search_front(strategy, goal, second[0], patience)
    elif not second:
        best = ledger.best(goal)
        tradeoffs.search_beyond_limits(strategy, goal, patience / 4)
        if ledger.best(goal) != best:
            strategy.improve(goal, patience / 4)


def _answer(ledger: Ledger, goal: Goal, top: int) -> Answer:
    scores = ledger.scores(goal)
    best, has_front = int(scores.order[0]), len(ledger.study.objectives) > 1
    if math.isinf(scores.violation[best]):
        why = " ".join(answer.refusals(ledger)) or "None has a finite objective."
        raise InputError(f"No design of the study can run. {why}")
    feasible = bool(scores.violation[best] == 0)
    front = tradeoffs.front(ledger, goal.limits) if has_front else []
    best = front[0] if front else best
    constraints = [
        answer.constraint_at(ledger, best, limit, None if front else tradeoffs.relaxed_best(ledger, goal, place))
        for place, limit in enumerate(goal.limits)
    ]
    commands, notes = answer.commands_and_notes(ledger, best)
    if ledger.is_full and len(ledger) < ledger.space.size:
        notes.insert(0, f"The search was cut short at {len(ledger):,} designs. Raise --max-designs.")
    return Answer(
        study=ledger.study,
        feasible=feasible,
        best=answer.design_at(ledger, best),
        runners_up=[] if has_front else answer.runners_up(ledger, goal, top - 1),
        front=[answer.design_at(ledger, index) for index in front],
        constraints=constraints,
        commands=commands if feasible else [],
        notes=notes,
        is_exhaustive=len(ledger) == ledger.space.size,
        simulations=ledger.simulations,
        gradients=ledger.gradients,
        history=answer.history(ledger),
    )
