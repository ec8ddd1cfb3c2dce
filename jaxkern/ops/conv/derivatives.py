"""The derivative rules of a layer and of its weights' gradient. Importing this registers them.

Both are bilinear, and each one's transposes are the other or itself. So derivatives of any order
stay on the two kernels. In reverse mode an input activation stays inside them too: the weights'
gradient applies it again, and the signal's gradient applies its slope.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.derivatives import jvp_through, unless_zero
from jaxkern._core.primitive import Implementation
from jaxkern.ops.activations import times_slope
from jaxkern.ops.conv.layer import Layer, Operands, Slope, WeightGradient
from jaxkern.ops.conv.primitive import (
    apply_layer,
    apply_slope,
    apply_weight_gradient,
    layer_p,
    slope_p,
    weight_gradient_p,
)
from jaxkern.ops.conv.separate import after_prologue, combine
from jaxkern.ops.snake.resampling import masked


def _layer_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    layer: Layer,
    tree: Any,
    implementation: Implementation,
) -> tuple[Any, Any]:
    """The forward kernel runs only once: it also writes z, if the activation's slope needs that."""
    operands: Operands = tree.unflatten(primals)
    if layer.snake or layer.slope or operands.has_lengths:
        steps = partial(_in_steps, layer=layer, tree=tree, implementation=implementation)
        return jvp_through(steps, primals, tangents)

    d: Operands = tree.unflatten(map(unless_zero, tangents))
    d = d._replace(residuals=tuple(each for each in d.residuals if each is not None))
    if not (activation := layer.activation):
        results = apply_layer(operands, layer, implementation)
        return results, [_linear_tangent(operands, d, layer, results[0], implementation)]

    is_bare = not operands.residuals and layer.scale == 1
    save = layer.save or not (is_bare and activation.has_slope_of_result)
    y, *saved = apply_layer(operands, replace(layer, save=save), implementation)
    linear = replace(layer, activation=None, scale=1.0, save=False)
    dz = _linear_tangent(operands, d._replace(residuals=()), linear, y, implementation)
    dy = combine(apply_slope(dz, activation, saved[0] if save else y), d.residuals, layer.scale)
    return ([y, *saved], [dy, dz]) if layer.save else ([y], [dy])


def _linear_tangent(
    operands: Operands, d: Operands, layer: Layer, y: Array, implementation: Implementation
) -> Array:
    """For a layer with no activation after its sums. Each term is the next one's residual."""
    terms = []
    if d.x is not None:
        activation = layer.named_input_activation
        slope = Slope(activation, of_input=True) if activation else None
        of_x = Operands(d.x, operands.kernel, primal=operands.x if slope else None)
        terms.append((of_x, replace(layer, input_activation=None, slope=slope)))
    if d.kernel is not None:
        terms.append((Operands(operands.x, d.kernel, d.bias), layer))
    is_bias_alone = d.bias is not None and d.kernel is None

    addends = d.residuals
    for index, (arrays, term) in enumerate(terms, 1):
        is_last = index == len(terms) and not is_bias_alone
        term = term if is_last else replace(term, scale=1.0)
        addends = tuple(apply_layer(arrays._replace(residuals=addends), term, implementation))
        if is_last:
            return addends[0]
    if is_bias_alone:
        addends = broadcast_to(d.bias.astype(jnp.float32), jax.typeof(y)), *addends
    if not addends:
        return jnp.zeros_like(y)
    return combine(addends[0], addends[1:], layer.scale).astype(y.dtype)


def _in_steps(
    *flat: Array, layer: Layer, tree: Any, implementation: Implementation
) -> Sequence[Array]:
    """The same layer, with the parts that have no derivative kernels in passes of their own."""
    operands, layer = after_prologue(tree.unflatten(flat), layer)
    if not layer.slope:
        (y,) = apply_layer(operands._replace(y_lengths=None), layer, implementation)
        return [masked(y, operands.y_lengths)]
    bare = replace(layer, slope=None, scale=1.0)
    (sums,) = apply_layer(Operands(operands.x, operands.kernel), bare, implementation)
    sums = times_slope(sums, layer.slope.activation, operands.primal)
    return [combine(sums, operands.residuals, layer.scale)]


def _layer_transpose(
    cotangents: Sequence[Any], *flat: Any, layer: Layer, tree: Any, implementation: Implementation
) -> list[Any]:
    operands: Operands = tree.unflatten(flat)
    x, kernel, bias, residuals = operands[:4]
    of_x, of_kernel, of_bias = map(ad.is_undefined_primal, (x, kernel, bias))
    is_nonlinear = layer.activation or (of_x and (of_kernel or layer.input_activation))
    has_no_kernel = layer.snake or operands.has_lengths or (layer.slope and not of_x)
    if is_nonlinear or has_no_kernel:
        params = {"layer": layer, "tree": tree, "implementation": implementation}
        return layer_p.transpose_formula(cotangents, *flat, **params)
    if (g := unless_zero(cotangents[0])) is None:
        return [None] * len(flat)

    g = combine(g, (), layer.scale)
    dx = d_kernel = d_bias = None
    if of_x:
        dx = _signal_gradient(
            layer, Operands(g, kernel, primal=operands.primal), x.aval, implementation
        )
    if of_kernel and layer.transposed:
        window = layer.window.transposed()
        gradient = WeightGradient(window, layer.precision, g.dtype, groups=layer.groups)
        (d_kernel,) = apply_weight_gradient(g, x, gradient, implementation)
    elif of_kernel:
        activation = layer.named_input_activation
        gradient = WeightGradient(
            layer.window, layer.precision, g.dtype, of_bias, activation, layer.groups
        )
        d_kernel, *sums = apply_weight_gradient(x, g, gradient, implementation)
        d_bias = next(iter(sums), None)
    if of_bias and d_bias is None:
        d_bias = g.sum(range(g.ndim - 1), jnp.float32)
    of_residuals = tuple(g if ad.is_undefined_primal(each) else None for each in residuals)
    results = tree.flatten_up_to(Operands(dx, d_kernel, d_bias, of_residuals))
    return list(map(_as_cotangent_of, flat, results))


def _signal_gradient(
    layer: Layer, operands: Operands, x: ShapedArray, implementation: Implementation
) -> Array:
    """`operands` have y's cotangent in x's place."""
    backward = Layer(
        layer.window.transposed(), x.shape[-2], layer.precision, layer.groups,
        transposed=not layer.transposed, slope=layer.slope and layer.slope.transposed(),
    )  # fmt: skip
    return apply_layer(operands, backward, implementation)[0]


def _weight_gradient_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    gradient: WeightGradient,
    implementation: Implementation,
) -> tuple[Any, Any]:
    (x, g), (dx, dg) = primals, map(unless_zero, tangents)
    results = apply_weight_gradient(x, g, gradient, implementation)
    terms: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if dg is not None:
        terms = list(apply_weight_gradient(x, dg, gradient, implementation))
    if dx is not None:
        if gradient.input_activation:
            dx = times_slope(dx, gradient.input_activation, x)
        plain = replace(gradient, bias=False, input_activation=None)
        (term,) = apply_weight_gradient(dx, g, plain, implementation)
        terms[0] = term if dg is None else terms[0] + term
    return results, terms


def _weight_gradient_transpose(
    cotangents: Sequence[Any],
    x: Any,
    g: Any,
    *,
    gradient: WeightGradient,
    implementation: Implementation,
) -> list[Any]:
    of_x = ad.is_undefined_primal(x)
    kernel = ad.instantiate_zeros(cotangents[0]).astype((g if of_x else x).dtype)
    length, activation = (g if of_x else g.aval).shape[-2], gradient.input_activation
    layer = Layer(
        gradient.window, length, gradient.precision, gradient.groups, input_activation=activation
    )
    if of_x:
        dx = _signal_gradient(layer, Operands(g, kernel), x.aval, implementation)
        return [_as_cotangent_of(x, dx), None]
    bias = unless_zero(cotangents[1]) if gradient.bias else None
    (dg,) = apply_layer(Operands(x, kernel, bias), layer, implementation)
    return [None, _as_cotangent_of(g, dg)]


def _slope_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, implementation: None, **params: Any
) -> tuple[Any, Any]:
    return jvp_through(slope_p.formula, primals, tangents, **params)


def _slope_transpose(cotangents: Sequence[Any], _: Any, primal: Array, **params: Any) -> list[Any]:
    g = unless_zero(cotangents[0])
    return [None if g is None else slope_p.bind(g, primal, **params)[0], None]


def _as_cotangent_of(operand: Any, value: Array | None) -> Array | None:
    """In the operand's dtype and sharding."""
    return None if value is None else broadcast_to(value.astype(operand.aval.dtype), operand.aval)


ad.primitive_jvps[layer_p] = _layer_jvp
ad.primitive_transposes[layer_p] = _layer_transpose
ad.primitive_jvps[weight_gradient_p] = _weight_gradient_jvp
ad.primitive_transposes[weight_gradient_p] = _weight_gradient_transpose
ad.primitive_jvps[slope_p] = _slope_jvp
ad.primitive_transposes[slope_p] = _slope_transpose
