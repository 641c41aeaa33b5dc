"""A `Batch` as one row of floats, to be kept in a memory or summed."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim.step import Batch

BATCH_COLUMNS = len(Batch._fields)


def row_of(batch: Batch) -> Float[Array, " columns"]:
    return jnp.stack([jnp.float64(0 if size is None else size) for size in batch])


def batch_of(row: Float[Array, " columns"], in_lockstep: bool) -> Batch:
    floats = Batch(*jnp.unstack(row))
    batch = Batch(*jnp.unstack((row + 0.5).astype(jnp.int64)))._replace(chunk_s=floats.chunk_s)
    return batch if in_lockstep else batch._replace(group_tokens=None)
