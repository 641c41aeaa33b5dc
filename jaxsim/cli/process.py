"""JAX's settings for a process that runs one command."""

import contextlib
import functools
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxsim import jax_settings

_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def with_jax_configured(command: Callable[..., None]) -> Callable[..., None]:
    """Import and configure JAX just before a command runs, so that its `--help` and its usage errors do without."""

    @functools.wraps(command)
    def configured(**arguments: Any) -> None:
        _configure_jax()
        command(**arguments)

    return configured


def _configure_jax() -> None:
    """Run on the CPU, and keep what is compiled in the user's cache, since compiling takes longer than simulating."""
    from jax import config

    if config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        config.update("jax_compilation_cache_dir", str(caches / "jaxsim"))
    folder = config.values["jax_compilation_cache_dir"]
    if folder and "://" not in folder and config.values["jax_enable_compilation_cache"]:
        jax_settings.program_folder = Path(folder) / "programs"
    config.update("jax_persistent_cache_min_compile_time_secs", 0)
    config.update("jax_traceback_in_locations_limit", 0)
    config.update("jax_platforms", "cpu")  # Merely starting on a GPU takes seconds, and most of its memory.
    jax_settings.use_quicker_compiler()
    gc.freeze()


def allow_accelerators() -> None:
    """Undo a command's choice of the CPU. Call it before anything is computed."""
    import jax

    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))


@contextlib.contextmanager
def mending_cache() -> Iterator[None]:
    """Delete a cache entry that JAX cannot read, so that it is written again. JAX would warn of it for ever."""
    show = warnings.showwarning

    def mend(message: Warning | str, *where: Any) -> None:
        unreadable = _UNREADABLE_ENTRY.match(str(message))
        if unreadable is None or not _delete_entries(unreadable[1]):
            show(message, *where)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE_ENTRY.pattern)
        warnings.showwarning = mend  # type: ignore[assignment]
        yield


def _delete_entries(function: str) -> bool:
    """Delete all the cache entries of a function, since the warning does not say which. Return whether they went."""
    if jax_settings.program_folder is None:
        return False
    try:
        for entry in jax_settings.program_folder.parent.glob(f"{function}-*-cache"):
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return True
