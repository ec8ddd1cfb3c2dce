"""The convolution and its weights' gradient: types, `vmap`, derivatives, and where they run.

Both are bilinear, and each one's transposes are the other or itself. So derivatives of any order
stay on the two kernels.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.core_axes import Core, Weights
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.derivatives import drop_unused_saves, unless_zero
from jaxkern._core.explicit_mesh import lower_per_shard, may_be_sharded
from jaxkern._core.library import BINARIES
from jaxkern._core.partitioning import is_partitioned
from jaxkern._core.platforms import local_gpus
from jaxkern._core.primitive import CUDA_ALONE, Implementation, Operation
from jaxkern._core.remat import StandIn, checkpoint_as
from jaxkern._core.sharding import spec_of
from jaxkern.ops.activations import activate
from jaxkern.ops.conv.call import call_convolution, call_weight_gradient
from jaxkern.ops.conv.choice import kernel_pays
from jaxkern.ops.conv.convolution import Convolution, WeightGradient
from jaxkern.ops.conv.formula import formula, weight_gradient_formula


class ClipOperation(Operation):
    """A forward convolution. Each of its operands has the clips' leading axes, or is a weight."""

    def describe(self, **params: Any) -> tuple[Convolution, Weights]:
        raise NotImplementedError

    def call(self, *operands: Array, is_hopper: bool, **params: Any) -> Sequence[Array]:
        """The kernels, on one device's clips."""
        raise NotImplementedError

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        """The mapped axis joins the clips, unless each entry has weights of its own."""
        weights = self.describe(**params)[1].operands
        if any(dims[index] is not None for index in weights):
            return self.batch_apart(operands, dims, **params)
        at_front = partial(batching.bdim_at_front, mesh_axis=vmap.explicit_mesh_axis)
        operands = [
            operand if index in weights else at_front(operand, dims[index], vmap.size)
            for index, operand in enumerate(operands)
        ]
        return self.bind(*operands, **params)

    def lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, operands: Sequence[Any], **params: Any
    ) -> Any:
        conv, weights = self.describe(**params)
        avals: Any = ctx.avals_in
        y: Any = ctx.avals_out[0]
        # An operand with no channels, such as the lengths, cannot be sharded along them.
        others = {*weights.operands, *(n for n, aval in enumerate(avals) if aval.ndim != y.ndim)}
        pays = kernel_pays(conv.window, avals[0], y, is_forward=True)
        _check_choice(platform, ctx, Weights(others), pays, **params)
        if not is_partitioned(ctx):
            is_hopper = BINARIES[platform].runs_sm90(local_gpus(ctx))
            call = partial(self.call, is_hopper=is_hopper, **params)
            return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
        clips = spec_of(avals[0])[:-2]
        inputs = [[] if index in weights.operands else clips for index in range(len(avals))]
        outputs = [clips] * len(ctx.avals_out)
        return lower_per_shard(ctx, partial(self.bind, **params), operands, inputs, outputs)


class _ConvolutionKernel(ClipOperation):
    def __init__(self) -> None:
        def results(x: ShapedArray, kernel: ShapedArray, *_: Any, conv: Convolution) -> Any:
            return [conv.result(x, kernel)] * (1 + conv.save)

        super().__init__("conv1d", formula=formula, results=results, platforms=CUDA_ALONE)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        drop_unused_saves(self, "conv")
        checkpoint_as(self, _as_conv_general_dilated)

    def describe(self, **params: Any) -> tuple[Convolution, Weights]:
        return params["conv"], Weights(range(1, 2 + params["conv"].bias))

    def call(self, *operands: Array, is_hopper: bool, **params: Any) -> Sequence[Array]:
        return call_convolution(*operands, target=self.target, conv=params["conv"])

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Any], *, conv: Convolution, **params: Any
    ) -> tuple[Any, Any]:
        """The forward kernel also writes the pre-activation z, so it runs only once. Each term of
        the tangent is the next one's residual."""
        saving = replace(conv, save=conv.activation is not None)
        y, *saved = self.bind(*primals, conv=saving, **params)
        x, kernel, _, _ = conv.split(primals)
        dx, d_kernel, d_bias, d_residual = conv.split(list(map(unless_zero, tangents)))

        dz = None if saved else d_residual
        if dx is not None:
            dz = _linear(conv, dx, kernel, None, dz, **params)
        if d_kernel is not None:
            dz = _linear(conv, x, d_kernel, d_bias, dz, **params)
        elif d_bias is not None:
            shift = broadcast_to(d_bias.astype(jnp.float32), jax.typeof(y))
            dz = (shift if dz is None else dz.astype(shift.dtype) + shift).astype(y.dtype)
        if not saved:
            return [y], [dz]

        dz = jnp.zeros_like(y) if dz is None else dz
        dy = jax.jvp(partial(activate, activation=conv.activation), saved, [dz])[1]
        dy = dy if d_residual is None else dy + d_residual
        return ([y, *saved], [dy, dz]) if conv.save else ([y], [dy])

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, conv: Convolution, **params: Any
    ) -> list[Any]:
        x, kernel, bias, residual = conv.split(operands)
        of_x, of_kernel, of_bias, of_residual = map(
            ad.is_undefined_primal, (x, kernel, bias, residual)
        )
        if conv.activation or (of_x and of_kernel):
            return self.transpose_formula(cotangents, *operands, conv=conv, **params)
        if (g := unless_zero(cotangents[0])) is None:
            return [None] * len(operands)

        dx = d_kernel = d_bias = None
        if of_x:
            dx = _signal_gradient(conv, g, kernel, x.aval, **params)
        if of_kernel and conv.transposed:
            gradient = WeightGradient(conv.window.transposed(), conv.precision, g.dtype)
            (d_kernel,) = weight_gradient_p.bind(g, x, gradient=gradient, **params)
        elif of_kernel:
            gradient = WeightGradient(conv.window, conv.precision, g.dtype, of_bias)
            d_kernel, *sums = weight_gradient_p.bind(x, g, gradient=gradient, **params)
            d_bias = next(iter(sums), None)
        if of_bias and d_bias is None:
            d_bias = g.sum(range(g.ndim - 1), jnp.float32)
        present = [
            dx,
            d_kernel,
            *[d_bias] * conv.bias,
            *[g if of_residual else None] * conv.residual,
        ]
        return list(map(_as_cotangent_of, operands, present))


class _WeightGradientKernel(Operation):
    def __init__(self) -> None:
        super().__init__(
            "conv1d_weight_gradient",
            formula=weight_gradient_formula,
            results=lambda x, g, gradient: gradient.results(x, g),
            platforms=CUDA_ALONE,
        )
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        return self.batch_apart(operands, dims, **params)

    def _jvp(
        self,
        primals: Sequence[Array],
        tangents: Sequence[Any],
        *,
        gradient: WeightGradient,
        **params: Any,
    ) -> tuple[Any, Any]:
        (x, g), (dx, dg) = primals, map(unless_zero, tangents)
        results = self.bind(x, g, gradient=gradient, **params)
        terms: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        if dg is not None:
            terms = list(self.bind(x, dg, gradient=gradient, **params))
        if dx is not None:
            (term,) = self.bind(dx, g, gradient=replace(gradient, bias=False), **params)
            terms[0] = term if dg is None else terms[0] + term
        return results, terms

    def _transpose(
        self, cotangents: Sequence[Any], x: Any, g: Any, *, gradient: WeightGradient, **params: Any
    ) -> list[Any]:
        of_x = ad.is_undefined_primal(x)
        known = g if of_x else x
        kernel = ad.instantiate_zeros(cotangents[0]).astype(known.dtype)
        conv = Convolution(gradient.window, (g if of_x else g.aval).shape[-2], gradient.precision)
        if of_x:
            return [_as_cotangent_of(x, _signal_gradient(conv, g, kernel, x.aval, **params)), None]
        bias = unless_zero(cotangents[1]) if gradient.bias else None
        return [None, _as_cotangent_of(g, _linear(conv, x, kernel, bias, None, **params))]

    def lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, operands: Sequence[Any], **params: Any
    ) -> Any:
        gradient = params["gradient"]
        avals: Any = ctx.avals_in
        pays = kernel_pays(gradient.window, *avals, is_forward=False)
        _check_choice(platform, ctx, Weights(), pays, **params)
        if not is_partitioned(ctx):
            call = partial(call_weight_gradient, target=self.target, gradient=gradient)
            return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
        clips = spec_of(avals[0])[:-2]
        across = tuple(jax.tree.leaves(clips))

        def summed(x: Array, g: Array) -> list[Array]:
            local = {**params, "gradient": replace(gradient, dtype=jnp.dtype(jnp.float32))}
            kernel, *bias = lax.psum(self.bind(x, g, **local), across)
            return [kernel.astype(gradient.dtype), *bias]

        return lower_per_shard(ctx, summed, operands, [clips] * 2, [[]] * len(ctx.avals_out))


def _linear(
    like: Convolution,
    x: Array,
    kernel: Array,
    bias: Array | None,
    residual: Array | None,
    **params: Any,
) -> Array:
    """A convolution with no activation."""
    conv = replace(
        like, bias=bias is not None, residual=residual is not None, activation=None, save=False
    )
    return conv_p.bind(*jax.tree.leaves([x, kernel, bias, residual]), conv=conv, **params)[0]


def _signal_gradient(
    conv: Convolution, g: Array, kernel: Array, x: ShapedArray, **params: Any
) -> Array:
    backward = replace(
        conv, window=conv.window.transposed(), length=x.shape[-2], transposed=not conv.transposed
    )
    return _linear(backward, g, kernel, None, None, **params)


def _as_cotangent_of(operand: Any, value: Array | None) -> Array | None:
    """In the operand's dtype and sharding."""
    return None if value is None else broadcast_to(value.astype(operand.aval.dtype), operand.aval)


def _check_choice(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    weights: Weights,
    pays: bool,
    *,
    implementation: Implementation,
    **_: Any,
) -> None:
    """Raises `Uncovered` where `implementation=None` should take the formula."""
    if implementation is not None:
        return
    if not (BINARIES[platform].runs_sm90(local_gpus(ctx)) and pays):
        raise Uncovered("that is faster than XLA's")
    x: Any = ctx.avals_in[0]
    channels = Core.of(x.ndim, -1, 1)
    if is_partitioned(ctx) and may_be_sharded(ctx, channels, weights):
        raise Uncovered("that is sure not to gather an operand")


def _as_conv_general_dilated(*, conv: Convolution, implementation: Implementation) -> StandIn:
    """As in plain JAX, a policy that saves convolutions keeps z, and the activation runs again."""
    params = {
        "window_strides": (conv.window.stride,),
        "lhs_dilation": (conv.window.upsampling,),
        "rhs_dilation": (conv.window.dilation,),
        "feature_group_count": conv.groups,
        "precision": conv.precision,
    }
    if conv.save and not conv.residual:
        return StandIn(
            lax.conv_general_dilated_p, params, 1, lambda z: [activate(z, conv.activation), z]
        )
    return StandIn(lax.conv_general_dilated_p, params, 1 + conv.save, lambda *kept: kept)


conv_p, weight_gradient_p = _ConvolutionKernel(), _WeightGradientKernel()
