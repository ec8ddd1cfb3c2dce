"""The cases of each op: a quick pair for `jaxkern`, and full tables for `jaxkern bench`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern._core.primitive import Implementation
from jaxkern.bench import vocoder
from jaxkern.bench.case import Case, Input, Mode

DTYPES = (jnp.float32, jnp.bfloat16)
TRAINING: tuple[Mode, ...] = ("forward", "forward + gradient")
SEPARATE: tuple[Mode, ...] = ("forward", "gradient")


@dataclass(frozen=True)
class Suite:
    """`quick` is small enough for any CPU. So is `cpu`, which stands in for `gpu` there."""

    quick: Callable[[Mode], Case] | None
    gpu: Callable[[], Iterable[Case]]
    cpu: Callable[[], Iterable[Case]]


def _snake(
    b: int,
    c: int,
    t: int,
    channel_axis: int,
    dtype: DTypeLike,
    mode: Mode,
    op: Callable[..., Array] = jaxkern.anti_alias_snake,
) -> Case:
    x = Input((b, t, c) if channel_axis == -1 else (b, c, t), dtype)
    parameter = Input((c,), jnp.float32, scale=0.5)
    return Case(
        f"{list(x.shape)}, channels {'last' if channel_axis == -1 else 'first'}",
        partial(op, log_scale=True, channel_axis=channel_axis),
        [x, parameter, parameter],
        mode,
        traffic=x.bytes * {"forward": 2, "gradient": 3}.get(mode, 5),
        copy_dtype=dtype,
    )


def _snake_gpu() -> Iterator[Case]:
    stages = [(192, 8192), (768, 1024), (48, 32768), (24, 65536), (192, 8191)]
    modes: tuple[Mode, ...] = (*TRAINING, "jvp")
    for (c, t), axis, mode, dtype in product(stages, (-2, -1), modes, DTYPES):
        yield _snake(32, c, t, axis, dtype, mode)
    for axis, mode, dtype in product((-2, -1), TRAINING, DTYPES):
        case = _snake(32, 192, 8192, axis, dtype, mode, _with_lengths)
        full = Input((32,), jnp.int32, low=8192, high=8193)
        yield replace(case, label=f"{case.label}, full lengths", inputs=[*case.inputs, full])
        case = _snake(
            32,
            192,
            8192,
            axis,
            dtype,
            mode,
            partial(jaxkern.anti_alias_snake, up_ratio=4, down_ratio=4),
        )
        yield replace(case, label=f"{case.label}, ratio 4")


def _with_lengths(x: Array, alpha: Array, beta: Array, lengths: Array, **options: Any) -> Array:
    return jaxkern.anti_alias_snake(x, alpha, beta, lengths=lengths, **options)


def _plain_snake_table(b: int, c: int, t: int) -> Iterator[Case]:
    for axis, mode, dtype in product((-2, -1), SEPARATE, DTYPES):
        yield _snake(b, c, t, axis, dtype, mode, jaxkern.snake)


def _snake_cpu() -> Iterator[Case]:
    for axis, mode in product((-2, -1), TRAINING):
        yield _snake(1, 96, 16384, axis, jnp.float32, mode)


def _glu(
    rows: int, width: int, dtype: DTypeLike, mode: Mode, op: Callable[..., Array] = jaxkern.geglu
) -> Case:
    x = Input((rows, 2 * width), dtype)
    halves = {"forward": 3, "gradient": 5, "forward + gradient": 8}[mode]
    return Case(f"{op.__name__}, [{rows}, 2 × {width}]", op, [x], mode, halves * x.bytes / 2)


def _glu_table(rows: int, width: int) -> Iterator[Case]:
    for op, mode, dtype in product((jaxkern.geglu, jaxkern.swiglu), SEPARATE, DTYPES):
        yield _glu(rows, width, dtype, mode, op)


def _add(shape: tuple[int, ...], dtype: DTypeLike, mode: Mode) -> Case:
    x = Input(shape, dtype)
    return Case(str(list(shape)), jaxkern.add, [x, x], mode, 3 * x.bytes)


def _add_table(shape: tuple[int, ...]) -> Iterator[Case]:
    return (_add(shape, dtype, "forward") for dtype in DTYPES)


def _stack(count: int, shape: tuple[int, ...], axis: int, dtype: DTypeLike, mode: Mode) -> Case:
    def function(*arrays: Array, implementation: Implementation) -> Array:
        return jaxkern.stack(arrays, axis, implementation=implementation)

    x = Input(shape, dtype)
    return Case(
        f"{count} × {list(shape)}, axis {axis}", function, [x] * count, mode, 2 * count * x.bytes
    )


def _stack_table(side: int) -> Iterator[Case]:
    square, strip = (side, side), (side // 16, side // 4)
    for count, shape, axis in [
        *((8, square, a) for a in range(3)),
        (3, square, 2),
        (256, strip, 1),
    ]:
        yield from (_stack(count, shape, axis, dtype, "forward") for dtype in DTYPES)
    yield from (_stack(8, square, 2, dtype, "gradient") for dtype in DTYPES)


def _take(
    shape: tuple[int, ...],
    at: tuple[int, ...],
    dtype: DTypeLike,
    mode: Mode,
    among: int | None = None,
) -> Case:
    """The forward pass reads each pick or all of `x`, whichever is less. A gradient writes all."""
    x, indices = Input(shape, dtype), Input(at, jnp.int32, high=among or shape[1])
    picks = x.bytes * at[1] / shape[1]
    return Case(
        f"{list(shape)} at {list(at)}" + (f", among {among} rows" if among else ""),
        partial(jaxkern.take_along_axis, axis=1),
        [x, indices],
        mode,
        indices.bytes + picks + (min(picks, x.bytes) if mode == "forward" else x.bytes),
    )


def _gather_table(batch: int) -> Iterator[Case]:
    rows, elements = ((batch, 4096, 1024), (batch, 2048, 1)), ((512 * batch, 4096),) * 2
    for (shape, at), mode, dtype in product((rows, elements), SEPARATE, DTYPES):
        yield _take(shape, at, dtype, mode)
    yield from (_take(*rows, dtype, "gradient", among=16) for dtype in DTYPES)


def _last_token(shape: tuple[int, ...], dtype: DTypeLike, mode: Mode) -> Case:
    def function(x: Array, lengths: Array, implementation: Implementation) -> Array:
        return jaxkern.last_token(x, lengths=lengths, implementation=implementation)

    x, lengths = Input(shape, dtype), Input(shape[:1], jnp.int32, high=shape[1])
    return Case(
        str(list(shape)), function, [x, lengths], mode, None if mode == "forward" else x.bytes
    )


def _last_token_table(shape: tuple[int, ...]) -> Iterator[Case]:
    return (_last_token(shape, dtype, mode) for mode, dtype in product(SEPARATE, DTYPES))


def _matmul(
    m: int, k: int, n: int, dtype: DTypeLike, mode: Mode, op: Callable[..., Array] = jaxkern.matmul
) -> Case:
    return Case(str((m, k, n)), op, [Input((m, k), dtype), Input((k, n), dtype, k**-0.5)], mode)


def _matmul_table(shapes: Sequence[tuple[int, int, int]]) -> Iterator[Case]:
    return (_matmul(*shape, jnp.bfloat16, "forward") for shape in shapes)


# XLA is fastest on a product with an epilogue if it may round the product first.


def _matmul_sigmoid(m: int, k: int, n: int, dtype: DTypeLike, mode: Mode) -> Case:
    def function(a: Array, b: Array, bias: Array, implementation: Implementation) -> Array:
        return jaxkern.matmul_sigmoid(a, b, bias=bias, implementation=implementation)

    def baseline(a: Array, b: Array, bias: Array) -> Array:
        return jax.nn.sigmoid((a @ b + bias).astype(jnp.float32)).astype(dtype)

    case = _matmul(m, k, n, dtype, mode, function)
    return replace(case, inputs=[*case.inputs, Input((n,), dtype)], baseline=baseline)


def _matmul_sigmoid_table(shapes: Sequence[tuple[int, int, int]]) -> Iterator[Case]:
    return (_matmul_sigmoid(*shape, jnp.bfloat16, "forward") for shape in shapes)


def _linear_glu(
    m: int, k: int, n: int, dtype: DTypeLike, mode: Mode, activation: str = "silu"
) -> Case:
    def baseline(x: Array, w: Array) -> Array:
        return jaxkern.glu(x @ w, activation=activation, implementation="xla")

    case = _matmul(m, k, 2 * n, dtype, mode, partial(jaxkern.linear_glu, activation=activation))
    return replace(case, label=f"({m}, {k}, 2 × {n}), {activation}", baseline=baseline)


def _linear_glu_table(shapes: Sequence[tuple[int, int, int]]) -> Iterator[Case]:
    for shape, activation in product(shapes, ("silu", "gelu_erf")):
        yield _linear_glu(*shape, jnp.bfloat16, "forward", activation)


def _matmul_shared(side: int, mode: Mode) -> Case:
    return _matmul(side, side, side, jnp.float32, mode, jaxkern.matmul_shared)


SMALL_PRODUCT = (256, 512, 256)

SUITES = {
    "anti_alias_snake": Suite(
        partial(_snake, 1, 96, 16384, -1, jnp.float32), _snake_gpu, _snake_cpu
    ),
    "snake": Suite(
        partial(_snake, 1, 96, 16384, -1, jnp.float32, op=jaxkern.snake),
        partial(_plain_snake_table, 32, 192, 8192),
        partial(_plain_snake_table, 1, 96, 16384),
    ),
    "glu": Suite(
        partial(_glu, 512, 1024, jnp.float32),
        partial(_glu_table, 8192, 14336),
        partial(_glu_table, 512, 2048),
    ),
    "add": Suite(
        partial(_add, (1024, 1024), jnp.float32),
        partial(_add_table, (8192, 14336)),
        partial(_add_table, (2048, 2048)),
    ),
    "stack": Suite(
        partial(_stack, 4, (512, 512), 1, jnp.float32),
        partial(_stack_table, 4096),
        partial(_stack_table, 512),
    ),
    "gather": Suite(
        partial(_take, (8, 512, 256), (8, 256, 1), jnp.float32),
        partial(_gather_table, 32),
        partial(_gather_table, 1),
    ),
    "last_token": Suite(
        partial(_last_token, (8, 128, 768), jnp.float32),
        partial(_last_token_table, (32, 2048, 2048)),
        partial(_last_token_table, (8, 512, 768)),
    ),
    "matmul": Suite(
        partial(_matmul, *SMALL_PRODUCT, jnp.bfloat16),
        partial(
            _matmul_table,
            [(4096,) * 3, (8192,) * 3, (1024,) * 3, (16, 4096, 14336), (4096, 768, 50257)],
        ),
        partial(_matmul_table, [SMALL_PRODUCT]),
    ),
    "matmul_sigmoid": Suite(
        partial(_matmul_sigmoid, *SMALL_PRODUCT, jnp.bfloat16),
        partial(_matmul_sigmoid_table, [(4096,) * 3, (16384, 1024, 4096)]),
        partial(_matmul_sigmoid_table, [SMALL_PRODUCT]),
    ),
    "linear_glu": Suite(
        partial(_linear_glu, *SMALL_PRODUCT, jnp.bfloat16),
        partial(_linear_glu_table, [(8192, 4096, 14336), (16384, 1024, 2816), (32768, 320, 1280)]),
        partial(_linear_glu_table, [SMALL_PRODUCT]),
    ),
    "matmul_shared": Suite(
        partial(_matmul_shared, 512),
        lambda: [_matmul_shared(side, "forward") for side in (4096, 1024)],
        lambda: [_matmul_shared(512, "forward")],
    ),
    "bigvgan": Suite(
        None,
        vocoder.gpu_table,
        lambda: [vocoder.generator(vocoder.SMALL, 1, 64, jnp.float32, "forward")],
    ),
}
