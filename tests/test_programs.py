from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxsim import jax_settings, programs
from jaxsim.programs import KeptJit, allow_as_outputs


class Pair(NamedTuple):
    low: float
    high: float


allow_as_outputs(Pair)


class Scaled(eqx.Module):
    values: np.ndarray
    factor: int = eqx.field(static=True)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each call stands for a new process, and says whether it had to trace."""
    monkeypatch.setattr(jax_settings, "program_folder", tmp_path / "programs")

    def run(scaled, shift=0, transform=lambda kept: kept):
        traces = []

        def ends(scaled, shift):
            traces.append(1)
            values = scaled.values * scaled.factor + shift
            return Pair(values.min(), values.max())

        kept = KeptJit(ends, "shift")
        return transform(lambda scaled: kept(scaled, shift=shift))(scaled), bool(traces)

    return run


def test_a_program_is_traced_once_and_serves_other_values(run):
    assert run(Scaled(np.array([1.0, 2.0]), 3)) == (Pair(3, 6), True)
    assert run(Scaled(np.array([5.0, 4.0]), 3)) == (Pair(12, 15), False)


def test_whatever_a_program_depends_on_gets_it_traced_again(run, monkeypatch):
    values = np.array([1.0, 2.0])
    run(Scaled(values, 3))
    assert run(Scaled(values, 4)) == (Pair(4, 8), True)
    assert run(Scaled(values, 3), shift=1) == (Pair(4, 7), True)
    assert run(Scaled(values[:1], 3)) == (Pair(3, 3), True)
    assert run(Scaled(values.astype(int), 3)) == (Pair(3, 6), True)
    monkeypatch.setattr(programs, "_build", lambda: b"another release")
    assert run(Scaled(values, 3)) == (Pair(3, 6), True)


def test_a_damaged_or_unwritable_cache_changes_no_result(run, tmp_path, monkeypatch):
    scaled = Scaled(np.array([1.0, 2.0]), 3)
    run(scaled)
    (path,) = (tmp_path / "programs").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert [run(scaled), run(scaled)] == [(Pair(3, 6), True), (Pair(3, 6), False)]
    monkeypatch.setattr(jax_settings, "program_folder", path / "inside a file")
    assert run(scaled) == (Pair(3, 6), True)


def test_transformations_see_the_function_itself(run):
    scaled = Scaled(np.array([1.0, 2.0]), 3)
    run(scaled)
    slopes, traced = run(scaled, transform=jax.jacfwd)
    assert traced
    assert slopes.high.values.tolist() == [0, 3]
