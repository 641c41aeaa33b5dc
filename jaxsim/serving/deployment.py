"""A model on GPUs, with its engine settings."""

import dataclasses
from enum import IntEnum
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from jaxsim.costs import Calibration, KernelCosts
from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.serving.cluster import Cluster, Pool, Router, padded_sizes_for
from jaxsim.serving.limits import check_length
from jaxsim.serving.operating_cost import DeploymentPrices, OperatingCost, operating_cost_of
from jaxsim.serving.result import Result
from jaxsim.serving.scheduler import MAX_LIMIT, MAX_NUM_SEQS, Scheduler
from jaxsim.serving.settings import NUMBERS, OTHERS, Place, check_amount, number, other, replaced, value_at
from jaxsim.specs import ModelShape, Parallelism
from jaxsim.step import Hardware, Shard, StepCost, cost_notes, step_breakdown, step_cost, uniform_batch
from jaxsim.topology import Fabric


class LinkGiven(IntEnum):
    """What the user said of the network, which tells whether two pools share an HB domain."""

    NOTHING = 0
    NIC = 1
    DOMAIN = 2


class Deployment(Module):
    """Replicas of one `vllm serve`, behind a router.

    Build it with `deploy`, and vary it with `replace`, also under `jit`, `vmap` and `grad`.
    """

    model: ModelShape = eqx.field(static=True)
    parallelism: Parallelism = eqx.field(static=True)  # Of one replica.
    replicas: int = eqx.field(static=True)
    kernels: KernelCosts
    calibration: Calibration
    hardware: Hardware
    fabric: Fabric  # Of the whole cluster, which may hold more than this.
    scheduler: Scheduler
    router: Router
    prices: DeploymentPrices
    padded_num_seqs: int = eqx.field(static=True, default=1024)  # A bound on `max_num_seqs`, for when that is traced.
    reference: Shard | None = None  # As in `Shard`.
    link_given: int | Int[Array, ""] = LinkGiven.NOTHING.value
    # These two only tell whether vLLM would start: what the KV cache was sized with, and what it cannot exceed.
    gpu_memory_utilization: float | Float[Array, ""] = 0.9
    most_gpu_blocks: int | Int[Array, ""] = MAX_LIMIT

    @property
    def gpus(self) -> int:
        return self.replicas * self.parallelism.gpus

    @property
    def pools(self) -> tuple["Deployment", ...]:
        """Itself alone. A disaggregated deployment has two."""
        return (self,)

    @property
    def shard(self) -> Shard:
        engine = self.parallelism.of_one_engine(self.model)
        return Shard(self.model, engine, self.kernels, self.hardware, self.fabric, self.reference)

    @property
    def speeds(self) -> dict[str, Array]:
        """The GPU's FLOP/s and bytes/s, under their names in `replace`. A model's own profile follows none of them."""
        return {name: value_at(self, place) for name, place in self._speed_places.items()}

    @property
    def numbers(self) -> dict[str, Array]:
        """Every real number that `replace` can set, in bytes, seconds, dollars and watts. Each has a derivative."""
        numbers = {name: value_at(self, place) for name, place in NUMBERS.items()}
        return {name: value for name, value in numbers.items() if value is not None} | self.speeds

    @property
    def _speed_places(self) -> dict[str, Place]:
        if self.shard.rests_on_profile:
            return {}
        flops = {f"{each}_flops": ("hardware", "flops_per_s", each) for each in self.hardware.flops_per_s}
        return {**flops, "memory_bandwidth": ("hardware", "memory_bandwidth_bytes_per_s")}

    def replace(self, **changes: Any) -> "Deployment":
        """Set any of `numbers`, fields of `Scheduler`, `fabric`, `router`, `prices`, `calibration` or `kernels`.

        `hb_domain_size` may be fractional. Nothing else follows: the KV cache keeps its size when the limits change.
        """
        numbers = NUMBERS | self._speed_places
        if unknown := [name for name in changes if name not in numbers and name not in OTHERS]:
            speeds = ", ".join(self.speeds)
            remedy = f"This GPU's speeds are {speeds}" if speeds else "Speeds need use_profile=False"
            raise InputError(
                f"replace() cannot set {', '.join(unknown)}. Check the name, or call deploy() again. {remedy}."
            )
        placed = {numbers[name]: number(name, value) for name, value in changes.items() if name in numbers}
        placed |= {OTHERS[name]: other(name, value) for name, value in changes.items() if name in OTHERS}
        changed: Deployment = replaced(self, placed)
        is_plain = not any(isinstance(leaf, Tracer) or np.ndim(leaf) for leaf in jax.tree.leaves(changed.scheduler))
        if "max_model_len" in changes and is_plain:
            check_length(changed.scheduler, self.model, self.hardware.gpu, self.parallelism)
        return changed.with_links_given(**changes)

    def with_links_given(self, **settings: Any) -> "Deployment":
        """Records the first of `settings` that says how pools are joined. A domain's size says more than a NIC."""
        given = {name for name, value in settings.items() if value is not None}
        link = LinkGiven.NIC if given & {"nic_bandwidth", "nic_latency"} else LinkGiven.NOTHING
        link = LinkGiven.DOMAIN if "hb_domain_size" in given else link
        return dataclasses.replace(self, link_given=self.link_given + link.value * (self.link_given == 0))

    def step_cost(self) -> StepCost:
        return step_cost(self.shard, self.calibration, self.scheduler.largest_graph())

    def pool(self) -> Pool:
        ranks = self.parallelism.of_one_engine(self.model).data
        engines = self.replicas * self.parallelism.data // ranks
        seqs = self.scheduler.max_num_seqs
        most_seqs = self.padded_num_seqs if isinstance(seqs, Tracer) else min(int(np.max(seqs)), MAX_NUM_SEQS)
        stages, padded = self.parallelism.pipeline, padded_sizes_for(engines, ranks, most_seqs)
        return Pool(self.step_cost(), self.scheduler, engines, ranks, self.router, stages, padded)

    def cluster(self) -> Cluster:
        """The tables that `serve` runs."""
        return Cluster((self.pool(),))

    def upkeep(self) -> OperatingCost:
        return operating_cost_of(self.gpus, self.prices, self.fabric)

    def breakdown(
        self, decodes: int = 0, context: int = 0, prefill_tokens: int = 0, cached: int = 0
    ) -> dict[str, Float[Array, ""]]:
        """Seconds by operator, which sum to the duration of one step.

        On every rank, the step has `decodes` of `context` tokens each, and a chunk of `prefill_tokens` over `cached`.
        """
        sizes = {"decodes": decodes, "context": context, "prefill_tokens": prefill_tokens, "cached": cached}
        for name, size in sizes.items():
            check_amount(name, size)
        shard, batch = self.shard, uniform_batch(self.step_cost(), self.model.sliding_window, **sizes)
        tokens = self.scheduler.padded_tokens(batch.padded_tokens)
        padded = batch._replace(padded_tokens=tokens, group_tokens=tokens * shard.parallelism.data)
        return step_breakdown(shard, self.calibration, padded, self.scheduler.largest_graph())

    def notes(self, result: Result | None = None) -> list[str]:
        """What in the costs was borrowed, scaled or extrapolated, up to the sizes that `result` reached."""
        return cost_notes(self.shard, *(() if result is None else (int(np.max(size)) for size in result.largest)))
