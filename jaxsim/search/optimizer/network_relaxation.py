"""A training design's time and bill as a differentiable function of its network, with the layout held."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim.search.layout_choice import Network, blanked, fabric_of, tables_of
from jaxsim.search.optimizer.descent import Linearized
from jaxsim.search.optimizer.ledger import Ledger, Simulated
from jaxsim.search.optimizer.space import Points
from jaxsim.search.training_designs import cluster_metrics
from jaxsim.topology import FABRICS, Prices
from jaxsim.training import Job, Layout
from jaxsim.training.layer import KernelTimes, Sizes, Split
from jaxsim.training.memory import stage_weights
from jaxsim.training.schedule import breakdown
from jaxsim.training.stage import stage_of
from jaxsim.training.transfers import transfers_of

_ROWS = {"fabric": 0} | {name: row for row, name in enumerate(Network._fields) if name not in ("kind", "gpus")}
_SMOOTH = ("hb_bandwidth", "hb_latency", "nic_bandwidth", "nic_latency", "oversubscription")
_RATES = ("tokens_per_s", "mfu", "hfu")


class NetworkRelaxation:
    """Lanes differ in the fabric's kind, domain size, radix and links. With its own best layout, each is faster yet."""

    lanes, steps, is_cheap = 32, 8, True

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._axes = ledger, ledger.space.axes
        self.varied = [place for place, axis in enumerate(self._axes) if axis.name in _ROWS and len(axis) > 1]
        self.followed = [n for n in self.varied if self._axes[n].is_fine and self._axes[n].name in _SMOOTH]
        # Another domain size may need another layout, and so a descent of its own.
        self.covered = [place for place in self.varied if self._axes[place].name != "hb_domain_size"]

    def around(self, start: int) -> Callable[[Points], Linearized]:
        ledger, parent = self._ledger, self._ledger.simulated(start)
        job, _, prices = ledger.evaluator.build(ledger.space.design(ledger.points[start]))
        layout = parent.layout
        tables = tables_of(job, np.array([[getattr(layout, field)] for field in Split._fields]))[:, 0]
        fabric = job.fabric
        links = [number for link in (fabric.hb, fabric.nic) for number in (link.bandwidth_bytes_per_s, link.latency_s)]
        network = fabric.kind, job.gpus, fabric.hb_domain_size, *links, fabric.radix, fabric.oversubscription
        gpu = parent.get("gpu_power_w", job.hardware.gpu.power_w or None), parent.get("gpu_usd")
        batch = float(job.recipe.global_batch_size)
        held = jax.device_put((blanked(job), Layout(*map(np.float64, layout)), tables, batch, prices, gpu))
        return functools.partial(self._at, parent, np.array(network, float), held)

    def _at(self, parent: Simulated, network: Float[np.ndarray, " numbers"], held: Any, points: Points) -> Linearized:
        networks = np.tile(network, (len(points), 1))
        for place in self.varied:
            axis = self._axes[place]
            numbers = axis.numbers if axis.is_ordered else np.array([_kind(level) for level in axis.levels])
            networks[:, _ROWS[axis.name]] = numbers[points[:, place]]
        rows = tuple(_ROWS[self._axes[place].name] for place in self.followed)
        slopes, values = jax.tree.map(np.asarray, _linearized(rows, networks, *held))
        kind, gpus, domain, *_, radix, oversubscription = networks.T
        can_be_built = (kind >= 0) & (domain >= 1) & (gpus % np.maximum(domain, 1) == 0) & (oversubscription < radix)
        values = {name: np.where(can_be_built, each, np.nan) for name, each in values.items()}
        time_s = values["iteration_s"]
        for name in _RATES:
            values[name] = parent[name] * parent["iteration_s"] / time_s
            slopes[name] = -(values[name] / time_s)[:, None] * slopes["iteration_s"]
        return values, slopes


def _kind(name: str) -> int:
    return FABRICS.index(name) if name in FABRICS else -1


# Optimising its machine code would take longer than all its runs.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _linearized(
    followed: tuple[int, ...],
    networks: Float[Array, "lanes numbers"],
    job: Job,
    layout: Layout,
    tables: Float[Array, " entries"],
    batch: Float[Array, ""],
    prices: Prices,
    gpu: tuple[Any, Any],
) -> tuple[dict[str, Array], dict[str, Array]]:
    rows, stage = np.array(followed, int), stage_of(job, layout, batch)
    sizes, kernels = Sizes(*tables[: len(Sizes._fields)]), KernelTimes(*tables[len(Sizes._fields) :])
    weights = stage_weights(job, layout, stage, sizes)

    def metrics(smooth: Float[Array, " smooth"], network: Float[Array, " numbers"]) -> Any:
        fabric = fabric_of(job.fabric, network.at[rows].set(smooth))
        timed = dataclasses.replace(job, fabric=fabric.idealized() if job.assumptions.ideal_collectives else fabric)
        transfers = transfers_of(timed, layout, stage, sizes, weights)
        time_s = jnp.asarray(sum(breakdown(timed, layout, stage, weights, kernels, transfers)))
        values = {"iteration_s": time_s} | cluster_metrics(fabric, prices, *gpu)
        return values, values

    return jax.vmap(jax.jacfwd(metrics, has_aux=True))(networks[:, rows], networks)
