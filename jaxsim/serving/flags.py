"""A deployment, from values named and written as the flags of `jaxsim simulate` are."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from jaxsim.errors import InputError
from jaxsim.serving.build import deploy
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import PREFIXES, Disaggregated, by_pool, disaggregate
from jaxsim.specs.names import suggest
from jaxsim.topology import Prices, make_prices

_PRICES = tuple(field.name for field in dataclasses.fields(Prices))
POOL_FLAGS = (*inspect.signature(deploy).parameters, *_PRICES)
# What describes one GPU says nothing of another.
_OF_THE_GPU = ("gpu", "costs", "gpu_usd_per_hour", "gpu_power_w")


def deployment_of(**flags: Any) -> Deployment | Disaggregated:
    """From the arguments of `deploy` and the fields of `Prices`. One that is None keeps its default.

    Any name that starts with `prefill_` or `decode_` makes two pools, and sets that pool's value. Plain names set both.
    """
    return pooled(flags, pool_of)


def pooled(
    flags: dict[str, Any], make_pool: Callable[[dict[str, Any]], Deployment], also_of_the_gpu: Iterable[str] = ()
) -> Deployment | Disaggregated:
    """One pool or two, each made from its own flags."""
    given = {name: value for name, value in flags.items() if value is not None}
    of_the_gpu = (*_OF_THE_GPU, *also_of_the_gpu)
    if not any(name.startswith(PREFIXES) for name in given):
        return make_pool(given)
    pools = []
    for prefix, settings in zip(PREFIXES, by_pool(given), strict=True):
        own = [name for name in of_the_gpu if prefix + name in given]
        if any(name in own and settings[name] != given.get(name) for name in ("gpu", "costs")):
            settings = {name: value for name, value in settings.items() if name in own or name not in of_the_gpu}
        try:
            pools.append(make_pool(settings))
        except InputError as error:
            raise InputError(f"In the {prefix.rstrip('_')} pool: {error}") from None
    return disaggregate(*pools)


def pool_of(settings: dict[str, Any]) -> Deployment:
    for name in settings.keys() - POOL_FLAGS:
        raise InputError(f"Unknown setting {name!r}. {suggest(name, POOL_FLAGS)}")
    if "model" not in settings:
        raise InputError("Give a --model.")
    if prices := {name: settings.pop(name) for name in _PRICES if name in settings}:
        settings["prices"] = make_prices(**prices)
    return deploy(**settings)
