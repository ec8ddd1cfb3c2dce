"""Runs every kernel's paths once at ragged sizes, for a sanitizer to watch.

initcheck does not see what TMA stores, and reports each later read. So with `--for initcheck`, the
16-bit products run forward only, into float32, which they write with plain stores, and the
convolutions and the anti-aliased Snake run in float32 alone.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # so that each buffer has its own bounds
# Autotuning would run XLA's own kernels under the sanitizer, for minutes.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import jax
import numpy as np

import jaxkern
from jaxkern.ops.conv.taps_first import taps_first
from joint_layers import JOINT_ROWS, branches, residual_unit
from support import (
    CONVOLUTION_SIZES,
    FEW_ROW_SIZES,
    PLATFORM,
    PRODUCT_SIZES,
    SHORT_CLIP_SIZES,
    normal,
)

rng = np.random.default_rng(0)
SIGNALS = [
    (3, 3, 5),
    (2, 301, 24),
    (2, 150, 200),
    (2, 150, 131),
    (1, 600, 192),
    (3, 9001, 1),
    (3, 9000, 1),
]


def cases():
    """Functions of floating-point arrays, and those arrays' shapes."""
    for shape in SIGNALS:
        yield jaxkern.snake, [shape, shape[-1:]]
    for shape in [(5, 48), (5, 6), (11, 12), (8300, 6), (3, 2730)]:
        yield jaxkern.geglu, [shape]
    yield jaxkern.add, [(1003,), (1003,)]
    for axis, options in [(0, {}), (2, {}), (1, {"dtype": "float16"})]:
        yield lambda *xs, a=axis, o=options, **kw: jaxkern.stack(xs, a, **o, **kw), [(301, 24)] * 3
    yield lambda *xs, **kw: jaxkern.stack(xs, 1, **kw), [(5, 301)] * 3
    for shape, at in [
        ((3, 50, 301), (3, 90, 1)),
        ((3, 50, 64), (3, 90, 1)),
        ((5, 1001), (5, 5003)),
        ((1, 50, 3), (2, 4000, 3)),
        ((1, 3, 8), (1, 5000, 1)),
    ]:
        indices = rng.integers(-shape[1] - 2, shape[1] + 2, at)
        yield partial(jaxkern.take_along_axis, indices=indices, axis=1), [shape]
    if PLATFORM == "cuda":
        yield jaxkern.matmul_shared, [(131, 77), (77, 67)]
        yield jaxkern.matmul_shared, [(1540, 20), (20, 1540)]


def anti_aliased():
    for shape in SIGNALS:
        for options in (
            {},
            {"lengths": np.arange(shape[0]) * 70},
            {"up_ratio": 4, "down_ratio": 4},
            {"up_ratio": 3, "lengths": rng.integers(shape[1] + 1, size=shape[0])},
        ):
            yield partial(jaxkern.anti_alias_snake, **options), [shape, shape[-1:]]


def products():
    for m, k, n in [(20, 201, 183), *PRODUCT_SIZES[1:]]:
        yield partial(jaxkern.matmul_sigmoid, precision="highest"), [(m, k), (k, n)]
        yield (
            lambda a, b, bias, y, **kw: jaxkern.matmul(a, b, bias=bias, residual=y, **kw),
            [(m, k), (k, n), (n,), (m, n)],
        )
        yield (
            lambda x, w, b, **kw: jaxkern.linear_glu(x, w, bias=b, activation="silu", **kw),
            [(m, k), (k, n + n % 2), (n + n % 2,)],
        )


def convolutions():
    def conv(x, kernel, bias, *residual, op=jaxkern.conv1d, **options):
        return op(
            x, kernel, bias=bias, **options, **dict(zip(["residual"], residual, strict=False))
        )

    for batch, steps, inputs, outputs, taps in CONVOLUTION_SIZES + SHORT_CLIP_SIZES + FEW_ROW_SIZES:
        shapes = [(batch, steps, inputs), (taps, inputs, outputs), (outputs,)]
        yield conv, [*shapes, (batch, steps, outputs)]
    shapes = [(2, 301, 128), (7, 128, 192), (192,)]
    yield partial(conv, dilation=40, activation="silu"), shapes
    yield partial(conv, stride=3), shapes
    yield partial(conv, op=jaxkern.conv_transpose1d, stride=8), shapes

    leaky = partial(conv, input_activation=("leaky_relu", 0.1))
    for batch, steps, inputs, outputs, taps in CONVOLUTION_SIZES[::2]:
        fused = [
            (batch, steps, inputs),
            (taps, inputs, outputs),
            (outputs,),
            (batch, steps, outputs),
        ]
        yield partial(leaky, scale=0.5), fused
    yield partial(leaky, stride=3), shapes
    ends = {"lengths": np.int32([0, 170]), "activation": "tanh"}
    yield partial(leaky, stride=3, padding=3, **ends), shapes
    yield partial(leaky, op=jaxkern.conv_transpose1d, stride=8, **ends), shapes


def grouped_convolutions():
    for groups, (inputs, outputs), options in [
        (4, (128, 256), {"stride": 2, "input_activation": "elu"}),
        (3, (144, 144), {"activation": "silu"}),
    ]:
        shapes = [(3, 701, inputs), (9, inputs // groups, outputs)]
        yield partial(jaxkern.conv1d, groups=groups, **options), shapes
    yield partial(jaxkern.conv_transpose1d, groups=2, stride=3), [(2, 301, 128), (2, 128, 64)]


def depthwise_convolutions():
    def layer(x, kernel, bias, alpha, *, has_snake=False, has_residual=False, **options):
        options |= {"input_activation": jaxkern.Snake(alpha)} if has_snake else {}
        options |= {"residual": x} if has_residual else {}
        if kernel.shape[1] > 1:
            return jaxkern.conv_transpose1d(x, kernel, bias=bias, groups=x.shape[2], **options)
        return jaxkern.conv1d(x, kernel, bias=bias, groups=x.shape[2], **options)

    ids = np.sort(rng.integers(40, size=(3, 3001)))
    for channels, taps, options in [
        (1032, 4, {"activation": "silu", "padding": "CAUSAL", "segment_ids": ids}),
        (72, 64, {"has_snake": True, "activation": "elu", "segment_ids": ids, "dilation": 3}),
        (
            67,
            13,
            {"input_activation": "elu", "has_residual": True, "lengths": np.int32([0, 9, 2999])},
        ),
        (72, 41, {"stride": 4, "activation": "silu"}),
        (13, 3, {"stride": 100, "has_snake": True}),
    ]:
        shapes = [(3, 3001, channels), (taps, 1, channels), (channels,), (channels,)]
        yield partial(layer, **options), shapes
    yield partial(layer, stride=3, activation="silu"), [(2, 301, 72), (7, 72, 1), (72,), (72,)]


def spectra():
    def there_and_back(x, n_fft, hop, **options):
        z = jaxkern.stft(x, n_fft, hop, **options)
        return jaxkern.istft(z, n_fft, hop, length=x.shape[1] + 900, **options)

    def magnitudes(x, n_fft, hop, **options):
        filters = jaxkern.mel_filters(24000, n_fft, n_fft // 10)
        f = partial(jaxkern.spectrogram, x, n_fft, hop, log_floor=1e-5, **options)
        return f(filters=filters, lengths=np.int32([2, 0, 6007]))[..., :1] + f()

    for n_fft, hop in [(20, 5), (64, 17), (400, 160), (1024, 256), (4096, 1001)]:
        for f in there_and_back, magnitudes:
            yield partial(f, n_fft=n_fft, hop=hop), [(3, 9001)]
    yield partial(jaxkern.spectrogram, n_fft=128, hop=300, padding=5), [(2, 30001)]


def snake_convolutions():
    def layer(x, alpha, kernel, *, implementation, **options):
        residual = x if kernel.shape[1] == kernel.shape[2] else None
        return jaxkern.snake_conv1d(
            x, alpha, None, kernel, residual=residual, implementation=implementation, **options
        )

    for (batch, steps, inputs, outputs, taps), dilation in [
        ((2, 40001, 24, 24, 11), 5),
        ((3, 9001, 48, 48, 3), 1),
        ((90, 71, 56, 64, 7), 9),
        ((2, 17001, 96, 96, 7), 3),
        ((2, 301, 200, 200, 3), 70),
    ]:
        shapes = [(batch, steps, inputs), (inputs,), (taps, inputs, outputs)]
        lengths = rng.integers(steps + 1, size=batch)
        yield partial(layer, dilation=dilation), shapes
        yield partial(layer, dilation=dilation, anti_alias=True, lengths=lengths), shapes


def joint_layers():
    def unit(*arrays, **options):
        return jaxkern.accelerate(residual_unit)(jaxkern.conv1d, *arrays, **options)

    def three(x, alpha, *kernels, anti_alias, **options):
        before = jaxkern.Snake(alpha, anti_alias=anti_alias)
        return sum(jaxkern.accelerate(branches)(jaxkern.conv1d, x, kernels, before, **options))

    for channels, middle, options in [
        (88, 88, {"dilation": 9, "lengths": np.int32([17, 29000])}),
        (192, 192, {}),
        (256, 128, {"middle": "elu"}),
    ]:
        shapes = [(2, 30001, channels), (3, channels, middle), (1, middle, channels), (middle,)]
        yield partial(unit, **options), shapes
    for (batch, steps, channels), anti_alias in [
        ((2, 3001, 48), True),
        ((2, 201, 200), True),
        ((9, 21, 328), False),
    ]:
        shapes = [
            (batch, steps, channels),
            (channels,),
            *((k, channels, channels) for k in (3, 11, 7)),
        ]
        lengths = rng.integers(steps + 1, size=batch)
        yield partial(three, anti_alias=anti_alias, lengths=lengths), shapes
    for row in JOINT_ROWS:
        if row.name.startswith("skipped"):
            for channels in 24, 72:
                yield row.function, [(2, 301, channels), (3, channels, channels), (channels,)]
    shapes = [(200, 136, 11), (72, 8, 3), (67, 45, 3)] * 2
    yield lambda *xs, **_: list(taps_first(xs, [True] * 3 + [False] * 3)), shapes


def streams():
    def in_steps(f, x, *params, frames, **_):
        stream = jaxkern.streaming(f, params, jax.ShapeDtypeStruct(x.shape[2:], x.dtype))
        state, pieces = stream.init(len(x)), []
        for n, start in enumerate(range(0, x.shape[1], frames)):
            lengths = np.int32([frames, frames - n, 0])
            state, y = stream.step(params, state, x[:, start : start + frames], lengths=lengths)
            pool = {"rows": np.int32([2, 7, 0]), "counts": np.int32([frames, frames, n % frames])}
            state, z = stream.step(params, state, x[:, start : start + frames], **pool)
            pieces += [y, z]
        return pieces

    def layers(params, x):
        kernel, wide, alpha = params
        x = jaxkern.conv1d(x, kernel, padding="CAUSAL")
        x = jaxkern.conv1d(x, kernel, dilation=9, residual=x)
        x = jaxkern.conv1d(x, kernel, input_activation=jaxkern.Snake(alpha, anti_alias=True))
        return jaxkern.conv1d(x, wide, input_activation=jaxkern.Snake(alpha))

    def mamba(params, x):
        return jaxkern.conv1d(x, params[0], bias=params[1], padding="CAUSAL", groups=136)

    def attention(_, x):
        return jaxkern.sliding_window_attention(x, x[:, :, :2], x[:, :, 4:], window=70)

    for channels, frames in (5, 1), (72, 2), (72, 301):
        kernels = [(3, channels, channels), (2, channels, 520), (channels,)]
        yield partial(in_steps, layers, frames=frames), [(3, 2 * frames, channels), *kernels]
    yield partial(in_steps, mamba, frames=3), [(3, 6, 136), (5, 1, 136), (136,)]
    yield partial(in_steps, attention, frames=9), [(3, 27, 6, 24)]


def prepare(f, shapes, dtype, is_product, is_forward=False):
    f = partial(f, implementation="ffi")

    def every_pass(*arrays):
        y, pull = jax.vjp(f, *arrays)
        return f(*arrays), jax.jvp(f, arrays, arrays), pull(y)

    program = f if is_forward else every_pass
    if is_product and dtype != "float32" and "initcheck" in sys.argv:
        program = partial(f, preferred_element_type="float32")
    arrays = [normal(rng, shape, dtype) for shape in shapes]
    return partial(jax.jit(program).lower(*arrays).compile(), *arrays)


if __name__ == "__main__":
    on_gpus = [(products(), True), (depthwise_convolutions(), False)]
    groups = [(cases(), False), *(on_gpus if PLATFORM == "cuda" else [])]
    work = [
        (*case, dtype, is_product)
        for group, is_product in groups
        for case in group
        for dtype in ("float32", "bfloat16")
    ]
    dtypes = ["float32"] if "initcheck" in sys.argv else ["float32", "bfloat16"]
    layers = [*convolutions(), *grouped_convolutions(), *snake_convolutions(), *joint_layers()]
    layers = layers if PLATFORM == "cuda" else []
    work += [(*case, dtype, False) for case in [*anti_aliased(), *layers] for dtype in dtypes]
    work += [(*case, "float32", False) for case in spectra() if PLATFORM == "cuda"]
    work += [(*case, d, False, True) for case in streams() for d in dtypes if PLATFORM == "cuda"]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda job: prepare(*job), work))
    for count, program in enumerate(programs, 1):
        jax.block_until_ready(program())
        print(f"ran {count} of {len(programs)} programs", flush=True)
