"""Keeping traced programs from one run of a command to the next.

JAX's own cache spares the compiling, but finds its entry by the traced program, and tracing takes seconds.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import zlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
from jax import export

from jaxsim import jax_settings
from jaxsim.errors import InputError
from jaxsim.event_loop.launch import batches_in_lockstep
from jaxsim.files import replacing

Output = TypeVar("Output")

_LIBRARIES = ("jax", "jaxlib", "equinox", "numpy")


class KeptJit(Generic[Output]):
    """`jax.jit` of a function whose keyword arguments are `static`, and which returns arrays in plain containers.

    Its traced programs are kept on disk if `jax_settings.program_folder` is set and no argument is itself traced.

    Args:
        function: What to compile.
        *static: The names of its keyword arguments.
        **jit_options: Further arguments of `jax.jit`.
    """

    def __init__(self, function: Callable[..., Output], *static: str, **jit_options: Any) -> None:
        self._name, self._jit_options = f"{function.__module__}.{function.__qualname__}", jit_options
        self._function, self._jitted = function, jax.jit(function, static_argnames=static, **jit_options)
        self._loaded: dict[Any, Callable[..., Output]] = {}

    def __call__(self, *arguments: Any, **static: Any) -> Output:
        leaves = jax.tree.leaves(arguments)
        if (folder := _folder()) is None or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted(*arguments, **static)
        return self._program(folder, arguments, static)(*leaves)

    def compiled(self, *leaves: Any, **static: Any) -> jax.stages.Compiled:
        """Compile it ahead of time, for arguments that are each one array or its `ShapeDtypeStruct`."""
        if (folder := _folder()) is None:
            return self._jitted.lower(*leaves, **static).compile()
        return self._program(folder, leaves, static).lower(*leaves).compile()

    def _program(self, folder: Path, arguments: Any, static: dict[str, Any]) -> Any:
        """A jitted function of the arguments' leaves, whose program is read from `folder` or else traced into it."""
        leaves, tree = jax.tree.flatten(arguments)
        types = tuple((each.shape, each.dtype.name, each.weak_type) for each in map(jax.typeof, leaves))
        signature = self._name, tree, types, tuple(static.items())
        if signature not in self._loaded:
            # Unlike its text, a value's pickle leaves nothing out. It is only hashed.
            path = folder / hashlib.sha256(_build() + pickle.dumps(signature)).hexdigest()
            flat = jax.jit(lambda *leaves: self._function(*jax.tree.unflatten(tree, leaves), **static))
            program = _kept(path, lambda: export.export(flat)(*leaves).serialize())
            self._loaded[signature] = jax.jit(export.deserialize(program).call, **self._jit_options)
        return self._loaded[signature]


def allow_as_outputs(*named_tuples: Any) -> None:
    """Let a `KeptJit` function return these `NamedTuple` classes."""
    for kind in named_tuples:
        export.register_namedtuple_serialization(kind, serialized_name=f"{kind.__module__}.{kind.__qualname__}")


def _folder() -> Path | None:
    """Where to keep programs, or None if they cannot be kept.

    A kept program is for the default backend, and is loaded onto one device, which a sharded one cannot be.
    """
    if jax_settings.program_folder is None or jax.device_count() > 1:
        return None
    return jax_settings.program_folder if jax.default_backend() == "cpu" or batches_in_lockstep() else None


def _kept(path: Path, make: Callable[[], bytearray]) -> bytearray:
    """The program stored at `path`. One that is missing or damaged is made and stored."""
    with contextlib.suppress(OSError, zlib.error):
        return bytearray(zlib.decompress(path.read_bytes()))
    program = make()
    with contextlib.suppress(OSError, InputError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(zlib.compress(program, 1))
    return program


@functools.cache
def _build() -> bytes:
    """A hash of all that a program depends on but its arguments: jaxsim's files, the libraries and JAX's settings."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(("JAX_", "EQX_"))}
    digest = hashlib.sha256(repr([jax.default_backend(), sorted(settings.items())]).encode())
    digest.update(" ".join(map(metadata.version, _LIBRARIES)).encode())
    digest.update(own_files_digest())
    return digest.digest()


@functools.cache
def own_files_digest() -> bytes:
    """A hash of jaxsim's code and built-in data, which may change while its version number does not."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parent, followlinks=True)):
        for name in sorted(names):
            if name.endswith((".py", ".json", ".toml")):
                digest.update(Path(folder, name).read_bytes())
    return digest.digest()
