"""The cases of each op: a quick pair for `jaxkern`, and full tables for `jaxkern bench`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern._core.primitive import Implementation
from jaxkern.bench import (
    accelerated,
    convolutions,
    grouped,
    hifigan,
    layers,
    models,
    products,
    snake_convolutions,
    spectral,
    vocoder,
)
from jaxkern.bench.case import TRAINING, Case, Input, Mode

DTYPES = (jnp.float32, jnp.bfloat16)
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
    # Ratio 4 streams, and ratio 3 runs the general kernel.
    for ratio, axis, mode, dtype in product((4, 3), (-2, -1), TRAINING, DTYPES):
        op = partial(jaxkern.anti_alias_snake, up_ratio=ratio, down_ratio=ratio)
        case = _snake(32, 192, 8192, axis, dtype, mode, op)
        yield replace(case, label=f"{case.label}, ratio {ratio}")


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
    plain = partial(products.plain_glu, activation="gelu_erf" if op is jaxkern.geglu else "silu")
    label = f"{op.__name__}, [{rows}, 2 × {width}]"
    return Case(label, op, [x], mode, halves * x.bytes / 2, baseline=plain)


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

    x, passes = Input(shape, dtype), 2 if mode == "forward + gradient" else 1
    return Case(
        f"{count} × {list(shape)}, axis {axis}",
        function,
        [x] * count,
        mode,
        2 * passes * count * x.bytes,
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
        gain=None if mode == "forward" else "sums that have the same bits on every call",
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


def _misaligned_table(rows: int) -> Iterator[Case]:
    """Each op in bfloat16, on rows that start on multiples of 4 bytes, and of 2."""
    half = jnp.bfloat16
    for width, mode in product((1710, 1365), SEPARATE):
        x, row = Input((rows, width), half), Input((width,), half)
        signal = (rows // 1000, width // 5, 5000)  # 342 and 273 channels
        cases = [
            ("glu", _glu(rows, width, half, mode)),
            ("glu", _glu(5 * rows, width // 5, half, mode)),
            ("stack", _stack(4, x.shape, 1, half, mode)),
            ("gather", _take((8, rows // 2, width), (8, rows // 4, 1), half, mode)),
            ("snake", _snake(*signal, -1, half, mode, jaxkern.snake)),
            ("snake", _snake(rows // 100, 96, width, -2, half, mode, jaxkern.snake)),
            ("anti_alias_snake", _snake(*signal, -1, half, mode)),
        ]
        if mode == "forward":
            label = f"{list(x.shape)} + {list(row.shape)}"
            cases.append(("add", Case(label, jaxkern.add, [x, row], mode, 2 * x.bytes)))
        yield from (replace(case, label=f"{op}: {case.label}") for op, case in cases)


def _scaling_table(unit: int) -> Iterator[Case]:
    """Each op at one size and at ten times that size."""
    f32, mode = jnp.float32, TRAINING[1]
    sized: list[tuple[str, Callable[[int], Case]]] = [
        ("anti_alias_snake", lambda n: _snake(1, 96, 8192 * n, -1, f32, mode)),
        ("snake", lambda n: _snake(1, 96, 8192 * n, -1, f32, mode, jaxkern.snake)),
        ("glu", lambda n: _glu(512 * n, 1024, f32, mode)),
        ("add", lambda n: _add((1024 * n, 1024), f32, "forward")),
        ("stack", lambda n: _stack(4, (256 * n, 1024), 2, f32, mode)),
        ("gather", lambda n: _take((1, 4096 * n, 256), (1, 4096 * n, 1), f32, "gradient", 16)),
        ("gather", lambda n: _take((1, 400_000 * n), (1, 400_000 * n), f32, "gradient")),
        ("last_token", lambda n: _last_token((8 * n, 128, 1024), f32, mode)),
        ("linear_glu", lambda n: products.gated((256 * n, 512, 512), jnp.bfloat16, mode)),
    ]
    for (op, make), size in product(sized, (unit, 10 * unit)):
        case = make(size)
        yield replace(case, label=f"{op}: {case.label}")


def _products(
    case: Callable[..., Case], dtype: DTypeLike, table: Callable[[], Iterable[Case]]
) -> Suite:
    small = partial(case, (256, 512, 256), dtype)
    return Suite(small, table, lambda: [small("forward")])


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
    "matmul": _products(products.bare, jnp.bfloat16, products.bare_table),
    "matmul_bias": replace(
        _products(products.biased, jnp.bfloat16, products.biased_table), quick=None
    ),
    "matmul_gelu": replace(_products(products.gelu, jnp.bfloat16, products.gelu_table), quick=None),
    "matmul_sigmoid": _products(products.sigmoid, jnp.bfloat16, products.sigmoid_table),
    "linear_glu": _products(products.gated, jnp.bfloat16, products.gated_table),
    "matmul_shared": _products(products.shared, jnp.float32, products.shared_table),
    "conv1d": Suite(
        convolutions.quick, convolutions.table, lambda: map(convolutions.quick, TRAINING)
    ),
    "conv_layers": Suite(
        None, convolutions.layers_table, lambda: islice(convolutions.layers_table(), 1)
    ),
    "short_clips": Suite(
        None, convolutions.short_table, lambda: islice(convolutions.short_table(), 1)
    ),
    "depthwise": Suite(
        grouped.quick, grouped.depthwise_table, lambda: map(grouped.quick, TRAINING)
    ),
    "grouped": Suite(None, grouped.grouped_table, grouped.cpu_grouped_table),
    "snake_conv1d": Suite(
        snake_convolutions.quick,
        snake_convolutions.table,
        lambda: map(snake_convolutions.quick, TRAINING),
    ),
    "spectral": Suite(spectral.quick, spectral.table, lambda: map(spectral.quick, TRAINING)),
    "dac": Suite(None, models.dac_table, lambda: [models.dac(8, jnp.float32, channels=128)]),
    "hifigan": Suite(None, hifigan.gpu_table, hifigan.cpu_table),
    "accelerate": Suite(None, accelerated.gpu_table, accelerated.cpu_table),
    "layers": Suite(None, layers.table, lambda: layers.table()[:1]),
    "misaligned": Suite(None, partial(_misaligned_table, 20000), partial(_misaligned_table, 1000)),
    "scaling": Suite(None, partial(_scaling_table, 16), partial(_scaling_table, 2)),
    "bigvgan": Suite(
        None,
        vocoder.gpu_table,
        lambda: [vocoder.generator(vocoder.SMALL, 1, 64, jnp.float32, "forward")],
    ),
}
