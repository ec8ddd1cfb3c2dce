"""The primitives of a depthwise layer, its tangent and its cotangent.

Memory bounds such a layer, so one kernel gives all of its gradients, from nothing but its operands.
`_core/derivatives.py` describes the scheme. Channels are independent, so they may be sharded.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.auto_mesh import is_auto, lower_with_shard_axis
from jaxkern._core.core_axes import Weights
from jaxkern._core.derivatives import (
    cotangent_formula,
    cotangent_types,
    cotangent_weights,
    link_derivatives,
    nonzero,
    tangent_formula,
    tangent_weights,
)
from jaxkern._core.explicit_mesh import lower_per_shard
from jaxkern._core.partitioning import count_partitions
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Context, Implementation
from jaxkern._core.remat import checkpoint_as
from jaxkern._core.sharding import Spec, spec_of
from jaxkern.ops.activations import activate
from jaxkern.ops.conv.formula import flat_formula
from jaxkern.ops.conv.kernels import depthwise
from jaxkern.ops.conv.kernels.layout import MAX_RESIDUALS
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.primitive import ClipPrimitive, as_conv_general_dilated
from jaxkern.ops.conv.separate import after_prologue, combine, with_fewer_residuals
from jaxkern.ops.snake.resampling import masked


class _DepthwisePrimitive(ClipPrimitive):
    """Its parameters are the `layer`, and the `tree` that names its first operands.

    `call` also takes `shards`, the parts of the channels that XLA may split, and `is_partial` if
    its sums will be added to other shards'.
    """

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        layer, is_backward = params["layer"], self.target == depthwise.COTANGENT
        return depthwise.pays(layer.window, avals[0], layer.length, is_backward=is_backward)

    def lower_sharded(
        self,
        hardware: Hardware,
        ctx: Context,
        operands: Sequence[Any],
        /,
        *,
        implementation: Implementation = None,
        **params: Any,
    ) -> Any:
        inputs: Any = ctx.avals_in
        outputs: Any = ctx.avals_out
        x, weights = inputs[0], self.weights(**params)
        call = partial(self.call, hardware, **params, is_partial=True)
        if is_auto(ctx):
            shards = math.gcd(count_partitions(ctx), x.shape[-1])
            return lower_with_shard_axis(
                ctx, partial(call, shards=shards), operands, self.core(x), weights,
                may_choose=implementation is None, splits_channels=shards > 1,
            )  # fmt: skip

        *batch, _, channels = spec_of(x)
        batch_axes = tuple(jax.tree.leaves(batch))

        def specs(avals: Sequence[ShapedArray], shared: Any) -> list[Spec]:
            return [
                [*[None] * (aval.ndim - 1), channels]
                if index in shared
                else [*batch, None, channels][: aval.ndim]
                for index, aval in enumerate(avals)
            ]

        def summed(*shards: Array) -> list[Array]:
            return [
                (lax.psum(y, batch_axes) if index in weights.sums else y).astype(aval.dtype)
                for index, (y, aval) in enumerate(zip(call(*shards), outputs, strict=True))
            ]

        return lower_per_shard(
            ctx, summed, operands, specs(inputs, weights.operands), specs(outputs, weights.sums)
        )


class _Forward(_DepthwisePrimitive):
    def __init__(self) -> None:
        super().__init__(
            depthwise.FORWARD.name, formula=flat_formula, results=_like_y, platforms=CUDA_ALONE
        )

    def weights(self, **params: Any) -> Weights:
        return Weights(Operands.positions(params["tree"]).weights)

    def call(self, hardware: Hardware, /, *operands: Array, shards: int = 1, **params: Any) -> Any:
        named = with_fewer_residuals(params["tree"].unflatten(operands), MAX_RESIDUALS)
        return [depthwise.call(named, params["layer"], shards)]


class _Tangent(_DepthwisePrimitive):
    """Only forward mode runs it. Its sums are the forward kernel's, and the rest is XLA's."""

    def __init__(self) -> None:
        formula = partial(tangent_formula, flat_formula)
        super().__init__(
            f"{depthwise.FORWARD.name}_tangent",
            formula=formula,
            results=_like_y,
            platforms=CUDA_ALONE,
        )
        self.target = depthwise.FORWARD

    def weights(self, **params: Any) -> Weights:
        return tangent_weights(Operands.positions(params["tree"]).weights, params["live"])

    def call(self, hardware: Hardware, /, *operands: Array, shards: int = 1, **params: Any) -> Any:
        layer = params["layer"]
        bare = Layer(layer.window, layer.length, layer.precision, layer.groups)

        def sums(x: Array, kernel: Array, segment_ids: Array | None) -> Array:
            return depthwise.call(Operands(x, kernel, segment_ids=segment_ids), bare, shards)

        return tangent_formula(
            partial(_around_sums, _bilinear(sums)), *operands,
            live=params["live"], layer=layer, tree=params["tree"],
        )  # fmt: skip


class _Cotangent(_DepthwisePrimitive):
    def __init__(self) -> None:
        formula = partial(cotangent_formula, flat_formula)
        super().__init__(
            depthwise.COTANGENT.name, formula=formula, results=cotangent_types, platforms=CUDA_ALONE
        )

    def weights(self, **params: Any) -> Weights:
        return cotangent_weights(Operands.positions(params["tree"]).weights, params["live"])

    def call(self, hardware: Hardware, /, *operands: Array, shards: int = 1, **params: Any) -> Any:
        *primals, g = operands

        def cotangent_type(index: int, primal: Array) -> Any:
            dtype = jnp.float32 if index > 0 and params.get("is_partial") else primal.dtype
            return jax.ShapeDtypeStruct(primal.shape, dtype) if params["live"][index] else None

        named = params["tree"].unflatten
        wanted = named(map(cotangent_type, range(len(primals)), primals))
        return depthwise.call_cotangent(named(primals), g, params["layer"], wanted, shards)


def apply_depthwise(operands: Operands, layer: Layer, implementation: Implementation) -> Array:
    flat, tree = jax.tree.flatten(operands)
    return _forward_p(*flat, layer=layer, tree=tree, implementation=implementation)[0]


def _like_y(x: ShapedArray, kernel: ShapedArray, *_: Any, layer: Layer, **__: Any) -> Any:
    return [layer.result(x, kernel)]


def _bilinear(sums: Any) -> Any:
    """Gives `sums(x, kernel, segment_ids)` its JVP."""
    f = jax.custom_jvp(sums)
    f.defjvps(
        lambda dx, _, x, kernel, ids: sums(dx, kernel, ids),
        lambda d_kernel, _, x, kernel, ids: sums(x, d_kernel, ids),
        None,
    )
    return f


def _around_sums(sums: Any, *flat: Array, layer: Layer, tree: Any) -> list[Array]:
    operands, layer = after_prologue(tree.unflatten(flat), layer)
    z = sums(operands.x, operands.kernel, operands.segment_ids).astype(jnp.float32)
    if operands.bias is not None:
        z += jnp.broadcast_to(operands.bias.astype(z.dtype), z.shape)
    y = layer.scale * activate(z, layer.activation)
    return [masked(y.astype(operands.x.dtype), operands.y_lengths)]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any, **params: Any
) -> tuple[Any, Any]:
    """The residuals stay out of the tangent, so that the backward pass does not keep them."""
    (y,) = _forward_p.bind(*primals, tree=tree, **params)
    operands, d, layer = tree.unflatten(primals), tree.unflatten(tangents), params["layer"]
    flat, rest = jax.tree.flatten(operands._replace(residuals=()))
    live, present = nonzero(cast(Any, rest).flatten_up_to(d._replace(residuals=())))
    terms = _tangent_p.bind(*flat, *present, live=live, tree=rest, **params) if present else []
    if addends := nonzero(d.residuals)[1]:
        total = combine(addends[0], tuple(addends[1:]), layer.scale)
        terms = [*terms, masked(total, operands.y_lengths)]
    return [y], [sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(y).to_tangent_aval())]


_forward_p, _tangent_p, _cotangent_p = _Forward(), _Tangent(), _Cotangent()
ad.primitive_jvps[_forward_p] = _jvp
link_derivatives(_tangent_p, _cotangent_p)
checkpoint_as(_forward_p, as_conv_general_dilated)
