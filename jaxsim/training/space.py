"""Every layout that a job can run in, memory aside."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxsim.errors import InputError
from jaxsim.training.job import Job
from jaxsim.training.layout import AXES, FULL, NONE, RECOMPUTE, SELECTIVE, VARIANTS, ZERO_STAGES, Layout
from jaxsim.training.recipe import check_choice, check_count

MAX_PLANS = 2**20  # Layouts, counting as one those that differ only in their `VARIANTS`.
_CANDIDATES_PER_PLAN = 64  # That may be tried at once, which bounds the memory of listing them.
_TILE_TOKENS = 128  # Shorter parts would leave FlashAttention's tiles part empty, which is not modelled.
OPTIONS = {
    "tp": "--tensor-parallel-size",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dp": "--data-parallel-size",
    "ep": "--expert-parallel-size",
}
_NAMED: dict[str, tuple[Any, ...]] = {
    "recompute": RECOMPUTE,
    "zero_stage": ZERO_STAGES,
    "sequence_parallel": (False, True),
}


class _Choice(NamedTuple):
    name: str
    values: Any
    is_valid: Callable[[Any], Any]  # Of a layout that has this choice and the earlier ones.
    rule: str


class Grid(NamedTuple):
    """Every plan with every variant. The fields of `VARIANTS` have the shape [variants, 1], and the others [plans]."""

    layouts: Layout
    is_valid: Bool[np.ndarray, "variants plans"]


class Cases(NamedTuple):
    """A variant that the cases fix has the shape [variants, plans]."""

    grid: Grid
    case: Int[np.ndarray, " plans"]  # In rising order.
    refusals: dict[int, str]  # Of the cases that have no layout.


def valid_layouts(job: Job, **fixed: Any) -> Layout:
    """Those that agree with the `fixed` fields of `Layout`, and with the job's preset. `recompute` is given by name."""
    grid = layout_grid(job, **fixed)
    return grid.layouts.take(grid.is_valid)


def layout_grid(job: Job, **fixed: Any) -> Grid:
    given = {name: np.array([code_of(name, value)]) for name, value in fixed.items() if value is not None}
    cases = layout_cases(job, given, 1)
    if cases.refusals:
        raise InputError(cases.refusals[0])
    return cases.grid


def layout_cases(job: Job, fixed: dict[str, Int[np.ndarray, " cases"]], count: int) -> Cases:
    """The layouts of `count` cases at once, each with its own values, by `code_of`, of the `fixed` fields."""
    fixed = {name: np.full(count, code_of(name, value)) for name, value in job.preset_layout} | fixed
    columns: dict[str, np.ndarray] = {}
    refusals: dict[int, str] = {}
    case = np.arange(count)
    for name, values, is_valid, rule in _choices(job, "sequence_parallel" in fixed, _placements(job)):
        values = np.asarray(values, np.int32)
        earlier = {key: column[:, None] for key, column in columns.items()}
        _check_size(len(case) * len(values) // _CANDIDATES_PER_PLAN)
        valid = np.broadcast_to(is_valid(SimpleNamespace(**earlier, **{name: values})), (len(case), len(values)))
        chosen = valid & (values == fixed[name][case, None]) if name in fixed else valid
        _check_size(np.count_nonzero(chosen))
        repeats = np.count_nonzero(chosen, axis=1)
        ending = np.bincount(case, repeats, count)[case] == 0
        if ending.any():
            ended, starts = np.unique(case[ending], return_index=True)
            refusal = functools.cache(functools.partial(_refusal, job, name, rule, values))
            asked = fixed[name][ended].tolist() if name in fixed else [None] * len(ended)
            others = map(bytes, np.logical_or.reduceat(valid[ending], starts))
            refusals.update(zip(ended.tolist(), map(refusal, asked, others), strict=True))
        case, columns = case.repeat(repeats), {key: column.repeat(repeats) for key, column in columns.items()}
        columns[name] = np.broadcast_to(values, chosen.shape)[chosen]
    variants = {name: fixed[name][case if count > 1 else 0] for name in VARIANTS if name in fixed}
    return Cases(_with_variants(job, Layout(**columns), variants), case, refusals)


def _check_size(plans: int | np.integer) -> None:
    if plans > MAX_PLANS:
        raise InputError(
            f"A search takes up to {MAX_PLANS:,} combinations of degrees, placement, micro-batch and interleaving, and "
            f"this has too many. Fix a degree, such as {OPTIONS['cp']}, or --micro-batch-size."
        )


def _with_variants(job: Job, plans: Layout, fixed: dict[str, Any]) -> Grid:
    """Unless asked for, choices that change nothing, or that can only be slower, are left out."""
    recomputes = (NONE, FULL) if job.recipe.attention == "flash" else (NONE, SELECTIVE, FULL)
    values = {"sequence_parallel": (0, 1), "zero_stage": ZERO_STAGES, "recompute": recomputes}
    rows = np.array(list(itertools.product(*([0] if name in fixed else values[name] for name in VARIANTS))))
    grid = plans._replace(**{name: rows[:, [place]] + fixed.get(name, 0) for place, name in enumerate(VARIANTS)})
    may_split = ("sequence_parallel" in fixed) | ((grid.tp > 1) & _splits_sequence(job, grid.tp, grid.cp))
    may_shard = ("zero_stage" in fixed) | (grid.dp * grid.cp > 1)
    is_valid = ((grid.sequence_parallel == 0) | may_split) & ((grid.zero_stage == 0) | may_shard)
    return Grid(grid, is_valid & ((grid.sequence_parallel == 1) | ~_needs_sequence_parallel(job, grid.tp)))


def _needs_sequence_parallel(job: Job, tp: np.ndarray) -> np.ndarray:
    """Megatron-LM refuses to train experts under TP without it."""
    return (tp > 1) & (job.model.experts > 0)


def _splits_sequence(job: Job, tp: np.ndarray, cp: np.ndarray) -> np.ndarray:
    return (job.recipe.seq_length // cp % tp == 0) | (not job.assumptions.whole_heads)


def checked_layouts(job: Job, layout: Layout) -> Layout:
    """As integer arrays of one shape. Any placement will do, since the domain's size may be traced."""
    columns = np.broadcast_arrays(*layout)
    if not columns[0].size or any(column.dtype.kind not in "biu" for column in columns):
        raise InputError("Give one layout or more, in whole numbers; `recompute` is an index into RECOMPUTE.")
    layout = Layout(*(column.astype(int) for column in columns))
    named = [
        _Choice(name, range(len(values)), lambda _: True, "there is no such setting") for name, values in _NAMED.items()
    ]
    for name, values, is_valid, rule in (*named, *_choices(job, sequence_parallel=True)):
        column = getattr(layout, name)
        holds = np.isin(column, values)
        if holds.all():  # Or else the rule might divide by 0.
            holds = holds & is_valid(layout._replace(dp_hb=1))
        if not holds.all():
            raise InputError(f"A layout has {name} = {column[~holds].flat[0]}: {rule}. Take one from valid_layouts().")
    for axis in AXES:
        claim = getattr(layout, f"{axis}_hb")
        if np.any((claim < 1) | (claim > getattr(layout, axis))):
            raise InputError(f"A layout's {axis}_hb must be from 1 to its {axis}. Take one from valid_layouts().")
    return layout


def _placements(job: Job) -> Iterator[_Choice]:
    """A relaxed domain is filled as far as equal domains allow."""
    domain = max(size for size in divisors(job.gpus) if size <= float(job.fabric.hb_domain_size))
    members, placing = divisors(domain), f"the groups' members in an HB domain must divide them and fill its {domain}"
    yield _Choice("tp_hb", members, lambda x: x.tp % x.tp_hb == 0, placing)
    yield _Choice("cp_hb", members, lambda x: np.gcd(x.cp, domain // x.tp_hb) % x.cp_hb == 0, placing)
    yield _Choice("pp_hb", members, lambda x: np.gcd(x.pp, domain // (x.tp_hb * x.cp_hb)) % x.pp_hb == 0, placing)
    yield _Choice(
        "dp_hb",
        members,
        lambda x: (domain // (x.tp_hb * x.cp_hb * x.pp_hb) == x.dp_hb) & (x.dp % x.dp_hb == 0),
        placing,
    )


def _choices(job: Job, sequence_parallel: bool, placements: Iterable[_Choice] = ()) -> Iterator[_Choice]:
    model, recipe, gpus = job.model, job.recipe, job.gpus
    length, batch, is_flash = recipe.seq_length, recipe.global_batch_size, recipe.attention == "flash"
    degrees = divisors(gpus)

    splits = model.tensor_parallel_sizes if job.assumptions.whole_heads else degrees
    yield _Choice("tp", splits, lambda x: gpus % x.tp == 0, "TP must divide the GPUs, the heads and the MLP")
    most_cp = length // (2 * _TILE_TOKENS) if is_flash and not model.sliding_window else 1
    yield _Choice(
        "cp",
        degrees,
        lambda x: (
            ((x.cp == 1) | ((gpus // x.tp % x.cp == 0) & (length % (2 * x.cp) == 0) & (x.cp <= most_cp)))
            & (_splits_sequence(job, x.tp, x.cp) | ~_needs_sequence_parallel(job, x.tp))
        ),
        "CP needs FlashAttention and no sliding window; it must divide the GPUs left, and give each GPU two equal "
        f"parts of the sequence of at least {_TILE_TOKENS} tokens"
        + (", which with experts TP must divide" if model.experts else ""),
    )
    yield _Choice(
        "pp",
        degrees,
        lambda x: (gpus // (x.tp * x.cp) % x.pp == 0) & _fills(job, x.pp),
        f"PP must divide the GPUs left, and share {model.layers} layers evenly or with shorter first and last stages",
    )
    yield _Choice(
        "dp",
        degrees,
        lambda x: (gpus // (x.tp * x.cp * x.pp) == x.dp) & (batch % x.dp == 0),
        f"TP x CP x PP x DP must be {gpus:,}, and DP must divide --global-batch-size {batch:,}",
    )
    yield from placements
    yield _Choice(
        "ep",
        divisors(max(model.experts, 1)),
        lambda x: (x.dp % x.ep == 0) & ((x.ep % x.dp_hb == 0) | (x.dp_hb % x.ep == 0)),
        "EP must divide the experts and DP",
    )
    yield _Choice(
        "micro_batch_size",
        divisors(batch),
        lambda x: batch // x.dp % x.micro_batch_size == 0,
        "it must divide DP's share",
    )
    yield _Choice(
        "interleave",
        sorted({chunks for pp in degrees for chunks in divisors(-(-model.layers // pp))}),
        lambda x: (
            (x.interleave == 1)
            | (
                (x.pp > 1)
                & (batch // (x.dp * x.micro_batch_size) % x.pp == 0)
                & (-model.layers // x.pp % x.interleave == 0)
            )
        ),
        "interleaving needs a pipeline and micro-batches that PP divides, and must divide a stage's layers",
    )
    if sequence_parallel:
        yield _Choice(
            "sequence_parallel",
            (0, 1),
            lambda x: np.where(
                x.sequence_parallel, _splits_sequence(job, x.tp, x.cp), ~_needs_sequence_parallel(job, x.tp)
            ),
            "TP must divide each GPU's part of the sequence, and experts under TP need sequence parallelism",
        )


def _fills(job: Job, pp: np.ndarray) -> np.ndarray:
    """Whether the layers fill all stages equally, except perhaps the first and the last."""
    layers = job.model.layers
    spare = -layers % pp
    return (spare <= 2 * -(-layers // pp)) if job.assumptions.uneven_stages else (spare == 0)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _option(name: str) -> str:
    return OPTIONS.get(name, "--" + name.replace("_", "-"))


def code_of(name: str, value: Any) -> int:
    """A setting, checked, as `Layout` holds it."""
    if name not in Layout._fields:
        raise InputError(f"A layout has no {name!r}. It has {', '.join(Layout._fields)}.")
    if name not in _NAMED:
        check_count(_option(name), value)
        return value
    check_choice(_option(name), value, _NAMED[name])
    return _NAMED[name].index(value)


def _refusal(job: Job, name: str, rule: str, values: np.ndarray, value: int | None, is_valid: bytes) -> str:
    subject, others = f"{job.model.name} on {job.gpus:,} GPUs has no layout", values[np.frombuffer(is_valid, bool)]
    if not len(others):
        return f"{subject}: {rule}. Change --gpus, --global-batch-size or a setting of the layout."
    return f"{subject} with {_option(name)} {value}: {rule}. Choose from {', '.join(map(str, others))}."
