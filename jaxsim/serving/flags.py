"""A deployment of one pool or two, from values named as the flags of `jaxsim simulate` are."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxsim.errors import InputError
from jaxsim.serving.build import deploy
from jaxsim.serving.deployment import Deployment
from jaxsim.serving.disaggregation import Disaggregated, by_pool, disaggregate
from jaxsim.settings import POOL_PREFIXES, SERVING_SETTINGS


def deployment_of(**flags: Any) -> Deployment | Disaggregated:
    """Build a deployment of one pool or two, as the commands do.

    Args:
        **flags: The arguments of `deploy`, which `help(deploy)` lists. One that is None keeps its default. A name
            that starts with `prefill_` or `decode_` makes two pools and sets that pool's value; plain names set both.

    Returns:
        A `Disaggregated` if any name has a pool's prefix, and otherwise a `Deployment`.
    """
    return pooled(flags, pool_of)


def pooled(
    flags: dict[str, Any], make_pool: Callable[[dict[str, Any]], Deployment], also_of_the_gpu: Iterable[str] = ()
) -> Deployment | Disaggregated:
    """Split flags between the pools, and make each pool from its own.

    Args:
        flags: As for `deployment_of`.
        make_pool: From one pool's settings, without prefixes, to its deployment.
        also_of_the_gpu: Further names that describe one kind of GPU, and that a pool with another does not inherit.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    if not any(name.startswith(POOL_PREFIXES) for name in given):
        return make_pool(given)
    of_the_gpu = [*(name for name, setting in SERVING_SETTINGS.items() if setting.scope == "gpu"), *also_of_the_gpu]
    pools = []
    for prefix, settings in zip(POOL_PREFIXES, by_pool(given), strict=True):
        own = [name for name in of_the_gpu if prefix + name in given]
        has_another_gpu = any(name in own and settings[name] != given.get(name) for name in ("gpu", "costs"))
        if has_another_gpu:
            settings = {name: value for name, value in settings.items() if name in own or name not in of_the_gpu}
        try:
            pools.append(make_pool(settings))
        except InputError as error:
            raise InputError(f"In the {prefix.rstrip('_')} pool: {error}") from None
    return disaggregate(*pools)


def pool_of(settings: dict[str, Any]) -> Deployment:
    """`deploy`, with a missing model refused as bad input."""
    if "model" not in settings:
        raise InputError("Give a --model.")
    return deploy(**settings)
