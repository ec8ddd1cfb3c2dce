"""Residual vector quantisation: each code picks a vector that refines the sum of those before."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxkern.models.layers.module import Module

ABSENT = -1  # a code that a frame leaves out
LEAST_USAGE = 1e-5


def look_up(tables: Array, codes: Array) -> Array:
    """`[books, size, dim]` at `[..., books]`. An absent code gives zeros, and any other that is out
    of range NaN."""
    books, size, dim = tables.shape
    indices = codes.clip(0, size - 1) + size * jnp.arange(books, dtype=codes.dtype)
    vectors = tables.reshape(-1, dim).at[indices].get(mode="promise_in_bounds")
    missing = jnp.where(codes == ABSENT, 0, jnp.nan).astype(tables.dtype)
    return jnp.where(((codes >= 0) & (codes < size))[..., None], vectors, missing[..., None])


def nearest(table: Array, x: Array) -> Array:
    """The index of each vector's nearest row."""
    return (jnp.square(table).sum(1) - 2 * x @ table.T).argmin(-1).astype(jnp.int32)


def centroids(m: Module, sums: str, size: int, dim: int) -> Array:
    """A codebook that was trained by moving averages is stored as its clusters' sums and sizes."""
    usage = m.get("cluster_usage", size, fill=1, is_wide=True)
    return m.get(sums, size, dim, is_wide=True) / usage.clip(LEAST_USAGE)[:, None]


def dequantize(m: Module, groups: Sequence[tuple[Sequence[Array], Array]], codes: Array) -> Array:
    """Each group is some codebooks in a row, and the `[out, dim]` that projects their sum."""
    tables = jnp.stack([table for tables, _ in groups for table in tables]).astype(m.dtype)
    vectors, sums = look_up(tables, codes), []
    for tables_of_group, _ in groups:
        own, vectors = jnp.split(vectors, [len(tables_of_group)], -2)
        sums.append(own.sum(-2))
    projection = jnp.concatenate([weight for _, weight in groups], 1).astype(m.dtype)
    return m.multiply(jnp.concatenate(sums, -1), projection)
