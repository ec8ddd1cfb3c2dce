"""Small networks on our ops, in which several steps share a launch."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from jaxkern import Snake, accelerate, conv1d
from jaxkern.ops.conv.taps_first import taps_first
from op_table import Operand, convolution
from support import TF32


def residual_unit(conv, x, first, second, alpha, *, dilation=1, middle="snake", **options):
    """With no middle channels other than x's, it has a Snake before it too."""
    first_bias, second_bias = first[0, 0], second[0, 0]
    between = Snake(alpha, alpha + 1) if middle == "snake" else middle
    before = None if middle == "snake" and alpha.shape != x.shape[-1:] else between
    scale = options.pop("scale", 1.0)
    y = conv(x, first, input_activation=before, bias=first_bias, dilation=dilation, **options)
    return conv(
        y, second, input_activation=between, bias=second_bias, residual=x, scale=scale, **options
    )


def branches(conv, x, kernels, before, **options):
    """Two layers in each, with a residual around them."""
    layer = partial(conv, input_activation=before, **options)
    return [
        layer(layer(x, kernel, dilation=n), kernel / 2, bias=kernel[0, 0], residual=x)
        for n, kernel in enumerate(kernels, 1)
    ]


def _unit(x, first, second, alpha, lengths, **options):
    arrays = (each.astype("float16") / 2 for each in (x, first, second))
    y = accelerate(residual_unit)(conv1d, *arrays, abs(alpha), lengths=lengths, **options)
    return y.astype(x.dtype)


def _branches(x, kernel, alpha, *, anti_alias, repeats=1, **options):
    """More than 96 channels are too wide to fuse with an anti-aliased Snake."""
    x, alpha = jnp.tile(x, repeats), jnp.tile(abs(alpha), repeats)
    kernel = jnp.tile(kernel, (1, repeats, repeats)) / (4 * repeats)
    before = Snake(alpha, anti_alias=anti_alias)
    return sum(accelerate(branches)(conv1d, x, [kernel, kernel[1:]], before, **options))[..., :8]


def _skipped_snake(x, kernel, alpha, *, anti_alias, **options):
    """In the backward pass, the Snake's kernel adds the residual's cotangent."""
    x = conv1d(x, kernel / 4, **options)
    before = Snake(abs(alpha), anti_alias=anti_alias)
    return conv1d(x, kernel / 4, input_activation=before, residual=x, **options)


def _from_a_checkpoint(x, first, second, **options):
    for kernel in taps_first([first, second], [True, False]):
        x = conv1d(x, kernel, **options)
    return x


def _row(name, function, *shapes, extra=()):
    operands = [Operand((2, 7, 8)), *(Operand(shape, shared=True) for shape in shapes), *extra]
    return replace(convolution(name, function, operands), tolerance=2 * TF32)


JOINT_ROWS = [
    _row("residual_unit", _unit, (3, 8, 8), (1, 8, 8), (8,), extra=[Operand((2,), high=8)]),
    _row("branches", partial(_branches, anti_alias=False), (3, 8, 8), (8,)),
    _row("fused_branches", partial(_branches, anti_alias=True), (3, 8, 8), (8,)),
    _row("wide_branches", partial(_branches, anti_alias=True, repeats=13), (3, 8, 8), (8,)),
    _row("skipped_snake", partial(_skipped_snake, anti_alias=False), (3, 8, 8), (8,)),
    _row("skipped_anti_alias", partial(_skipped_snake, anti_alias=True), (3, 8, 8), (8,)),
    _row("move_taps", _from_a_checkpoint, (2, 8, 3), (2, 4, 5)),
]
