"""The formulas of the kernels in samples.cc, and their library."""

from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import native
from jaxkern.extend import Library, Op, Target


@cache
def library():
    return Library("samples", native.built("samples", [Path(__file__).with_suffix(".cc")]).parent)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def scale(x, w, *, gain=1.0, mistake=None):
    y = gain * w * x
    return y, (y**2).sum(-1, keepdims=True)


def scale_op(**changes):
    options = {
        "forward": Target("scale", 2),
        "backward": Target("scale_cotangent"),
        "jvp": Target("scale_tangent"),
        "core_axes": [-1],
        "weights": ["w"],
    }
    return Op(scale, library(), **options | changes)


def cumsum(x, axis=-1):
    return jnp.cumsum(x, axis)


def cumsum_op(core_axes):
    return Op(cumsum, library(), forward=Target("cumsum"), core_axes=core_axes)


def peak(x, shift, *, levels: tuple[float, ...]):
    """Of each matrix: its largest element's place, and that element plus a shift and each level."""
    flat = x.reshape(*x.shape[:-2], -1)
    return flat.argmax(-1).astype("int32"), (flat.max(-1) + shift)[..., None] + jnp.array(levels)


def peak_op():
    def places(x, shift, *, levels):
        return jax.ShapeDtypeStruct((shift.size,), "int32")

    backward = Target("peak_cotangent", workspace=places)
    return Op(peak, library(), forward=Target("peak"), backward=backward, core_axes=[-2, -1])
