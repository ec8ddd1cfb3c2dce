"""`jnp.fft.rfft`, but as two matrix products wherever XLA's own FFT is at fault:

- On a mesh, it gathers the whole batch.
- On a CPU, from JAX 0.11 until 0.12.2, it waits for the thread pool that it runs on. Several at
  once, as in a loss at many scales, take every thread and never end.

Only a lowering knows which applies, so this is a primitive.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._core.partitioning import is_partitioned
from jaxkern._core.platforms import is_offloaded


def rfft(x: Array) -> Array:
    return _rfft_p.bind(x, size=x.shape[-1], transposed=False)


def real_bins(size: int) -> np.ndarray:
    """Whether each bin is its own mirror image."""
    return 2 * np.arange(size // 2 + 1) % size == 0


def _by_products(x: Array) -> Array:
    """Cooley and Tukey's split into columns and rows, as near to a square as the size allows."""
    *leading, size = x.shape
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    columns, dtype = size // rows, np.result_type(x.dtype, np.complex64)

    def roots(height: int, width: int, order: int) -> np.ndarray:
        return np.exp(-2j * np.pi / order * np.outer(range(height), range(width))).astype(dtype)

    product = partial(jnp.einsum, precision="highest")
    z = x.reshape(*leading, rows, columns).astype(dtype)
    z = product("...rc,rk->...kc", z, roots(rows, rows, rows))
    z *= jnp.broadcast_to(roots(rows, columns, size), z.shape)
    z = product("...kc,cj->...jk", z, roots(columns, columns // 2 + 1, columns))
    return jax.lax.collapse(z, -2)[..., : size // 2 + 1]


def _result(x: ShapedArray, *, size: int, transposed: bool) -> ShapedArray:
    dtype = np.finfo(x.dtype).dtype if transposed else np.result_type(x.dtype, np.complex64)
    shape = *x.shape[:-1], size if transposed else size // 2 + 1
    return x.update(shape=shape, dtype=dtype, weak_type=False)


def _lower(ctx: mlir.LoweringRuleContext, operand: Any, *, size: int, transposed: bool) -> Any:
    on_cpu = "cpu" in (ctx.platforms or ctx.module_context.platforms) or is_offloaded(ctx)
    may_hang = on_cpu and (0, 11) <= jax.__version_info__ < (0, 12, 2)
    f: Any = _by_products if may_hang or is_partitioned(ctx) else jnp.fft.rfft

    def transpose(z: Array) -> Array:
        # At some sizes cuFFT does not ignore the imaginary parts of the bins that are real.
        is_real = jnp.broadcast_to(real_bins(size), z.shape)
        z = jnp.where(is_real, z.real.astype(z.dtype), z)
        return jax.linear_transpose(f, ctx.avals_out[0])(z)[0]

    return mlir.lower_fun(transpose if transposed else f, multiple_results=False)(ctx, operand)


def _batch(_: Any, operands: Any, dims: Any, **params: Any) -> tuple[Array, int | None]:
    (x,), (dim,) = operands, dims
    if dim is None:
        return _rfft_p.bind(x, **params), None
    return _rfft_p.bind(jnp.moveaxis(x, dim, 0), **params), 0


_rfft_p = Primitive("rfft")
_rfft_p.def_impl(partial(xla.apply_primitive, _rfft_p))
_rfft_p.def_abstract_eval(_result)
ad.deflinear(
    _rfft_p, lambda g, size, transposed: [_rfft_p.bind(g, size=size, transposed=not transposed)]
)
jet.deflinear(_rfft_p)
batching.fancy_primitive_batchers[_rfft_p] = _batch
mlir.register_lowering(_rfft_p, _lower, cacheable=False)
