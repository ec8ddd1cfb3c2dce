"""`conv_general_dilated` against lax's, on its own and inside Flax's layers."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern
from support import assert_close, derivatives, kernels_in, normal

pytestmark = [
    pytest.mark.usefixtures("every_kernel"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:flax"),
]
ours = partial(jaxkern.conv_general_dilated, implementation="ffi")
FLAX = ("NWC", "WIO", "NWC")


def exact_in_tf32(rng, shape):
    return normal(rng, shape, "float16").astype(np.float32)


def check(rng, shapes, *arguments, implementation="ffi", **options):
    def using(f, **more):
        return lambda x, kernel: f(x, kernel, *arguments, **options, **more)

    plain = using(lax.conv_general_dilated, precision="highest")
    primals, tangents = ([exact_in_tf32(rng, shape) for shape in shapes] for _ in range(2))
    directions = tangents, exact_in_tf32(rng, jax.eval_shape(plain, *primals).shape)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = derivatives(plain, primals, *directions)
    f = using(jaxkern.conv_general_dilated, implementation=implementation)
    assert_close(derivatives(f, primals, *directions), expected)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.halved
def test_random_arguments(rng, seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    numbers = ["".join(pick(*itertools.permutations(axes))) for axes in FLAX]
    sizes = {"N": 2, "C": 3, "I": 3, "O": 5}
    shapes = [
        [sizes.get(axis, length) for axis in axes]
        for axes, length in zip(numbers, [pick(23, 24), pick(1, 2, 5)], strict=False)
    ]
    stride, upsampling, dilation = pick(1, 1, 2, 3), pick(1, 2, 3), pick(1, 2, 3, 4)
    paddings = [
        [(pick(-2, 0, 7), pick(-1, 0, 3))],
        *["SAME", "SAME_LOWER", "valid"] * (upsampling == 1),
    ]
    arguments = [stride], pick(*paddings), [upsampling], [dilation], tuple(numbers)
    check(rng, shapes, *arguments, implementation="xla" if seed % 3 == 0 else "ffi")


@pytest.mark.parametrize(("upsampling", "dilation"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("kernel", [(5, 2, 6), (5, 1, 4)], ids=["grouped", "depthwise"])
def test_feature_groups(rng, kernel, upsampling, dilation):
    check(rng, [(2, 9, 4), kernel], [1], [(2, 3)], [upsampling], [dilation], FLAX, 4 // kernel[1])


@pytest.mark.parametrize(
    ("shapes", "arguments"),
    [
        ([(2, 3, 20, 3), (4, 3, 5, 1)], ([3, 1], [(2, 2), (0, 0)])),
        ([(2, 5, 9, 4), (1, 3, 1, 4)], ([2, 2], "SAME", None, [2, 3], ("NHWC", "HWIO", "NHWC"), 4)),
        (
            [(2, 4, 3, 8, 2), (6, 2, 1, 3, 1)],
            ([1, 1, 2], [(1, -1), (1, 1), (0, 3)], [2, 1, 1], None, None, 2),
        ),
    ],
    ids=["period discriminator", "depthwise", "3-D"],
)
def test_a_kernel_with_taps_along_one_axis_is_1_d(rng, shapes, arguments):
    check(rng, shapes, *arguments)


@pytest.mark.parametrize(
    ("shapes", "strides", "options"),
    [
        ([(2, 3, 6, 6), (4, 3, 3, 3)], [1, 2], {}),
        ([(4, 3, 9), (6, 3, 3)], [1], {"batch_group_count": 2}),
    ],
    ids=["2-D", "batch groups"],
)
def test_the_rest_goes_to_lax(rng, shapes, strides, options):
    check(rng, shapes, strides, "SAME", implementation=None, **options)
    with pytest.raises(NotImplementedError, match="not 1-D, have batch groups"):
        ours(*map(jnp.ones, shapes), strides, "SAME", **options)


def test_a_wider_result(rng):
    x, kernel = normal(rng, (2, 8, 9), "bfloat16"), normal(rng, (8, 8, 3), "bfloat16")
    y = ours(x, kernel, [1], "SAME", preferred_element_type=jnp.float32)
    assert y.dtype == jnp.float32
    floats = x.astype(np.float32), kernel.astype(np.float32)
    assert_close(y, lax.conv_general_dilated(*floats, [1], "SAME", precision="highest"))


def test_bad_arguments_get_lax_s_errors():
    with pytest.raises(ValueError, match="feature dimension"):
        ours(jnp.ones((2, 3, 9)), jnp.ones((4, 5, 3)), [1], "SAME")
    with pytest.raises(TypeError, match="same dtypes"):
        ours(jnp.ones((2, 3, 9)), jnp.ones((4, 3, 3), jnp.bfloat16), [1], "SAME")


FLAX_OPTIONS = [
    {},
    {"padding": "CAUSAL", "kernel_dilation": 3},
    {"padding": "CIRCULAR", "strides": 2},
    {"padding": 2, "input_dilation": 2},
    {"feature_group_count": 2},
]


def assert_same_layer(rng, build, shape=(2, 17, 6), kernels=("conv1d", "conv1d_weight_gradient")):
    """`build(**hook)` gives a function of the parameters and x, and the parameters."""
    (theirs, params), (hooked, _) = build(), build(conv_general_dilated=ours)
    arrays = jax.tree.map(lambda a: exact_in_tf32(rng, a.shape), (params, np.ones(shape)))
    g = exact_in_tf32(rng, jax.eval_shape(theirs, *arrays).shape)

    def run(f):
        return jax.jit(lambda *arrays: (f(*arrays), jax.vjp(f, *arrays)[1](g)))

    assert kernels_in(run(hooked).lower(*arrays)) == set(kernels)
    assert_close(run(hooked)(*arrays), run(theirs)(*arrays))


@pytest.mark.parametrize("options", FLAX_OPTIONS, ids=str)
def test_flax_nnx(rng, options):
    nnx = pytest.importorskip("flax.nnx")

    def build(**hook):
        graph, state = nnx.split(nnx.Conv(6, 10, 4, rngs=nnx.Rngs(0), **options, **hook))
        return lambda state, x: nnx.merge(graph, state)(x), state

    assert_same_layer(rng, build)


def test_a_depthwise_flax_layer_in_two_dimensions(rng):
    nnx = pytest.importorskip("flax.nnx")

    def build(**hook):
        conv = nnx.Conv(6, 6, (5, 1), (3, 1), feature_group_count=6, rngs=nnx.Rngs(0), **hook)
        graph, state = nnx.split(conv)
        return lambda state, x: nnx.merge(graph, state)(x), state

    assert_same_layer(rng, build, (2, 17, 3, 6), ["depthwise_conv1d", "depthwise_conv1d_cotangent"])


@pytest.mark.parametrize("options", FLAX_OPTIONS, ids=str)
def test_flax_linen(rng, options):
    linen = pytest.importorskip("flax.linen")

    def build(**hook):
        module = linen.Conv(10, (4,), **options, **hook)
        return module.apply, jax.eval_shape(module.init, jax.random.key(0), jnp.ones((1, 17, 6)))

    assert_same_layer(rng, build)


@pytest.mark.parametrize(("taps", "stride"), [(8, 4), (5, 2), (11, 5), (2, 3)])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_flax_s_transposed_layer_maps_as_documented(rng, taps, stride, padding):
    nnx = pytest.importorskip("flax.nnx")
    theirs = nnx.ConvTranspose(3, 5, taps, stride, padding=padding, rngs=nnx.Rngs(0))
    theirs.kernel[...] = kernel = exact_in_tf32(rng, (taps, 3, 5))
    x, left = exact_in_tf32(rng, (2, 6, 3)), max(taps - stride, 0) // 2
    trim = (left, taps - stride - left) if padding == "SAME" else (0, min(taps - stride, 0))
    assert_close(jaxkern.conv_transpose1d(x, kernel[::-1], stride=stride, padding=trim), theirs(x))


def test_negative_padding_in_two_dimensions_does_not_read_the_next_image(rng):
    x, kernel = normal(rng, (2, 4, 5, 8)), normal(rng, (2, 2, 8, 8))
    x[1] = np.nan
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": "highest"}
    y = jaxkern.conv_general_dilated(x, kernel, (1, 1), [(-1, 1), (-2, 1)], **options)
    padded = np.pad(x[:1, 1:, 2:], [(0, 0), (0, 1), (0, 1), (0, 0)])
    assert_close(y[:1], lax.conv_general_dilated(padded, kernel, (1, 1), "VALID", **options))
