"""One row for each form of each op. test_transforms.py runs every row under every transform."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from jaxkern._core.dispatch import jitted, operand
from support import PLATFORM, TF32, assert_close

BATCH = 4  # one for each device of a mesh


@dataclass(frozen=True)
class Operand:
    """Floats in [0.25, 0.75) with random signs, or integers in [0, high).

    The first axis is the batch, unless the operand is `shared` by the whole batch.
    """

    shape: tuple[int, ...]
    shared: bool = False
    high: int | None = None

    def sample(self, rng, *leading):
        shape = (*leading, *self.shape)
        if self.high is not None:
            return rng.integers(self.high, size=shape, dtype=np.int32)
        return (rng.uniform(0.25, 0.75, shape) * rng.choice([-1, 1], shape)).astype(np.float32)


@dataclass(frozen=True)
class Row:
    """`forward`, `tangent` and `cotangent` are the kernels that each pass must run.

    The kernels give way to the formula on the platforms ("cpu", "cuda") and meshes ("auto",
    "explicit", "manual") in `formula_on`, except for those in `everywhere`. The
    kernels' route is taken with `implementation`, and the formula's with None. On the first, the
    kernels in `fused` take the place of `forward` wherever the op is not differentiated. If it
    `moves_data`, None takes no kernel on a CPU. If it `widens`, 16-bit operands give float32.
    """

    name: str
    function: Callable
    operands: list[Operand]
    forward: set[str]
    tangent: set[str]
    cotangent: set[str]
    formula_on: tuple[str, ...] = ()
    everywhere: tuple[str, ...] = ()
    implementation: str | None = None
    tolerance: float = 1e-5
    fused: frozenset[str] = frozenset()
    moves_data: bool = False
    widens: bool = False

    def route(self, passes, *setting):
        """The `implementation` to pass on this platform and mesh, and the kernels that then run."""
        kernels = set().union(*(getattr(self, name) for name in passes.split()))
        if set(setting) & set(self.formula_on):
            is_left_to_xla = self.moves_data and "cpu" in setting
            return None, set() if is_left_to_xla else kernels & set(self.everywhere)
        return self.implementation, self.fused if self.fused and passes == "forward" else kernels

    def assert_close(self, actual, expected):
        assert_close(actual, expected, self.tolerance)

    def implementation_on(self, platform):
        return self.route("forward", platform)[0]


def taking(*names, op, **options):
    """`op`, with its last operands by keyword."""
    return lambda *xs, **kw: op(
        *xs[: -len(names)], **dict(zip(names, xs[-len(names) :], strict=True)), **options, **kw
    )


def stacking(axis, **options):
    return lambda *parts, **kw: jaxkern.stack(parts, axis, **options, **kw)


def fused(name, kernel, function, operands, **options):
    """A row for an op with a kernel for each pass."""
    passes = {kernel}, {f"{kernel}_tangent"}, {f"{kernel}_cotangent"}
    return Row(name, function, operands, *passes, **options)


moving = partial(Row, implementation="ffi", moves_data=True)


def gathering(name, function, operands):
    return moving(name, function, operands, {"gather"}, {"gather"}, {"scatter_add"}, ("auto",))


def product(name, function, operands, kernel="matmul", tangent=(), cotangent=()):
    """At these sizes only "ffi" chooses `matmul`'s kernel. The epilogue may add its own."""
    if kernel == "matmul":
        function = partial(function, precision="highest")
    return Row(
        name,
        function,
        operands,
        {kernel},
        {kernel, *tangent},
        {kernel, *cotangent},
        formula_on=("cpu", "auto"),
        everywhere=("glu_tangent", "glu_cotangent"),
        implementation="ffi" if kernel == "matmul" else None,
    )


def convolution(name, function, operands):
    """Its float32 kernels have no precision but TF32's."""
    return Row(
        name,
        function,
        operands,
        {"conv1d"},
        {"conv1d"},
        {"conv1d", "conv1d_weight_gradient"},
        formula_on=("cpu",),
        implementation="ffi",
        tolerance=TF32 if PLATFORM == "cuda" else 1e-5,
    )


def depthwise(name, function, operands):
    """At these sizes only "ffi" chooses its kernels."""
    forward = {"depthwise_conv1d"}
    passes = forward, forward, {"depthwise_conv1d_cotangent"}
    return Row(name, function, operands, *passes, formula_on=("cpu",), implementation="ffi")


def snake_convolution(name, snake, function, operands):
    row = convolution(name, function, operands)
    passes = snake, f"{snake}_tangent", f"{snake}_cotangent"
    return replace(
        row,
        forward={*row.forward, passes[0]},
        tangent={*row.tangent, passes[1]},
        cotangent={*row.cotangent, passes[2]},
        everywhere=passes,
        fused=frozenset([name]),
        tolerance=TF32,  # to which float32 weights are rounded when they are packed
    )


def spectral(name, function, operands, *passes):
    return Row(name, function, operands, *passes, formula_on=("cpu",), widens=True)


@jitted(x=operand, window=operand)
def filtered(x, window, implementation=None):
    """Rows are real, so this one goes to spectra and back, in one program as an op would."""
    options = {"window": window, "implementation": implementation}
    z = jaxkern.stft(x, 16, 5, **options)
    return jaxkern.istft((z + 1j * z.conj()) / 2, 16, 5, length=x.shape[-1], **options)


WEIGHTS, BIAS = Operand((3, 2), shared=True), Operand((2,), shared=True)
MATRIX = Operand((BATCH, 3))
CHANNELS = Operand((3,), shared=True)
SIGNAL, TAPS = Operand((BATCH, 7, 1)), Operand((3, 1, 2), shared=True)
WAVE, WINDOW = Operand((BATCH, 11)), Operand((14,), shared=True)
LOG_MEL = {"n_fft": 16, "hop": 5, "epsilon": 0.1, "log_floor": 0.5}
CLAMPED = {"activation": "quick_gelu", "limit": 0.5, "value_offset": 1}
FLAX = {"dimension_numbers": ("NWC", "WIO", "NWC")}
STRIDED = {"window_strides": [2], "padding": "SAME", **FLAX}

ROWS = [
    fused(
        "anti_alias_snake_beta",
        "anti_alias_snake",
        partial(jaxkern.anti_alias_snake, log_scale=True),
        [Operand((BATCH, 7, 3)), CHANNELS, CHANNELS],
    ),
    fused(
        "anti_alias_snake_channels_first",
        "anti_alias_snake",
        partial(jaxkern.anti_alias_snake, channel_axis=-2),
        [Operand((BATCH, 3, 7)), CHANNELS],
    ),
    fused(
        "anti_alias_snake_lengths_and_ratios",
        "anti_alias_snake",
        lambda x, alpha, lengths, **kw: jaxkern.anti_alias_snake(
            x,
            alpha,
            lengths=lengths,
            up_ratio=1,
            up_filter=[0.3, 0.6],
            down_filter=[0.2, 0.5, 0.3],
            **kw,
        ),
        [Operand((BATCH, 7, 3)), CHANNELS, Operand((BATCH,), high=8)],
    ),
    fused("snake", "snake", jaxkern.snake, [Operand((BATCH, 2, 3)), CHANNELS, CHANNELS]),
    fused("geglu", "glu", jaxkern.geglu, [Operand((BATCH, 6))], formula_on=("auto",)),
    fused(
        "swiglu_inner_axis",
        "glu",
        partial(jaxkern.swiglu, axis=1, gate_first=True),
        [Operand((BATCH, 4, 3))],
        formula_on=("auto",),
    ),
    fused(
        "glu_two_arrays", "glu", lambda x, g, **kw: jaxkern.glu(x, gate=g, **kw), [MATRIX, MATRIX]
    ),
    fused(
        "glu_clamped",
        "glu",
        taking("gate", op=jaxkern.glu, **CLAMPED),
        [MATRIX, MATRIX],
    ),
    # The transpose of a sum needs no kernel, and neither does its tangent in one operand.
    moving("add", jaxkern.add, [MATRIX, MATRIX], {"add"}, set(), set()),
    moving(
        "add_broadcast",
        jaxkern.add,
        [MATRIX, CHANNELS],
        {"add"},
        set(),
        set(),
        formula_on=("auto",),
    ),
    moving(
        "stack",
        lambda *parts, **kw: jaxkern.stack(parts, 1, **kw),
        [MATRIX, MATRIX],
        {"stack"},
        {"stack"},
        {"unstack"},
        formula_on=("auto",),
        everywhere=("stack",),
    ),
    moving(
        "stack_accumulate",
        lambda x, y, out, **kw: jaxkern.stack([x, y], -1, out=out, accumulate=True, **kw),
        [MATRIX, MATRIX, Operand((BATCH, 3, 2))],
        {"stack"},
        {"stack"},
        {"unstack"},
        formula_on=("auto",),
    ),
    gathering(
        "gather",
        partial(jaxkern.gather, axis=1),
        [Operand((BATCH, 3, 2)), Operand((BATCH, 5, 2), high=3)],
    ),
    gathering(
        "take_rows",
        partial(jaxkern.take_along_axis, axis=1),
        [Operand((BATCH, 3, 2)), Operand((BATCH, 5, 1), high=3)],
    ),
    gathering(
        "take",
        partial(jaxkern.take, axis=0),
        [Operand((3, 2), shared=True), Operand((BATCH, 5), high=3)],
    ),
    gathering(
        "last_token",
        lambda x, lengths, **kw: jaxkern.last_token(x, lengths=lengths, **kw),
        [Operand((BATCH, 3, 2)), Operand((BATCH,), high=4)],
    ),
    product("matmul_batched", jaxkern.matmul, [Operand((BATCH, 2, 3)), Operand((BATCH, 3, 2))]),
    product("matmul_biased", taking("bias", op=jaxkern.matmul), [MATRIX, WEIGHTS, BIAS]),
    product(
        "matmul_sigmoid",
        lambda a, b, bias, **kw: jaxkern.matmul_sigmoid(a, b, bias=bias, **kw),
        [Operand((BATCH, 2, 3)), WEIGHTS, BIAS],
        cotangent=["biased_activation_cotangent"],
    ),
    product(
        "matmul_residual",
        taking("residual", op=jaxkern.matmul, activation="squared_relu"),
        [MATRIX, WEIGHTS, Operand((BATCH, 2))],
    ),
    product("matmul_shared", jaxkern.matmul_shared, [MATRIX, WEIGHTS], "matmul_shared"),
    product(
        "linear_glu",
        lambda x, w, bias, **kw: jaxkern.linear_glu(x, w, bias=bias, activation="silu", **kw),
        [MATRIX, WEIGHTS, BIAS],
        cotangent=["biased_activation_cotangent"],
    ),
    product(
        "linear_glu_clamped",
        taking("bias", op=jaxkern.linear_glu, **CLAMPED),
        [MATRIX, WEIGHTS, BIAS],
        cotangent=["biased_activation_cotangent"],
    ),
    product(
        "linear_glu_two_weights",
        lambda x, w, g, **kw: jaxkern.linear_glu(x, w, w_gate=g, activation="gelu_erf", **kw),
        [MATRIX, WEIGHTS, WEIGHTS],
        tangent=["glu_tangent"],
        cotangent=["glu_cotangent"],
    ),
    convolution(
        "conv1d",
        taking("bias", "residual", op=jaxkern.conv1d, activation="sigmoid", dilation=2),
        [SIGNAL, TAPS, BIAS, Operand((BATCH, 7, 2))],
    ),
    convolution(
        "conv1d_after_elu",
        lambda x, kernel, y, **kw: jaxkern.conv1d(
            x, kernel, input_activation="elu", residual=(y, y), scale=0.5, **kw
        ),
        [SIGNAL, TAPS, Operand((BATCH, 7, 2))],
    ),
    convolution(
        "conv_transpose1d",
        taking("bias", op=jaxkern.conv_transpose1d, stride=2, padding=(1, 0)),
        [SIGNAL, TAPS, BIAS],
    ),
    convolution(
        "conv_general_dilated",
        partial(jaxkern.conv_general_dilated, **STRIDED),
        [SIGNAL, TAPS],
    ),
    convolution(
        "conv1d_grouped",
        partial(jaxkern.conv1d, groups=2),
        [Operand((BATCH, 7, 4)), Operand((2, 2, 2), shared=True)],
    ),
    depthwise(
        "conv1d_depthwise",
        taking(
            "bias", "segment_ids", op=jaxkern.conv1d, activation="silu", padding="CAUSAL", groups=2
        ),
        [Operand((BATCH, 7, 2)), TAPS, BIAS, Operand((BATCH, 7), high=2)],
    ),
    depthwise(
        "conv_transpose1d_depthwise",
        partial(jaxkern.conv_transpose1d, stride=2, padding=(1, 0), groups=2),
        [Operand((BATCH, 7, 2)), Operand((3, 2, 1), shared=True)],
    ),
    snake_convolution(
        "snake_conv1d",
        "snake",
        lambda x, alpha, kernel, **kw: jaxkern.snake_conv1d(x, alpha, None, kernel, **kw),
        [Operand((BATCH, 7, 3)), CHANNELS, Operand((2, 3, 2), shared=True)],
    ),
    snake_convolution(
        "anti_alias_snake_conv1d",
        "anti_alias_snake",
        lambda x, kernel, lengths, **kw: jaxkern.snake_conv1d(
            x, 1.5, 0.5, kernel, anti_alias=True, lengths=lengths, **kw
        ),
        [Operand((BATCH, 7, 8)), Operand((2, 8, 1), shared=True), Operand((BATCH,), high=8)],
    ),
    spectral("stft_and_back", filtered, [WAVE, WINDOW], *[{"stft", "stft_transpose"}] * 3),
    spectral(
        "spectrogram",
        taking("window", "filters", "lengths", op=partial(jaxkern.spectrogram, **LOG_MEL)),
        [WAVE, WINDOW, Operand((9, 2), shared=True), Operand((BATCH,), high=12)],
        {"spectrogram"},
        {"stft"},
        {"spectrogram_cotangent"},
    ),
]


def snake(x, alpha, beta):
    return x + jnp.sin(alpha * x) ** 2 / (beta + 1e-9)


def halves(x, activation, axis=-1, order=1):
    value, gate = jnp.split(x, 2, axis)[::order]
    return value * activation(gate)


def clamped(value, gate):
    gate = jnp.minimum(gate, 0.5)
    return (value.clip(-0.5, 0.5) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


dot = partial(jnp.matmul, precision="highest")
conv = partial(jax.lax.conv_general_dilated, precision="highest")
gelu = partial(jax.nn.gelu, approximate=False)

# For each row: what a user would write in its place, and the sets of operands that it is linear in.
# Plain JAX has no short form of the anti-aliased Snake, whose types should be the plain Snake's.
PLAIN = {
    "snake": (snake, []),
    "geglu": (partial(halves, activation=gelu), []),
    "swiglu_inner_axis": (partial(halves, activation=jax.nn.silu, axis=1, order=-1), []),
    "glu_two_arrays": (lambda x, g: x * jax.nn.sigmoid(g), [[0]]),
    "glu_clamped": (clamped, []),
    "add": (jnp.add, [[0], [0, 1]]),
    "add_broadcast": (jnp.add, [[1], [0, 1]]),
    "stack": (lambda *parts: jnp.stack(parts, 1), [[1], [0, 1]]),
    "stack_accumulate": (lambda x, y, out: out + jnp.stack([x, y], -1), [[2], [0, 1, 2]]),
    "gather": (partial(jnp.take_along_axis, axis=1), [[0]]),
    "take_rows": (partial(jnp.take_along_axis, axis=1), [[0]]),
    "take": (partial(jnp.take, axis=0), [[0]]),
    "last_token": (
        lambda x, n: jnp.take_along_axis(
            x, jnp.where(n > 0, n - 1, 3)[:, None, None], 1, fill_value=0
        )[:, 0],
        [[0]],
    ),
    "matmul_batched": (dot, [[0], [1]]),
    "matmul_biased": (lambda a, b, bias: dot(a, b) + bias, [[0], [1], [2], [0, 2], [1, 2]]),
    "matmul_sigmoid": (lambda a, b, bias: jax.nn.sigmoid(dot(a, b) + bias), []),
    "matmul_residual": (lambda a, b, y: jnp.square(jax.nn.relu(dot(a, b))) + y, []),
    "linear_glu_clamped": (lambda x, w, b: clamped(*jnp.split(dot(x, w) + b, 2, -1)), []),
    "matmul_shared": (dot, [[0], [1]]),
    "linear_glu": (lambda x, w, bias: halves(dot(x, w) + bias, jax.nn.silu), []),
    "linear_glu_two_weights": (lambda x, w, g: dot(x, w) * gelu(dot(x, g)), [[1]]),
    "conv1d": (
        lambda x, w, bias, y: jax.nn.sigmoid(conv(x, w, [1], "SAME", None, [2], **FLAX) + bias) + y,
        [],
    ),
    "conv1d_after_elu": (
        lambda x, w, y: (conv(jax.nn.elu(x), w, [1], "SAME", **FLAX) + y + y) / 2,
        [[1], [2], [1, 2]],
    ),
    "conv_transpose1d": (
        lambda x, w, bias: conv(x, w[::-1], [1], [(1, 2)], [2], **FLAX) + bias,
        [[0], [1], [2], [0, 2], [1, 2]],
    ),
    "conv_general_dilated": (partial(conv, **STRIDED), [[0], [1]]),
    "conv1d_grouped": (
        partial(conv, window_strides=[1], padding="SAME", feature_group_count=2, **FLAX),
        [[0], [1]],
    ),
    "conv_transpose1d_depthwise": (
        lambda x, w: conv(x, w[::-1].mT, [1], [(1, 2)], [2], feature_group_count=2, **FLAX),
        [[0], [1]],
    ),
    "snake_conv1d": (lambda x, a, w: conv(snake(x, a, a), w, [1], "SAME", **FLAX), [[2]]),
}
