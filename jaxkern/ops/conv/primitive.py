"""The primitives of a layer and of its weights' gradient: their types, and where they run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.core_axes import Core, Weights
from jaxkern._core.derivatives import drop_unused_saves
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Context, Implementation
from jaxkern._core.remat import StandIn, checkpoint_as
from jaxkern._core.rowwise import RowwisePrimitive
from jaxkern.ops.activations import Activation, activate, times_slope
from jaxkern.ops.conv.backward_fusion import fuse_slope, fuse_sums
from jaxkern.ops.conv.formula import flat_formula, weight_gradient_formula
from jaxkern.ops.conv.fusion import call_layer, call_weight_gradient
from jaxkern.ops.conv.kernels import dense, grouped
from jaxkern.ops.conv.layer import Layer, Operands, WeightGradient


class ClipPrimitive(RowwisePrimitive):
    """Its rows are clips, so it needs time and the channels whole."""

    def core(self, *avals: ShapedArray, **params: Any) -> Core:
        return Core.of(avals[0].ndim, -1, 2)

    def lower(self, platform: str, ctx: Context, operands: Sequence[Any], /, **params: Any) -> Any:
        self._fuse_sums(ctx, operands, into_snakes=False)
        return super().lower(platform, ctx, operands, **params)

    def lower_local(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        """Before a formula, XLA may fuse a sum itself. Before a kernel, it cannot."""
        self._fuse_sums(ctx, operands, into_snakes=True)
        return super().lower_local(hardware, ctx, operands, **params)

    def _fuse_sums(self, ctx: Context, operands: Sequence[Any], *, into_snakes: bool) -> None:
        avals: Any = ctx.avals_in
        for operand, aval in zip(operands, avals, strict=True):
            fuse_sums(ctx, operand, aval, into_snakes=into_snakes)


class _LayerPrimitive(ClipPrimitive):
    """Its parameters are the `layer`, and the `tree` that gives its flat operands their names."""

    def __init__(self) -> None:
        def results(x: ShapedArray, kernel: ShapedArray, *_: Any, layer: Layer, tree: Any) -> Any:
            return [layer.result(x, kernel)] * (1 + layer.save)

        super().__init__("conv1d", formula=flat_formula, results=results, platforms=CUDA_ALONE)

    def weights(self, **params: Any) -> Weights:
        return Weights(Operands.positions(params["tree"]).weights)

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        layer, (x, kernel, *_) = params["layer"], avals
        y = layer.result(x, kernel)
        if layer.groups > 1:
            return hardware.is_hopper and grouped.pays(x, y)
        return hardware.is_hopper and dense.pays(layer.window, x, y)

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        return call_layer(hardware, params["tree"].unflatten(operands), params["layer"])


class _WeightGradientPrimitive(ClipPrimitive):
    """Its operands are x and y's cotangent, and its parameter is the `gradient`."""

    def __init__(self) -> None:
        super().__init__(
            "conv1d_weight_gradient",
            formula=weight_gradient_formula,
            results=lambda x, g, gradient: gradient.results(x, g),
            platforms=CUDA_ALONE,
        )

    def weights(self, **params: Any) -> Weights:
        return Weights(sums=range(1 + params["gradient"].bias))

    def for_partial_sums(self, **params: Any) -> dict[str, Any]:
        return {"gradient": replace(params["gradient"], dtype=jnp.dtype(jnp.float32))}

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        gradient, (x, g) = params["gradient"], avals
        if gradient.groups > 1:
            return hardware.is_hopper and grouped.pays(x, g)
        return hardware.is_hopper and g.size != 0

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        x, g = operands
        return call_weight_gradient(hardware, x, g, params["gradient"])


class _SlopePrimitive(RowwisePrimitive):
    """`times_slope`, in one equation whose lowering can pass the work to a kernel."""

    def __init__(self) -> None:
        def formula(values: Array, primal: Array, *, activation: Activation) -> list[Array]:
            return [times_slope(values, activation, primal)]

        super().__init__(
            "conv1d_slope", formula=formula, results=lambda g, _, **__: [g], version=None
        )

    def weights(self, **params: Any) -> Weights:
        return Weights()

    def lower(self, platform: str, ctx: Context, operands: Sequence[Any], /, **params: Any) -> Any:
        g, primal = operands
        if (product := fuse_slope(ctx, g, primal, params["activation"])) is not None:
            return [product]
        return super().lower(platform, ctx, operands, **params)


def apply_layer(
    operands: Operands, layer: Layer, implementation: Implementation, uncovered: str | None = None
) -> Sequence[Array]:
    flat, tree = jax.tree.flatten(operands)
    return layer_p(
        *flat, layer=layer, tree=tree, implementation=implementation, uncovered=uncovered
    )


def apply_weight_gradient(
    x: Array, g: Array, gradient: WeightGradient, implementation: Implementation
) -> Sequence[Array]:
    return weight_gradient_p.bind(x, g, gradient=gradient, implementation=implementation)


def apply_slope(values: Array, activation: Activation, primal: Array) -> Array:
    return slope_p(values, primal, activation=activation, implementation=None)[0]


def as_conv_general_dilated(*, layer: Layer, tree: Any, **_: Any) -> StandIn:
    """As in plain JAX, a policy that saves convolutions keeps z, and the activation runs again."""
    params = {
        "window_strides": (layer.window.stride,),
        "lhs_dilation": (layer.window.upsampling,),
        "rhs_dilation": (layer.window.dilation,),
        "feature_group_count": layer.groups,
        "precision": layer.precision,
    }
    if layer.save and layer.scale == 1 and not Operands.positions(tree).residuals:
        return StandIn(
            lax.conv_general_dilated_p, params, 1, lambda z: [activate(z, layer.activation), z]
        )
    return StandIn(lax.conv_general_dilated_p, params, 1 + layer.save, lambda *kept: kept)


layer_p, weight_gradient_p = _LayerPrimitive(), _WeightGradientPrimitive()
slope_p = _SlopePrimitive()
drop_unused_saves(layer_p, "layer")
checkpoint_as(layer_p, as_conv_general_dilated)
