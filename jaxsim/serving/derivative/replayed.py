"""One engine's derivative: a replay of its schedule, corrected by its measured response to load."""

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxsim.serving.derivative.load import corrections_by_request, load_change, slopes_in_rate
from jaxsim.serving.derivative.replay import Replay
from jaxsim.serving.derivative.steps import gap_changes, step_changes_s
from jaxsim.serving.derivative.tangents import summary_change, zeros
from jaxsim.serving.experiment import Experiment, times_of
from jaxsim.serving.statistics import Summary, Times, gap_spread

_OVERFLOW = (
    "The run is too long for the log that its derivative needs. Simulate it once without differentiating, "
    "then pass simulate(..., log_rows=int(result.log_rows))."
)


class Replayed:
    def __init__(self, experiment: Experiment, log_rows: int, may_overflow: bool) -> None:
        self.experiment, self.run = experiment, experiment.run(log_rows)
        self.summary, log = experiment.measure(self.run), self.run.log
        assert log is not None
        if may_overflow:
            log = log._replace(event_count=eqx.error_if(log.event_count, self.run.log_rows > log_rows, _OVERFLOW))
        self.log = log

    def changes(self, change: Experiment) -> tuple[Times, Summary]:
        """The tangents of the requests' times and of the statistics, given that of the costs and the arrivals."""
        experiment, run, log, (pool,) = self.experiment, self.run, self.log, self.experiment.cluster.pools
        replay, itl = Replay(experiment, run, log), gap_spread(run.gaps)
        at_higher_rate = replay.changes(-experiment.workload.arrival_s, None)
        replayed = summary_change(experiment, run, at_higher_rate, zeros(itl), zeros(experiment.slo))
        missed = jax.tree.map(jnp.subtract, slopes_in_rate(experiment, self.summary), replayed)

        step_change_s = step_changes_s(pool.cost, change.cluster.pools[0].cost, pool.scheduler, log)
        times_change = replay.changes(change.workload.arrival_s, step_change_s)
        itl_change = gap_changes(itl, step_change_s, log)
        changed = summary_change(experiment, run, times_change, itl_change, zeros(experiment.slo))
        load = load_change(experiment, log, change.workload.arrival_s, step_change_s)
        corrections = {
            name: missed[name] * load.felt_by(name, value, replayed[name], changed[name])
            for name, value in self.summary.items()
        }
        by_request = corrections_by_request(experiment, times_of(run), at_higher_rate, corrections)
        return jax.tree.map(jnp.add, (times_change, changed), (by_request, corrections))
