"""Configuring JAX without waiting for its import, which takes most of a second."""

import os
import sys
from pathlib import Path

program_folder: Path | None = None  # Where `jaxsim.programs` keeps what it traces. The command sets it.

_X64_VARIABLE = "JAX_ENABLE_X64"
_users_x64 = os.environ.get(_X64_VARIABLE)
_is_x64_pending = False  # Whether `os.environ` holds our value of that variable, for JAX to read.


def enable_x64() -> None:
    """Turn on JAX's 64-bit mode for this process, now if JAX is imported, and otherwise when it is."""
    global _is_x64_pending
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", True)
        return
    # JAX reads the mapping `os.environ`. A child process inherits the real environment, so that is put back.
    os.environ[_X64_VARIABLE], _is_x64_pending = "1", True
    if _users_x64 is None:
        os.unsetenv(_X64_VARIABLE)
    else:
        os.putenv(_X64_VARIABLE, _users_x64)


def restore_environment() -> None:
    """Take `enable_x64`'s variable out of `os.environ`, lest a copy of it be given to a child. Import JAX first."""
    global _is_x64_pending
    if _is_x64_pending:
        _is_x64_pending = False
        os.environ.pop(_X64_VARIABLE, None)
        if _users_x64 is not None:
            os.environ[_X64_VARIABLE] = _users_x64


def use_quicker_compiler() -> None:
    """Choose XLA's older emitters, which compile a quarter faster.

    It sets `XLA_FLAGS`, so it is for a process that owns its environment, before that computes anything.
    """
    import jaxlib

    if jaxlib.__version__.startswith("0.10."):  # Later ones have dropped the flag, and would abort on it.
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
