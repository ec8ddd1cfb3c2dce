"""Compares an accelerated function with the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import accelerate, explain
from support import PLATFORM, TF32, assert_close, normal, stream

NWC = ("NWC", "WIO", "NWC")
TOLERANCE = 2 * TF32 if PLATFORM == "cuda" else 1e-4  # for a network and its backward pass


def coarse(array):
    """With so few bits that sums of products are exact, so no rounding can flip a ReLU."""
    return (np.round(array * 16) / 16).astype(array.dtype)


def conv(x, kernel, padding="SAME", stride=1, upsampling=1, dilation=1, groups=1):
    return lax.conv_general_dilated(
        x, kernel, [stride], padding, [upsampling], [dilation], NWC, groups
    )


def snake(x, alpha, epsilon=1e-9):
    return x + jnp.sin(alpha * x) ** 2 / (alpha + epsilon)


def with_gradients(f):
    def run(*args):
        y, pull = jax.vjp(f, *args)
        return y, pull(jax.tree.map(lambda y: normal(stream("cotangent"), y.shape, y.dtype), y))

    return run


def assert_same_meaning(f, *args, tolerance=TOLERANCE):
    """Its value, its gradients from outside, and those from inside, with all of their types."""

    def both(f, differentiated):
        return lambda *args: (f(*args), differentiated(*args))

    fast = accelerate(f)
    actual = jax.jit(both(fast, both(with_gradients(fast), accelerate(with_gradients(f)))))(*args)
    with jax.default_matmul_precision("highest"):
        value, gradients = jax.jit(both(f, with_gradients(f)))(*args)
    expected = value, (gradients, gradients)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected, tolerance)


def fused(f, *args):
    """What each layer takes in."""
    return [row.fused for row in explain(f, *args)]
