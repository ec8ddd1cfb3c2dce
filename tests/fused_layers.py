"""A layer with all that it fuses around its sums, and its comparison with torch in float64."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest

import jaxkern
import torch_reference as reference
from convolutions import rounding
from jaxkern import Snake
from support import assert_close, derivatives, normal

LEAKY = ("leaky_relu", 0.1)
SNAKES = {"snake": False, "anti-aliased snake": True}


@dataclass
class Fused:
    """Its arrays are x, the kernel, the bias, a Snake's alpha, and the residuals."""

    sizes: tuple  # batch, steps, inputs, outputs, taps
    before: object
    options: dict
    residuals: int = 0
    transposed: bool = False

    def __str__(self):
        return (
            f"{self.sizes} {self.before} {self.options} +{self.residuals}" + " up" * self.transposed
        )

    def apply(self, module, x, kernel, bias, alpha, *residuals, **options):
        before = (
            Snake(alpha, anti_alias=SNAKES[self.before]) if self.before in SNAKES else self.before
        )
        f = module.conv_transpose1d if self.transposed else module.conv1d
        options |= {"residual": residuals} if residuals else {}
        return f(x, kernel, input_activation=before, bias=bias, **self.options, **options)

    def function(self, implementation="ffi", **options):
        return partial(self.apply, jaxkern, implementation=implementation, **options)

    def sample(self, rng, dtype):
        """With a cotangent. x has no zeros, where torch's leaky ReLU has another slope."""
        batch, steps, inputs, outputs, taps = self.sizes
        x, groups = normal(rng, (batch, steps, inputs), dtype), self.options.get("groups", 1)
        depth = inputs // groups
        sizes = (inputs, outputs // groups) if self.transposed else (depth, outputs)
        arrays = [
            np.where(x == 0, np.ones_like(x), x),
            normal(rng, (taps, *sizes), dtype, (taps * depth) ** -0.5),
            normal(rng, outputs, dtype),
            rng.uniform(0.5, 2, inputs).astype(np.float32),
        ]
        shape = jax.eval_shape(self.function("xla"), *arrays).shape
        *residuals, g = (normal(rng, shape, dtype) for _ in range(self.residuals + 1))
        # So that the bias's gradient neither cancels nor overflows.
        return [*arrays, *residuals], abs(g) / 16

    def check(self, rng, dtype, implementation="ffi", **options):
        (primals, g), (tangents, _) = self.sample(rng, dtype), self.sample(rng, dtype)
        f = self.function(implementation, **options)
        expected = reference.derivatives(
            partial(self.apply, reference, **options), primals, tangents, g
        )
        actual = derivatives(f, primals, tangents, g)
        assert [each.dtype for each in actual[2]] == [each.dtype for each in primals]
        assert_close(actual, expected, 4 * rounding(dtype))
        if implementation == "ffi":
            assert_close(f(*primals), expected[0], rounding(dtype))

    def check_lengths(self, rng, dtype, steps, implementation="ffi"):
        """NaN follows each clip, in every signal."""
        lengths = np.int32([-1, 0, 1, 2, 8, 9, steps // 2, steps - 3, steps - 1, steps, steps + 5])
        case = replace(self, sizes=(len(lengths), steps, *self.sizes[2:]))
        (primals, g), (tangents, _) = case.sample(rng, dtype), case.sample(rng, dtype)
        expected = reference.derivatives(
            partial(case.alone, lengths, g.shape), primals, tangents, g
        )

        ends = np.array([case.steps_of(n) for n in np.clip(lengths, 0, steps)])
        after_y = np.arange(g.shape[1]) >= ends[:, None]
        primals[0][np.arange(steps) >= lengths[:, None]] = g[after_y] = np.nan
        for residual in primals[4:]:
            residual[after_y] = np.nan
        y = case.function(implementation, lengths=lengths)(*primals)
        assert_close(y, expected[0], rounding(dtype))
        assert not np.asarray(y)[after_y].any()
        actual = derivatives(case.function(implementation, lengths=lengths), primals, tangents, g)
        assert_close(actual, expected, 4 * rounding(dtype))

    def alone(self, lengths, shape, x, kernel, bias, alpha, *residuals):
        """In torch, each row without the others and without its padding."""
        y = reference.torch.zeros(shape)
        for row, n in enumerate(np.clip(lengths, 0, x.shape[1])):
            if steps := self.steps_of(n):
                clips = (each[None, row, :steps] for each in residuals)
                y[row, :steps] = self.apply(
                    reference, x[None, row, :n], kernel, bias, alpha, *clips
                )[0]
        return y

    def steps_of(self, length):
        """Counted without the op."""
        taps, stride = self.sizes[-1], self.options.get("stride", 1)
        padding, reach = (
            self.options.get("padding", "SAME"),
            (taps - 1) * self.options.get("dilation", 1),
        )
        if padding == "SAME":
            return -(-length // stride)
        total = {"VALID": 0, "CAUSAL": reach}[padding] if type(padding) is str else sum(padding)
        if self.transposed:
            return length and max((length - 1) * stride + taps - total, 0)
        return len(range(0, length + total - reach, stride))


def fused(*sizes, before=LEAKY, residuals=0, transposed=False, **options):
    return Fused(sizes, before, options, residuals, transposed)


up = partial(fused, transposed=True)


def cases(*each):
    return pytest.mark.parametrize("case", each, ids=str)
