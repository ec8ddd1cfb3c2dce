"""The convolutions' kernels against torch in float64. A CPU runs them on the naive launchers."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from convolutions import layer, random_layer
from jaxkern import conv1d, conv_transpose1d
from jaxkern.ops.activations import ACTIVATIONS
from support import (
    CONVOLUTION_SIZES,
    FEW_ROW_SIZES,
    FLOATS,
    PLATFORM,
    SHORT_CLIP_SIZES,
    TF32,
    assert_close,
    assert_same_bits,
    lower_for,
    needs_cuda_build,
    normal,
    wide,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
ours = partial(conv1d, implementation="ffi")
transposed = partial(layer, transposed=True)


def layers(*each):
    return pytest.mark.parametrize("layer", each, ids=str)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@layers(
    layer(2, 1, 8, 8, 7),
    layer(2, 5, 16, 8, 7, dilation=3),
    layer(2, 9, 1, 2, 1),
    layer(1, 9, 80, 1, 2),
    layer(1, 9, 100, 2, 31),
    layer(1, 3, 1026, 8, 2, padding="VALID"),
    layer(1, 2100, 3, 2, 3, dilation=1024),
    layer(2, 21, 24, 24, 7, residual=True),
    layer(2, 20, 5, 3, 4, stride=3),
    layer(1, 21, 64, 8, 4, stride=2, residual=True),
    layer(1, 2, 64, 8, 3, stride=5),
    layer(2, 22, 136, 8, 4, stride=3),
    layer(1, 21, 203, 8, 1, stride=2),
    layer(1, 40, 1, 16, 10, stride=5, padding="VALID"),
    layer(1, 30, 64, 8, 3, stride=2, dilation=3, padding="CAUSAL"),
    layer(1, 30, 8, 8, 3, stride=4, dilation=6, padding=(5, 0)),
    layer(1, 20, 8, 8, 3, padding=(-4, 9)),
    transposed(2, 6, 8, 3, 11, stride=5, padding=3),
    transposed(1, 6, 8, 64, 11, stride=5, padding=(0, -2)),
    transposed(2, 6, 8, 64, 2, stride=5, padding=-1),
    transposed(2, 1, 3, 1, 2, stride=3),
    transposed(1, 7, 48, 24, 4, stride=2, padding=1),
)
def test_values_and_derivatives(rng, layer, dtype):
    layer.check(rng, dtype)


@pytest.mark.parametrize("seed", range(60 if PLATFORM == "cuda" else 15))
def test_random_layers(rng, seed):
    sizes = (900, [1, 5, 24, 64, 100, 128, 200]) if PLATFORM == "cuda" else (30, [1, 5, 24, 64])
    random_layer(rng, *sizes).check(rng, FLOATS[seed % 3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@layers(
    layer(133, 1, 8, 8, 3),
    layer(64, 4, 136, 136, 7, dilation=3),  # four of its taps meet only the padding
    layer(33, 2, 136, 8, 9, stride=2, padding=(7, 3)),
    layer(133, 9, 8, 8, 4, dilation=3, residual=True, activation="silu"),
    layer(133, 7, 3, 2, 5, padding="CAUSAL"),
    layer(133, 9, 8, 8, 3, padding=(-4, 9)),
    layer(133, 9, 8, 8, 3, padding=(7, -5)),
    layer(133, 11, 64, 8, 4, stride=3, residual=True),
    layer(133, 5, 136, 8, 3, stride=2),
    layer(133, 11, 1, 8, 2, stride=5, padding="VALID"),
    transposed(27, 4, 8, 64, 11, stride=5, padding=(0, -2)),
    transposed(133, 3, 8, 3, 6, stride=2, padding=1),
)
def test_many_short_clips(rng, layer, dtype):
    layer.check(rng, dtype)


@layers(layer(2, 19, 69, 88, 3), layer(1, 19, 136, 199, 3, stride=2))
def test_weights_whose_lines_are_padded_to_whole_sectors(rng, layer):
    assert "spare" in jax.jit(layer.function()).lower(*layer.sample(rng, "float16")[0]).as_text()
    layer.check(rng, "float16")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_activations(rng, activation, dtype):
    layer(2, 19, 8, 16, 3, activation=activation, residual=True).check(rng, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@layers(
    *(
        layer(*sizes, residual=True)
        for sizes in CONVOLUTION_SIZES + SHORT_CLIP_SIZES + FEW_ROW_SIZES
    )
)
def test_every_tile(rng, layer, dtype):
    layer.check(rng, dtype)


@partial(jax.jit, static_argnames="activation")
def there_and_back(g, x, kernel, *_, activation):
    """The second convolution takes the tile of the first one's gradient."""
    return ours(x, kernel, activation=activation), ours(g, kernel.mT, activation=activation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@layers(*(layer(*sizes) for sizes in CONVOLUTION_SIZES + SHORT_CLIP_SIZES + FEW_ROW_SIZES))
def test_every_tile_activates(rng, layer, dtype):
    operands, g = layer.sample(rng, dtype)
    linear, activated = (there_and_back(g, *operands, activation=a) for a in (None, "relu"))
    assert_close(activated, jax.tree.map(jax.nn.relu, linear), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [n + d for n in (64, 128, 256, 384) for d in (-1, 1)])
def test_a_step_either_side_of_a_tile(rng, steps):
    layer(132, steps, 96, 96, 3, dilation=2).check(rng, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@layers(
    layer(1, 400_000, 24, 24, 7),
    layer(1, 400_001, 72, 8, 2, dilation=3),
    layer(2, 9001, 128, 200, 8, stride=4),
    transposed(2, 3001, 200, 128, 16, stride=8, padding=4),
)
def test_long_signals(rng, layer, dtype):
    layer.check(rng, dtype)


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
def test_the_bias_s_gradient_over_400000_steps_is_rounded_once(rng, implementation):
    """A sum in bfloat16 would stop at 256."""
    if implementation != "xla" and PLATFORM == "cpu":
        pytest.skip("needs a CUDA GPU, and JAX found none")
    long = layer(1, 400_000, 8, 8, 3)
    operands, g = long.sample(rng, "bfloat16")
    pull = jax.jit(lambda g, *xs: jax.vjp(long.function(implementation), *xs)[1](g))
    gradients = pull(np.ones_like(g), *operands)
    assert_same_bits(gradients[2], jnp.full(8, 400_000.0).astype(jnp.bfloat16))
    if implementation != "xla":
        assert_same_bits(pull(g, *operands), pull(g, *operands))


@layers(
    layer(3, 9, 72, 8, 5),
    layer(140, 9, 8, 8, 5),
    layer(3, 9, 3, 2, 4, stride=2),
    layer(140, 5, 136, 8, 3, stride=2),
    transposed(3, 5, 8, 3, 6, stride=2),
)
@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_a_nan_stays_in_its_clip(rng, layer, implementation):
    (x, *weights), g = layer.sample(rng)
    x[1] = g[1] = np.nan
    y, pull = jax.vjp(lambda x: layer.function(implementation)(x, *weights), x)
    for result in (y, *pull(g)):
        assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all()


@pytest.mark.default_flags
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_signal_that_is_also_the_residual(rng, dtype):
    steps = 200_000 if PLATFORM == "cuda" else 50
    (x, kernel, _), _ = layer(1, steps, 64, 64, 3).sample(rng, dtype)

    def f(x, kernel):
        return ours(x, kernel, residual=x, dilation=9)

    expected = np.array(jax.jit(f)(x, kernel))
    assert_same_bits(jax.jit(f, donate_argnums=0)(jnp.array(x), kernel), expected)


@pytest.mark.parametrize("shape", [(9, 8), (2, 3, 9, 8)])
def test_any_leading_axes(rng, shape):
    x, kernel = (normal(rng, s, "bfloat16") for s in (shape, (3, 8, 8)))
    expected = reference.value(reference.conv1d, x.reshape(-1, 9, 8), kernel).reshape(shape)
    assert_close(ours(x, kernel), expected)


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layer(0, 5, 8, 8, 3), (0, 5, 8)),
        (layer(2, 0, 8, 8, 3, stride=2), (2, 0, 8)),
        (layer(2, 0, 8, 8, 3, padding=2), (2, 2, 8)),
        (layer(2, 2, 8, 8, 5, padding="VALID"), (2, 0, 8)),
        (layer(2, 5, 0, 8, 3), (2, 5, 8)),
        (layer(2, 5, 8, 0, 3), (2, 5, 0)),
        (transposed(2, 0, 8, 8, 5, stride=2, padding=1), (2, 0, 8)),
    ],
    ids=str,
)
def test_empty_sums_leave_the_bias(rng, layer, shape, implementation):
    operands, g = layer.sample(rng)
    y, pull = jax.vjp(layer.function(implementation), *operands)
    assert_close(y, np.broadcast_to(operands[2], shape))
    assert_close(pull(g), [0 * operands[0], 0 * operands[1], g.sum((0, 1))])


def test_a_float32_bias_is_not_rounded_and_changes_no_dtype():
    x, kernel = jnp.full((4, 1), 256, jnp.bfloat16), jnp.ones((1, 1, 1), jnp.bfloat16)
    for implementation in ("ffi", "xla"):
        y = conv1d(x, kernel, bias=np.float32([-256.25]), implementation=implementation)
        assert_same_bits(y, jnp.full((4, 1), -0.25, jnp.bfloat16))


@layers(
    layer(2, 12, 8, 8, 3, dilation=2, activation="silu", residual=True),
    layer(2, 12, 3, 5, 4, stride=3),
    transposed(2, 5, 8, 3, 5, stride=2),
)
def test_hessian_vector_products(rng, layer):
    (operands, _), (direction, _) = layer.sample(rng), layer.sample(rng)

    def products(f):
        gradient = jax.grad(lambda operands: jnp.sin(f(*operands)).sum())

        def along(operands):
            return sum(map(jnp.vdot, gradient(operands), direction))

        return jax.jit(lambda xs: (jax.jvp(gradient, [xs], [direction])[1], jax.grad(along)(xs)))

    expected = products(layer.function("xla", precision="highest"))(operands)
    assert_close(
        products(layer.function())(operands), expected, TF32 if PLATFORM == "cuda" else 1e-5
    )


def calls(program):
    return re.findall(r"custom_call @jaxkern_(\w+)_v1\(.*: \((.*)\) ->", program.as_text())


def test_vmap_over_the_signal_is_one_call_on_the_same_weights(rng):
    x, kernel = normal(rng, (5, 2, 9, 192), "bfloat16"), normal(rng, (3, 192, 192), "bfloat16")
    program = jax.jit(jax.vmap(ours, (0, None))).lower(x, kernel)
    assert calls(program) == [("conv1d", "tensor<10x9x192xbf16>, tensor<3x192x192xbf16>")]


@needs_cuda_build
@pytest.mark.parametrize("dtype", FLOATS)
@layers(
    layer(2, 8192, 192, 192, 7, dilation=3, activation="gelu_erf", residual=True),
    layer(2, 8192, 1, 100, 10, stride=5),
    transposed(2, 8192, 768, 384, 16, stride=8, padding=4),
)
def test_a_large_gradient_is_three_kernels_and_no_convolution_of_xla_s(rng, layer, dtype):
    operands, _ = layer.sample(rng, dtype)
    f = jax.value_and_grad(lambda xs: jnp.sin(layer.function(None)(*xs)).sum())
    program = lower_for("cuda", f, operands)
    assert "stablehlo.convolution" not in program.as_text()
    assert sorted(name for name, _ in calls(program)) == [
        "conv1d",
        "conv1d",
        "conv1d_weight_gradient",
    ]


@needs_cuda_build
@pytest.mark.parametrize("dilation", [1, 2, 100])
def test_many_tiny_clips_go_to_the_kernels_as_they_are(dilation):
    f = jax.grad(lambda *xs: jnp.sin(conv1d(*xs, dilation=dilation)).sum(), (0, 1))
    program = lower_for("cuda", f, jnp.ones((4096, 8, 256)), jnp.ones((3, 256, 256)))
    assert [types.startswith("tensor<4096x8x256xf32>") for _, types in calls(program)] == [True] * 3


@pytest.mark.parametrize(("policy", "count"), [("dots_saveable", 2), ("nothing_saveable", 3)])
@pytest.mark.parametrize("residual", [False, True])
def test_checkpoint_policies_see_convolutions(rng, policy, count, residual):
    fused = layer(2, 9, 8, 8, 3, activation="silu", residual=residual)
    operands, _ = fused.sample(rng)

    def loss(operands):
        return jnp.sin(fused.function()(*operands)).sum()

    f = jax.value_and_grad(jax.checkpoint(loss, policy=getattr(jax.checkpoint_policies, policy)))
    assert [name for name, _ in calls(jax.jit(f).lower(operands))].count("conv1d") == count
    assert_close(jax.jit(f)(operands), jax.value_and_grad(loss)(operands), TF32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@layers(
    layer(1, 8192, 768, 768, 11, dilation=5),
    layer(1, 441_344, 96, 96, 7, dilation=9),
    layer(1, 524_288, 24, 24, 7),
    transposed(1, 6896, 768, 384, 16, stride=8, padding=4),
)
def test_temporary_memory(layer, dtype):
    shapes = (layer.batch, layer.steps, layer.inputs), (layer.taps, layer.inputs, layer.outputs)
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in (*shapes, [layer.outputs])]
    g = jax.eval_shape(f := layer.function(), *operands)
    program = jax.jit(lambda g, *xs: jax.vjp(f, *xs)[1](g)).lower(g, *operands).compile()
    given = sum(array.size * array.dtype.itemsize for array in (g, *operands))
    assert program.memory_analysis().temp_size_in_bytes <= given + 96e6


@pytest.mark.gpu
@layers(
    layer(2, 4096, 384, 384, 7, dilation=3), transposed(2, 1024, 256, 128, 16, stride=8, padding=4)
)
def test_float32_is_about_as_exact_as_cudnn_s_tf32(rng, layer):
    operands, g = jax.tree.map(lambda a: a * normal(rng, a.shape), layer.sample(rng))
    value, _, gradients = reference.derivatives(
        partial(layer.apply, reference), operands, operands, g
    )

    def errors(implementation):
        y, pull = jax.vjp(layer.function(implementation), *operands)
        pairs = zip([y, *pull(g)[:2]], [value, *gradients[:2]], strict=True)
        return np.array([np.sqrt(np.mean((wide(a) - e) ** 2)) for a, e in pairs])

    assert (errors("ffi") <= 1.5 * errors("xla")).all()


X, KERNEL = np.ones((2, 5, 4), np.float32), np.ones((3, 4, 6), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must be \[..., T, in\], got shape \(4,\)"),
        ({"x": X.mT}, ValueError, r"x \(2, 4, 5\) must be .* with its channels last"),
        ({"x": "text"}, TypeError, "x must be an array"),
        ({"kernel": KERNEL[0]}, ValueError, r"kernel must be \[taps, in, out\]"),
        ({"kernel": KERNEL[:0]}, ValueError, "a tap or more"),
        ({"x": X > 0, "kernel": KERNEL > 0}, TypeError, "x and kernel must hold numbers"),
        ({"bias": np.ones(4)}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": np.ones(6, np.complex64)}, TypeError, "bias of dtype complex64"),
        ({"residual": X}, ValueError, r"residual must have shape \(2, 5, 6\)"),
        ({"activation": "gelu"}, ValueError, "ambiguous"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer"),
        ({"padding": "same"}, ValueError, "padding must be one of 'SAME'"),
        ({"padding": (1, 2, 3)}, ValueError, r"padding must be an integer or \(left, right\)"),
        ({"padding": 0.5}, TypeError, "padding must be an integer"),
        ({"padding": -3}, ValueError, "padding=-3 trims more steps"),
        ({"groups": 2}, ValueError, r"\[taps, in / 2, out\]"),
        ({"groups": 4, "kernel": KERNEL[:, :1]}, ValueError, "groups=4 must divide the outputs"),
        ({"precision": "exact"}, ValueError, "precision must be"),
        ({"precision": "highest"}, NotImplementedError, 'float32 at precision="highest"'),
        ({"dilation": 2**30}, NotImplementedError, "a window of more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ours(**{"x": X, "kernel": KERNEL, **arguments})


def test_bad_arguments_of_the_transposed_convolution():
    with pytest.raises(ValueError, match="padding=6 trims more steps"):
        conv_transpose1d(X, KERNEL, stride=2, padding=6)
    with pytest.raises(TypeError, match="padding must be an integer"):
        conv_transpose1d(X, KERNEL, stride=2, padding="SAME")
    with pytest.raises(ValueError, match="stride must be at least 1"):
        conv_transpose1d(X, KERNEL, stride=-2)
