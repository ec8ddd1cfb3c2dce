"""Chooses between one kernel and two, and calls them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._core.broadcasting import with_size
from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.conv.call import call_convolution, call_in_layout
from jaxkern.ops.conv.choice import unfolded_layout
from jaxkern.ops.conv.convolution import Extras
from jaxkern.ops.conv.primitive import conv_p
from jaxkern.ops.snake.primitives import ANTI_ALIAS, filter_attributes
from jaxkern.ops.snake.resampling import Resampler
from jaxkern.ops.snake_conv.fusion import Fusion
from jaxkern.ops.snake_conv.separate import activate
from jaxkern.ops.snake_conv.weights import can_pack, pack

ANTI_ALIAS_TARGET = Target("anti_alias_snake_conv1d")

MOST_REACH = 128  # that it takes
FILTERS = filter_attributes(*[Resampler.checked("up", 2, None)] * 2)


def call_snake_convolution(
    operands: Sequence[Array], fusion: Fusion, target: Target, is_hopper: bool
) -> list[Array]:
    """`target` is the convolution's with a plain Snake."""
    conv, ((x, kernel, *others), extras) = fusion.conv, fusion.split(operands)
    if not (is_hopper and _fuses(fusion, kernel)):
        x = _anti_alias(x, extras) if fusion.anti_alias else activate(x, extras, False, "ffi")
        target, extras = conv_p.target, extras._replace(snake=None)
    elif fusion.anti_alias:
        layout = unfolded_layout(conv.window, *kernel.shape[1:])
        weights = operands[-1] if fusion.is_packed else pack(kernel)
        return call_in_layout(
            ANTI_ALIAS_TARGET, layout, weights, [x, kernel, *others], conv, extras,
            may_pack=False, taps=conv.window.taps, **FILTERS,
        )  # fmt: skip
    return call_convolution(x, kernel, *others, target=target, conv=conv, extras=extras)


def _anti_alias(x: Array, extras: Extras) -> Array:
    """The activation on its own, with the precision that it has inside the fused kernel."""
    assert extras.snake
    *parameters, log_scale = extras.snake
    operands = [jnp.expand_dims(parameter, range(x.ndim - 1)) for parameter in parameters]
    if has_lengths := extras.lengths is not None:
        rows = with_size(x.shape, -2, 1)
        operands.append(jnp.broadcast_to(extras.lengths[..., None, None], rows))
    return call_target(
        ANTI_ALIAS, [jax.ShapeDtypeStruct(x.shape, x.dtype)], x, *operands, axis=-2,
        log_scale=log_scale, has_lengths=has_lengths, may_use_tf32=True, **FILTERS,
    )[0]  # fmt: skip


def _fuses(fusion: Fusion, kernel: Array) -> bool:
    w = fusion.conv.window
    if fusion.anti_alias:
        return can_pack(kernel.shape, kernel.dtype) and max(w.reach, abs(w.before)) <= MOST_REACH
    # Each tile of outputs activates x again, and one tap's products hide less of that. But with
    # lengths, two kernels would also need a pass to clear the padding.
    return fusion.has_lengths or kernel.shape[2] <= (512 if w.taps > 1 else 384)
