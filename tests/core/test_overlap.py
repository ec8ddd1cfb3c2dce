"""Results that take the place of operands, or of the arrays that those are slices of."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern
from jaxkern import add, glu, stack
from op_table import ROWS
from support import (
    PLATFORM,
    TF32,
    assert_close,
    assert_same_bits,
    lower_for,
    needs_cuda_build,
    normal,
)

pytestmark = pytest.mark.default_flags

SIDE = 4096 if PLATFORM == "cuda" else 256  # many more blocks than a GPU runs at once


def plain_stack(arrays, out, accumulate=False):
    return jnp.stack(arrays).reshape(out.shape) + (out if accumulate else 0)


def swapped(stack, x, **options):
    top, bottom = jnp.split(x, 2)
    return stack([bottom, top], out=x, **options)


# Each takes an `add` and a `stack`, and the array to donate.
PROGRAMS = {
    "add its first row": lambda add, _, x: add(x, x[:1]),
    "add to its last row": lambda add, _, x: add(x[-1:], x),
    "add itself": lambda add, _, x: add(x, x),
    "add a traced row": lambda add, _, x: lax.fori_loop(0, 3, lambda i, x: add(x, x[i][None]), x),
    "add into a shifted slice": lambda add, _, x: x.at[8:].set(add(x[:-8], x[:-8])),
    "add into the same slice": lambda add, _, x: x.at[8:].set(add(x[8:], x[:1])),
    "swap halves": lambda _, stack, x: swapped(stack, x),
    "add swapped halves": lambda _, stack, x: swapped(stack, x, accumulate=True),
    "swap a temporary": lambda _, stack, x: swapped(stack, 2 * x),
    "swap in a call": lambda _, stack, x: jax.jit(lambda a, b, out: stack([a, b], out=out))(
        x[len(x) // 2 :], x[: len(x) // 2], x
    ),
    "swap in a loop": lambda _, stack, x: lax.fori_loop(0, 3, lambda _, x: swapped(stack, x), x),
    "stack itself": lambda _, stack, x: stack([x], out=x, accumulate=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_donated_array_that_is_read_twice(rng, name):
    x = normal(rng, (SIDE, SIDE))
    ours = partial(PROGRAMS[name], *(partial(op, implementation="ffi") for op in (add, stack)))
    expected = jax.jit(partial(PROGRAMS[name], jnp.add, plain_stack))(x)
    assert_same_bits(jax.jit(ours, donate_argnums=0)(jnp.array(x)), expected)


def test_a_gated_unit_into_a_shifted_slice(rng):
    x = normal(rng, (SIDE, SIDE))

    def f(x, implementation):
        return x.at[8:].set(glu(x[:-8], gate=x[:-8], implementation=implementation))

    expected = jax.jit(partial(f, implementation="xla"))(x)
    assert_close(
        jax.jit(partial(f, implementation="ffi"), donate_argnums=0)(jnp.array(x)), expected
    )


# Each maps `h`, or a slice of it, to an array of the same shape.
LAYERS = {
    "conv1d": lambda h, w, **kw: jaxkern.conv1d(h, w, bias=w[0, 0], residual=h, **kw),
    "matmul": lambda h, w, **kw: jaxkern.matmul(h, w[0], bias=w[0, 0], residual=h, **kw),
    "add": lambda h, w, **kw: add(h, w[0, 0], **kw),
    "snake": lambda h, w, **kw: jaxkern.snake(h, 1 + w[0, 0] ** 2, **kw),
    "glu": lambda h, w, **kw: glu(h, gate=h, **kw),
}


def plain_convolution(x, w, **_):
    return lax.conv_general_dilated(x[None], w, [1], "SAME", None, None, ("NWC", "WIO", "NWC"))[0]


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(
            (first, LAYERS[name])
            for name in LAYERS
            for first in (jaxkern.conv1d, plain_convolution)
        ),
        (jaxkern.conv1d, lambda h, w, **_: 2 * h),
    ],
    ids=[*(f"{name} of {first}" for name in LAYERS for first in ("ours", "lax's")), "jnp of ours"],
)
def test_a_shifted_update_of_an_array_that_was_reshaped(rng, first, second, implementation):
    """Left to itself, XLA fuses the formula and the update into one loop, in place."""
    x, w = normal(rng, (SIDE**2 // 64, 16)), normal(rng, (3, 16, 16), scale=0.2)
    first, second = (partial(f, implementation=implementation) for f in (first, second))

    def f(x, w):
        h = first(x, w)
        return h.at[3:].set(second(h[:-3], w))

    assert_close(jax.jit(f)(x, w), f(x, w), TF32 if PLATFORM == "cuda" else 1e-5)


def over_its_first_operand(row, implementation):
    def f(buffer, *others):
        shape = row.operands[0].shape
        first = buffer[: np.prod(shape)].reshape(shape)
        result = row.function(first, *others, implementation=implementation)
        return lax.dynamic_update_slice(buffer, result.ravel(), [0])

    return f


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_op_writes_over_its_own_operand(row, rng):
    buffer, others = normal(rng, 1024), [operand.sample(rng) for operand in row.operands[1:]]
    expected = jax.jit(over_its_first_operand(row, "xla"))(buffer, *others)
    ours = over_its_first_operand(row, row.implementation_on(PLATFORM))
    row.assert_close(jax.jit(ours, donate_argnums=0)(jnp.array(buffer), *others), expected)


def barred(text):
    """The values that only an optimisation barrier uses, and those that one gives."""
    pairs = re.findall(r"(%\w+) = stablehlo.optimization_barrier (%[\w#]+)", text)
    return {operand.partition("#")[0] for _, operand in pairs}, {result for result, _ in pairs}


@needs_cuda_build
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_xla_cannot_place_a_result_inside_another_buffer(row, rng):
    f = partial(row.function, implementation=row.implementation_on("cuda"))
    text = lower_for("cuda", f, *(operand.sample(rng) for operand in row.operands)).as_text()
    results = set(re.findall(r"(%\w+)(?::\d+)? = stablehlo.custom_call @jaxkern", text))
    assert results and results <= barred(text)[0]


@needs_cuda_build
def test_xla_cannot_pass_a_slice_of_the_buffer_that_is_reused():
    traced = jax.jit(lambda x: add(x, x[:1]), donate_argnums=0).trace(np.ones((8, 8), np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    ((reused, other),) = re.findall(r"@jaxkern_add_v1\((%\w+), (%\w+)\)", text)
    assert reused == "%arg0" and other in barred(text)[1]


def test_a_handler_refuses_to_write_over_what_it_reads():
    x, indices = np.float32([1, 2, 3, 4]), np.int32([3, 2, 1, 0])
    call = jax.ffi.ffi_call("jaxkern_gather_v1", x, input_output_aliases={0: 0})
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="overlaps operand 0"):
        jax.device_get(call(x, indices, axis=np.int64(-1), clip=False, fill=np.int64([0, 0])))
