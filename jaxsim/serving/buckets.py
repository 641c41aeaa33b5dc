"""Padding to a few sizes, so that a workload of a new length rarely compiles anything large."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.workload import PrefixTree, Workload

Tree = TypeVar("Tree")


def bucket(size: int) -> int:
    """Powers of two from 512 to 4,096, then four sizes to each doubling."""
    power = max(1 << (size - 1).bit_length(), 512)
    spacing = power if power <= 4096 else power // 8
    return -(-size // spacing) * spacing


@partial(jax.jit, static_argnums=1)
def resized(arrays: Tree, rows: int) -> Tree:
    """Each array cut, or extended with zeros, to `rows` rows."""

    def resize(array: jax.Array) -> jax.Array:
        padding = [(0, rows - len(array), 0)] + [(0, 0, 0)] * (array.ndim - 1)
        return lax.pad(array, jnp.zeros((), array.dtype), padding)

    return jax.tree.map(resize, arrays)


def padded_in_send_order(workload: Workload, with_prefixes: bool) -> Workload:
    """Padding requests have no tokens, so they are never served."""
    tree, order = workload.prefixes if with_prefixes else None, workload.send_order
    columns = workload.arrival_s, workload.prompt_tokens, workload.output_tokens, tree and tree.leaf
    if order is not None:
        columns = jax.tree.map(lambda column: jnp.asarray(column)[order], columns)
    arrival_s, prompt_tokens, output_tokens, leaf = resized(columns, bucket(len(workload)))
    if tree is not None:
        nodes = bucket(len(tree.parent))
        if nodes < 2**20:  # Fewer sizes still, while memory is no concern.
            nodes = 1 << (nodes - 1).bit_length()
        parent, end_tokens = resized((tree.parent, tree.end_tokens), nodes)
        tree = PrefixTree(parent, end_tokens, leaf)
    return replace(
        workload,
        arrival_s=arrival_s,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        send_order=None,
        prefixes=tree,
    )
