"""What the event loop is given: pools of alike engines, with their costs already reduced to tables."""

from typing import Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.serving.scheduler import MAX_NUM_SEQS, Scheduler
from jaxsim.specs.names import suggest
from jaxsim.step import StepCost

Policy = Literal["round-robin", "load", "prefix-aware"]
POLICIES: tuple[Policy, ...] = get_args(Policy)
MAX_RANKS = 16_384
_SLOTS_FOR_ANY_POOL = 2**17
_LONGEST_S = 1e12


class Router(Module):
    """Chooses the rank for each request. A rank's load is vLLM's score, 4 x waiting + running."""

    policy: Policy = eqx.field(static=True, default="load")
    load_weight_tokens: float | Float[Array, ""] = 256.0  # Prefix-aware: the uncached tokens that one load is worth.
    snapshot_s: float | Float[Array, ""] = 0.1  # How often it learns of admissions and finishes.

    def __check_init__(self) -> None:
        if self.policy not in POLICIES:
            raise InputError(f"Unknown --router {self.policy!r}. {suggest(self.policy, POLICIES)}")


class PaddedSizes(NamedTuple):
    """The sizes that are compiled for. Pools with the same ones share a compilation, and can share a `vmap` axis."""

    engines: int = 1
    ranks: int = 1
    sequences: int = MAX_NUM_SEQS


def padded_sizes_for(engines: int, ranks: int, max_num_seqs: int = 1024) -> PaddedSizes:
    engines, ranks = (1 if count == 1 else max(8, _power_of_two(count)) for count in (engines, ranks))
    sequences = max(_SLOTS_FOR_ANY_POOL // (engines * ranks), _power_of_two(max(max_num_seqs, 1024)))
    return PaddedSizes(engines, ranks, min(sequences, MAX_NUM_SEQS))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Pool(Module):
    """Independent engines. Each has ranks that step together, and each rank its own scheduler, KV and prefix cache.

    A dense model's data-parallel ranks are independent, so they count as engines.
    """

    cost: StepCost
    scheduler: Scheduler
    engines: int | Int[Array, ""] = 1
    ranks: int | Int[Array, ""] = 1
    router: Router = Router()
    stages: int = eqx.field(static=True, default=1)
    padded: PaddedSizes = eqx.field(static=True, default=PaddedSizes())

    @property
    def most_ranks(self) -> int:
        return self.padded.engines * self.padded.ranks

    @property
    def is_lockstep(self) -> bool:
        return self.padded.ranks > 1

    def rules(self, requests: int) -> list[tuple[bool | Bool[Array, ""], str]]:
        """What must hold for the loop to run, each with the remedy if it does not."""
        padded, router, seqs = self.padded, self.router, self.scheduler.max_num_seqs
        fits = (self.engines >= 1) & (self.engines <= padded.engines) & (self.ranks >= 1) & (self.ranks <= padded.ranks)
        return [
            *self.scheduler.rules(),
            (self.most_ranks <= MAX_RANKS, f"A pool can have at most {MAX_RANKS:,} replicas and data-parallel ranks."),
            (
                fits & ((self.ranks > 1) == self.is_lockstep),
                "The pool's engines and ranks do not suit its padded sizes.",
            ),
            (
                (seqs <= padded.sequences) | (requests <= padded.sequences),
                f"These ranks were compiled for a max_num_seqs of at most {padded.sequences:,}. Give it to deploy().",
            ),
            (router.load_weight_tokens > 0, "The router's load weight must be above 0."),
            (router.snapshot_s >= 0, "The router's snapshot interval must be at least 0."),
        ]


class KvTransfer(Module):
    """Pulling a prompt's KV, from each rank of the prefill pool to each of the decode pool.

    A rank's links carry one transfer at a time, for `tokens` times its seconds per token. A side of length 1 stands
    for all of that pool's ranks, which are numbered `engine * ranks + rank`.
    """

    latency_s: Float[ArrayLike, "#sources #destinations"]
    source_s_per_token: Float[ArrayLike, "#sources #destinations"]
    destination_s_per_token: Float[ArrayLike, "#sources #destinations"]

    def table(self) -> Float[Array, "#sources #destinations 3"]:
        return jnp.stack(
            jnp.broadcast_arrays(self.latency_s, self.source_s_per_token, self.destination_s_per_token), -1
        )


class Cluster(Module):
    """One pool, or a prefill pool and a decode pool with the transfer between them."""

    pools: tuple[Pool, ...]
    transfer: KvTransfer | None = None

    @property
    def is_one_engine(self) -> bool:
        """Whether it is one rank of one stage."""
        return len(self.pools) == self.pools[0].most_ranks == self.pools[0].stages == 1

    def is_valid(self, requests: int) -> Bool[Array, ""]:
        """For settings and costs that were traced, and so could not be refused."""
        times_s = jax.tree.leaves(([pool.cost for pool in self.pools], self.transfer))
        holds = [holds for pool in self.pools for holds, _ in pool.rules(requests)]
        return jnp.all(jnp.array([*holds, *(jnp.all(jnp.abs(time_s) < _LONGEST_S) for time_s in times_s)]))
