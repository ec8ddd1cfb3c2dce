"""lax's convolution, without the forms of it that XLA gets wrong before JAX 0.12.2:

- With negative padding on the left, a CPU reads the next clip, and then past the array.
- Split along a spatial axis of either operand, it gives wrong sums.
- With batch groups, as in a grouped kernel's gradient, a sum across shards counts each replica.

`grad` and `vmap` make such convolutions out of harmless ones. So this is a primitive, which borrows
lax's rules and takes the place of each convolution in their results. Its lowering then sees all
that would reach XLA, and knows whether the program is partitioned.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import jet
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._core.partitioning import is_partitioned, unsharded_along
from jaxkern._core.remat import StandIn, checkpoint_as

LAX = lax.conv_general_dilated_p
UNROLLED_POSITIONS = 64  # more would compile slowly, so they run in a loop


def lax_convolution(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    """`lax.conv_general_dilated`."""

    def plain(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, *args, **kwargs)

    if jax.__version_info__ >= (0, 12, 2):
        return plain(x, kernel)
    y = _guarding(plain, x, kernel)
    # checkify looks for NaNs after lax's arithmetic alone. XLA drops the product.
    return y * 1 if jnp.issubdtype(y.dtype, jnp.floating) else y


def _guarding(f: Callable[..., Array], *arrays: Array) -> Array:
    """`f(*arrays)`, with our primitive in place of lax's."""
    program = jax.make_jaxpr(f)(*arrays)
    equations = [e.replace(primitive=_guarded_p) if e.primitive is LAX else e for e in program.eqns]
    guarded = ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)
    return jaxpr_as_fun(guarded)(*arrays)[0]


def _transpose(g: Any, x: Any, kernel: Any, **params: Any) -> list[Array | None]:
    if type(g) is ad.Zero:
        return [None, None]
    of_x = ad.is_undefined_primal(x)

    def pull_back(g: Array, known: Array) -> Array:
        def linear(wanted: Array) -> Array:
            return LAX.bind(*((wanted, known) if of_x else (known, wanted)), **params)

        return jax.linear_transpose(linear, (x if of_x else kernel).aval)(g)[0]

    result = _guarding(pull_back, g, kernel if of_x else x)
    return [result, None] if of_x else [None, result]


def _batch(
    _: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _guarded_p.bind(*operands, **params), None
    return _guarding(jax.vmap(partial(LAX.bind, **params), tuple(dims)), *operands), 0


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    if not is_partitioned(ctx):
        return mlir.lower_fun(_trimmed_first, multiple_results=False)(ctx, *operands, **params)
    f = _by_positions if params["batch_group_count"] > 1 else _trimmed_first
    *of_operands, of_result = (axes[2:] for axes in params["dimension_numbers"])
    whole = map(unsharded_along, operands, of_operands)
    (y,) = mlir.lower_fun(f, multiple_results=False)(ctx, *whole, **params)
    return [unsharded_along(y, of_result)]


def _padded(
    x: Array, padding: Sequence[Any], dilation: Sequence[int], axes: Sequence[int]
) -> Array:
    edges: Any = {a: (*pair, n - 1) for a, pair, n in zip(axes, padding, dilation, strict=True)}
    return lax.pad(x, jnp.zeros((), x.dtype), [edges.get(a, (0, 0, 0)) for a in range(x.ndim)])


def _trimmed_first(x: Array, kernel: Array, **params: Any) -> Array:
    padding, dilation = params["padding"], params["lhs_dilation"]
    if all(jax.core.min_dim(left, 0) == 0 for left, _ in padding):
        return LAX.bind(x, kernel, **params)
    x = _padded(x, padding, dilation, params["dimension_numbers"].lhs_spec[2:])
    params |= {"padding": ((0, 0),) * len(padding), "lhs_dilation": (1,) * len(padding)}
    return LAX.bind(x, kernel, **params)


def _by_positions(x: Array, kernel: Array, **params: Any) -> Array:
    """A convolution with batch groups, as a batched product for each position of its result. In a
    kernel's gradient those are the taps, so they are few."""
    result = jax.eval_shape(partial(LAX.bind, **params), x, kernel)
    if 0 in (x.size, kernel.size, result.size):
        return jnp.zeros_like(result)
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    x = _padded(x, params["padding"], params["lhs_dilation"], x_axes[2:]).transpose(x_axes)
    x, kernel = (
        array.reshape(params["batch_group_count"], -1, *array.shape[1:])
        for array in (x, kernel.transpose(kernel_axes))
    )
    dilation, shape = params["rhs_dilation"], [result.shape[axis] for axis in y_axes]
    spans = [(n - 1) * d + 1 for n, d in zip(kernel.shape[3:], dilation, strict=True)]
    summed = tuple(range(2, x.ndim))

    def product_at(_: None, start: Array) -> tuple[None, Array]:
        corner = [jnp.zeros_like(start[0])] * 3 + list(start)
        window = lax.dynamic_slice(x, corner, [*x.shape[:3], *spans])
        window = lax.slice(window, [0] * x.ndim, window.shape, [1, 1, 1, *dilation])
        return None, lax.dot_general(
            window, kernel, ((summed, summed), ([0], [0])), params["precision"], result.dtype
        )

    starts = np.array(list(np.ndindex(*shape[2:]))) * params["window_strides"]
    products = lax.scan(product_at, None, starts, unroll=UNROLLED_POSITIONS)[1]
    return products.transpose(2, 1, 3, 0).reshape(shape).transpose(np.argsort(y_axes))


_guarded_p = Primitive("guarded_conv_general_dilated")
_guarded_p.def_impl(partial(xla.apply_primitive, _guarded_p))
_guarded_p.def_effectful_abstract_eval(LAX.abstract_eval)
ad.defjvp(
    _guarded_p,
    lambda dx, _, kernel, **params: _guarded_p.bind(dx, kernel, **params),
    lambda d_kernel, x, _, **params: _guarded_p.bind(x, d_kernel, **params),
)
ad.primitive_transposes[_guarded_p] = _transpose
batching.fancy_primitive_batchers[_guarded_p] = _batch
jet.jet_rules[_guarded_p] = jet.jet_rules[LAX]
checkpoint_as(_guarded_p, lambda **params: StandIn(LAX, params, 1, lambda y: [y]))
mlir.register_lowering(_guarded_p, _lower)
