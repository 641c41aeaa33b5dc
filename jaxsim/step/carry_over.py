"""Carrying a model's own profile over to another precision, tensor-parallel size or edition of the GPU.

A pack and a profile can differ by a third on the same kernels. If one flag swapped them, that difference would look
like the flag's effect. So the pack gives only the ratio between the two cases, and the profile gives the level.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxsim.costs import KernelCosts
from jaxsim.costs.monotone import Seconds, Sizes
from jaxsim.costs.numbers import library
from jaxsim.costs.pack.work import Times
from jaxsim.step.shard import Shard

Operators = Callable[[Shard, Sizes], dict[str, Seconds]]


def carried_over_s(shard: Shard, operators_s: Operators, ends: Sizes) -> dict[str, Seconds]:
    """`operators_s` at the ends of a grid's cells, each family scaled as the reference's profile is to its pack."""
    times_s = operators_s(shard, ends)
    if shard.reference is None:
        return times_s
    profile_s = operators_s(shard.reference, ends)
    pack_s = operators_s(dataclasses.replace(shard.reference, kernels=KernelCosts()), ends)

    def family_s(by_name: dict[str, Seconds], like: str) -> Times:
        alike = (time_s for name, time_s in by_name.items() if _is_moe(name) == _is_moe(like))
        return sum(alike, np.zeros(ends.shape))

    return {
        name: _never_falling(time_s * family_s(profile_s, name) / family_s(pack_s, name))
        for name, time_s in times_s.items()
    }


def _is_moe(operator: str) -> bool:
    return operator in ("experts", "router")


def _never_falling(at_ends: Seconds) -> Seconds:
    in_order = at_ends.T.ravel()
    return library(at_ends).maximum.accumulate(in_order).reshape(-1, 2).T
