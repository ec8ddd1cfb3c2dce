"""The matrix products' cases. Shapes are (M, K, N).

The baseline of a product with an epilogue is what one would write in plain JAX.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, wraps
from itertools import product
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import TRAINING, Case, Input, Mode, Resize
from jaxkern.ops.activations import JAX_ACTIVATIONS

Shape = tuple[int, int, int]

# In bfloat16, every second row of these results starts in the middle of a 32-byte sector.
HALF_SECTORS = [(5000, 3072, 9000), (4096, 4096, 4104)]


def plain_glu(x: Array, activation: str) -> Array:
    """Our formula, without its guard against overflow in the slope."""
    value, gate = (half.astype(jnp.float32) for half in jnp.split(x, 2, -1))
    return (value * JAX_ACTIVATIONS[activation](gate)).astype(x.dtype)


def _resizable(make: Callable[..., Case]) -> Callable[..., Case]:
    """For a function whose first argument is the shape."""

    @wraps(make)
    def resizable(shape: Shape, *args: Any, **kwargs: Any) -> Case:
        def resized(resize: Resize) -> Case:
            return make(tuple(map(resize, shape)), *args, **kwargs)

        return replace(make(shape, *args, **kwargs), resized=resized)

    return resizable


@_resizable
def bare(shape: Shape, dtype: DTypeLike, mode: Mode, precision: str | None = None) -> Case:
    m, k, n = shape
    is_tf32 = dtype == jnp.float32 and not precision
    return Case(
        f"{shape}, {precision}" if precision else str(shape),
        partial(jaxkern.matmul, precision=precision),
        [Input((m, k), dtype), Input((k, n), dtype, k**-0.5)],
        mode,
        tolerance=2e-3 if is_tf32 else 0,
        has_cpu_kernel=False,
    )


@_resizable
def biased(
    shape: Shape,
    dtype: DTypeLike,
    mode: Mode,
    precision: str | None = None,
    activation: str | None = None,
    residual: bool = False,
) -> Case:
    def function(a: Array, b: Array, bias: Array, *rest: Array, implementation: Any) -> Array:
        options: dict[str, Any] = {"activation": activation, "precision": precision}
        options["residual"] = rest[0] if residual else None
        return jaxkern.matmul(a, b, bias=bias, implementation=implementation, **options)

    def baseline(a: Array, b: Array, bias: Array, *rest: Array) -> Array:
        z = jnp.matmul(a, b, precision=precision) + bias
        y = JAX_ACTIVATIONS[activation](z.astype(jnp.float32)).astype(dtype) if activation else z
        return y + rest[0] if residual else y

    case = bare(shape, dtype, mode, precision)
    return replace(
        case,
        label=", ".join(filter(None, [case.label, "bias", activation, "residual" * residual])),
        function=function,
        inputs=[*case.inputs, Input(shape[2:], dtype), *[Input(shape[::2], dtype)] * residual],
        baseline=baseline,
    )


sigmoid = partial(biased, activation="sigmoid")


@_resizable
def gelu(shape: Shape, dtype: DTypeLike, mode: Mode) -> Case:
    return replace(
        bare(shape, dtype, mode),
        label=f"{shape}, gelu_tanh",
        function=partial(jaxkern.matmul, activation="gelu_tanh"),
        baseline=lambda a, b: JAX_ACTIVATIONS["gelu_tanh"](a @ b),
    )


@_resizable
def gated(shape: Shape, dtype: DTypeLike, mode: Mode, activation: str = "silu") -> Case:
    m, k, n = shape
    return replace(
        bare((m, k, 2 * n), dtype, mode),
        label=f"({m}, {k}, 2 × {n}), {activation}",
        function=partial(jaxkern.linear_glu, activation=activation),
        baseline=lambda x, w: plain_glu(x @ w, activation),
    )


@_resizable
def shared(shape: Shape, dtype: DTypeLike, mode: Mode) -> Case:
    gain = "the same bits in every process"
    return replace(bare(shape, dtype, mode, "highest"), function=jaxkern.matmul_shared, gain=gain)


def _cube(side: int) -> Shape:
    return side, side, side


def bare_table() -> Iterator[Case]:
    skewed = [(16, 4096, 14336), (4096, 768, 50257), (320, 32768, 2560)]
    for shape in [*map(_cube, (4096, 8192, 1024)), *skewed, *HALF_SECTORS]:
        yield bare(shape, jnp.bfloat16, "forward")
    for precision, side in product((None, "highest"), (1024, 4096)):
        yield bare(_cube(side), jnp.float32, "forward", precision)


def biased_table() -> Iterator[Case]:
    """Each by the kernel, and by the formula."""
    for shape, residual in product([(1500, 1280, 3840), (100352, 128, 384)], (False, True)):
        case = biased(shape, jnp.bfloat16, "forward", residual=residual)
        yield from (case, replace(case, implementation="xla"))
    yield biased((4096, 3072, 768), jnp.float32, "forward", residual=True)


def sigmoid_table() -> Iterator[Case]:
    for mode, shape in product(TRAINING, [_cube(4096), (16384, 1024, 4096)]):
        yield sigmoid(shape, jnp.bfloat16, mode)


def gelu_table() -> Iterator[Case]:
    """With no bias, and by the default."""
    for shape in HALF_SECTORS:
        yield replace(gelu(shape, jnp.bfloat16, "forward"), implementation=None)


def gated_table() -> Iterator[Case]:
    shapes = [(8192, 4096, 14336), (16384, 1024, 2816), (32768, 320, 1280)]
    for mode, shape, activation in product(TRAINING, shapes, ("silu", "gelu_erf")):
        yield gated(shape, jnp.bfloat16, mode, activation)


def shared_table() -> Iterator[Case]:
    return (shared(_cube(side), jnp.float32, "forward") for side in (4096, 1024))
