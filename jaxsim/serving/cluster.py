"""What the event loop is given: pools of alike engines, with their costs already reduced to tables."""

from typing import Literal, NamedTuple, get_args

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsim.errors import InputError
from jaxsim.serving.scheduler import Scheduler
from jaxsim.specs.names import suggest
from jaxsim.step import StepCost

Policy = Literal["round-robin", "load", "prefix-aware"]
POLICIES: tuple[Policy, ...] = get_args(Policy)
MAX_RANKS = 16_384


class Router(eqx.Module):
    """Chooses the rank for each request. A rank's load is vLLM's score, 4 x waiting + running."""

    policy: Policy = eqx.field(static=True, default="load")
    load_weight_tokens: float | Float[Array, ""] = 256.0  # Prefix-aware: the uncached tokens that one load is worth.
    snapshot_s: float | Float[Array, ""] = 0.1  # How often it learns of admissions and finishes.

    def __check_init__(self) -> None:
        if self.policy not in POLICIES:
            raise InputError(f"Unknown --router {self.policy!r}. {suggest(self.policy, POLICIES)}")


class Room(NamedTuple):
    """The sizes that are compiled for. Pools with the same room share a compilation, and can share a `vmap` axis."""

    engines: int = 1
    ranks: int = 1


def room_for(engines: int, ranks: int) -> Room:
    return Room(*(1 if count == 1 else max(8, 1 << (count - 1).bit_length()) for count in (engines, ranks)))


class Pool(eqx.Module):
    """Independent engines. Each has ranks that step together, and each rank its own scheduler, KV and prefix cache.

    A dense model's data-parallel ranks are independent, so they count as engines.
    """

    cost: StepCost
    scheduler: Scheduler
    engines: int | Int[Array, ""] = 1
    ranks: int | Int[Array, ""] = 1
    router: Router = Router()
    stages: int = eqx.field(static=True, default=1)
    room: Room = eqx.field(static=True, default=Room())


class KvTransfer(eqx.Module):
    """Pulling a prompt's KV, from each rank of the prefill pool to each of the decode pool.

    A rank's links carry one transfer at a time, for `tokens` times its seconds per token. A side of length 1 stands
    for all of that pool's ranks, which are numbered `engine * ranks + rank`.
    """

    latency_s: Float[ArrayLike, "#sources #destinations"]
    source_s_per_token: Float[ArrayLike, "#sources #destinations"]
    destination_s_per_token: Float[ArrayLike, "#sources #destinations"]


class Cluster(eqx.Module):
    """One pool, or a prefill pool and a decode pool with the transfer between them."""

    pools: tuple[Pool, ...]
    transfer: KvTransfer | None = None
