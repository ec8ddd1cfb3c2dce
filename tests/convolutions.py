"""A convolution's sizes and options, and its comparison with torch in float64."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp

import jaxkern
import torch_reference as reference
from support import PLATFORM, TF32, assert_close, derivatives, normal

AS_ON_A_GPU = jax.make_user_context(False)  # so that JAX's caches keep those programs apart


@contextmanager
def formulas_of_a_gpu():
    def choose(*arrays, cpu, default):
        return default(*arrays)

    with mock.patch.object(jax.lax, "platform_dependent", choose), AS_ON_A_GPU(True):
        yield


def rounding(dtype):
    """Of the activated signal. Tensor cores read float32 as TF32, which has float16's bits."""
    return float(jnp.finfo("float16").eps if dtype == "float32" else jnp.finfo(dtype).eps / 2)


@dataclass(frozen=True)
class Layer:
    """With a bias. `options` are `conv1d`'s or, if `transposed`, `conv_transpose1d`'s."""

    batch: int
    steps: int
    inputs: int
    outputs: int
    taps: int
    options: dict = field(default_factory=dict)
    transposed: bool = False
    residual: bool = False

    def __str__(self):
        sizes = self.batch, self.steps, self.inputs, self.outputs, self.taps
        flags = ["transposed"] * self.transposed + ["residual"] * self.residual
        return " ".join([*map(str, sizes), *(f"{k}={v}" for k, v in self.options.items()), *flags])

    def apply(self, module, x, kernel, bias, *residual, **options):
        f = module.conv_transpose1d if self.transposed else module.conv1d
        options |= {"residual": residual[0]} if residual else {}
        return f(x, kernel, bias=bias, **self.options, **options)

    def function(self, implementation="ffi", **options):
        return partial(self.apply, jaxkern, implementation=implementation, **options)

    def sample(self, rng, dtype="float32"):
        """The operands, and a cotangent. TF32 holds their values exactly."""

        def draw(shape, scale=1.0):
            return normal(rng, shape, "float16" if dtype == "float32" else dtype, scale).astype(
                dtype
            )

        groups = self.options.get("groups", 1)
        depth = self.inputs // groups
        sizes = (self.inputs, self.outputs // groups) if self.transposed else (depth, self.outputs)
        operands = [
            draw((self.batch, self.steps, self.inputs)),
            draw((self.taps, *sizes), (self.taps * depth or 1) ** -0.5),
            draw(self.outputs),
        ]
        shape = jax.eval_shape(self.function("xla"), *operands).shape
        return [*operands, *[draw(shape)] * self.residual], draw(shape)

    def check(self, rng, dtype="float32", implementation="ffi", **options):
        """The kernels round the value once and, with no activation, the gradients too."""
        (primals, cotangent), (tangents, _) = self.sample(rng, dtype), self.sample(rng, dtype)
        arguments = primals, tangents, cotangent
        expected = reference.derivatives(partial(self.apply, reference), *arguments)
        value, tangent, gradients = derivatives(
            self.function(implementation, **options), *arguments
        )

        exact, rounded = 1e-5, max(1e-5, 2 * float(jnp.finfo(dtype).eps))
        if implementation != "ffi":
            exact = rounded
        if PLATFORM == "cuda":  # tensor cores truncate as they add
            exact = max(exact, (dtype == "float32") * 2**-15)
            rounded = max(rounded, ("activation" in self.options) * TF32)
        assert {result.dtype.name for result in (value, tangent, *gradients)} == {dtype}
        assert_close(value, expected[0], exact)
        assert_close(tangent, expected[1], rounded)
        assert_close(gradients, expected[2], rounded if "activation" in self.options else exact)


def layer(*sizes, transposed=False, residual=False, **options):
    return Layer(*sizes, options, transposed, residual)


def random_layer(rng, most_steps, channels):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    taps, stride = pick(1, 2, 3, 4, 7, 11), pick(1, 1, 2, 3, 4, 5)
    sizes = pick(1, 2, 3), int(rng.integers(8, most_steps)), pick(*channels), pick(*channels), taps
    padding = pick(0, 2), pick(-2, 1, 3)
    if rng.random() < 0.3:
        return layer(*sizes, transposed=True, stride=stride, padding=padding)
    dilation = pick(1, 1, 2, 3, 6)
    wide = padding[0] + (taps - 1) * dilation, padding[1]
    return layer(
        *sizes,
        stride=stride,
        dilation=dilation,
        padding=pick("SAME", "CAUSAL", wide, wide[::-1]),
        residual=pick(False, True),
        **pick({}, {}, {"activation": "silu"}),
    )
