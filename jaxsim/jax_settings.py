"""Configuring JAX without waiting for its import, which takes most of a second."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

program_folder: Path | None = None  # Where `jaxsim.programs` keeps what it traces. The command sets it.


def configure_jax(change: Callable[[Any], None]) -> None:
    """Call `change(jax.config)` now if JAX is imported, or else as the last step of its import.

    JAX's environment variables would do as much, but child processes would inherit them.
    """
    if "jax" in sys.modules:
        change(sys.modules["jax"].config)
    else:
        sys.meta_path.insert(0, _AfterJax(change))


def use_quicker_compiler() -> None:
    """For a process that owns its environment, before it computes. The older emitters compile a quarter faster."""
    import jaxlib

    if jaxlib.__version__.startswith("0.10."):  # Later ones have dropped the flag, and would abort on it.
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"


class _AfterJax:
    """An import finder that leaves the finding to those after it."""

    def __init__(self, change: Callable[[Any], None]) -> None:
        self._change = change

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "jax":
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_configure(module: ModuleType) -> None:
                execute(module)
                self._change(module.config)

            spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec
