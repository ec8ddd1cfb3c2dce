"""The matrix products against torch in float64. A CPU runs them on the naive launchers."""

import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import naive
import torch_reference as reference
from jaxkern import linear_glu, matmul, matmul_shared, matmul_sigmoid
from jaxkern._core.library import BINARIES
from jaxkern.ops.matmul import call
from support import (
    FLOATS,
    GATED_SIZES,
    PLATFORM,
    PRODUCT_SIZES,
    TF32,
    assert_close,
    assert_same_bits,
    derivatives,
    is_hopper,
    kernels_in,
    lower_for,
    needs_cuda_build,
    normal,
    run_python,
    wide,
)

torch = reference.torch
pytestmark = pytest.mark.usefixtures("every_kernel")
OURS = "ffi"
exact = partial(matmul, precision="highest", implementation=OURS)
exact_glu = partial(linear_glu, precision="highest", implementation=OURS)


# What a CPU runs for users is the formula, under the primitive's own derivative rules.
ROUTES = [nullcontext] if PLATFORM == "cuda" else [nullcontext, naive.formulas]


def check(rng, ours, theirs, shapes, dtype, *, rounds_in_between=False):
    """With an activation, the derivatives pass through two more values in the input's dtype."""
    depth = shapes[0][-1] or 1
    primals, tangents = ([normal(rng, s, dtype, depth**-0.25) for s in shapes] for _ in range(2))
    result = jax.eval_shape(ours, *primals)
    directions = tangents, normal(rng, result.shape, dtype).astype(result.dtype)
    expected_value, *expected_rest = reference.derivatives(theirs, primals, *directions)
    tolerance = max(1e-5, rounds_in_between * 2 * float(jnp.finfo(dtype).eps))
    for route in ROUTES:
        with route():
            value, *rest = derivatives(ours, primals, *directions)
        assert_close(value, expected_value)
        assert_close(rest, expected_rest, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((16,), (16,)),
        ((16,), (16, 5)),
        ((7, 16), (16,)),
        ((16,), (3, 16, 8)),
        ((3, 2, 70, 24), (24, 40)),
        ((70, 24), (3, 24, 40)),
        ((3, 70, 24), (3, 24, 136)),
        ((2, 1, 9, 24), (1, 3, 24, 8)),
        ((1, 9, 24), (1, 24, 8)),
        ((504, 248), (248, 137)),
        ((504, 249), (249, 136)),
        ((0, 8), (8, 8)),
        ((8, 0), (0, 8)),
        ((2, 8, 8), (8, 0)),
    ],
    ids=str,
)
def test_jnp_matmul_s_shapes(rng, dtype, shapes):
    check(rng, exact, torch.matmul, shapes, dtype)


def on_gpu(*sizes):
    return [pytest.param(size, marks=pytest.mark.gpu) for size in sizes]


TILE_SIZES = [PRODUCT_SIZES[0], *on_gpu(*PRODUCT_SIZES[1:])]
GATED_TILE_SIZES = [(33, 31, 5), GATED_SIZES[0], *on_gpu(*GATED_SIZES[1:])]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("size", TILE_SIZES, ids=str)
def test_operand_orders(rng, dtype, order, size):
    def transposing(f):
        return lambda *arrays: f(
            *(x.T if o == "t" else x for x, o in zip(arrays, order, strict=True))
        )

    m, k, n = size
    shapes = [
        shape[:: -1 if o == "t" else 1] for shape, o in zip([(m, k), (k, n)], order, strict=True)
    ]
    check(rng, transposing(exact), transposing(torch.matmul), shapes, dtype)


def dtype_for(activation):
    """Each activation in float32, and in one of the 16-bit types."""
    return ["float32", "float16" if activation in ("sigmoid", "gelu_tanh") else "bfloat16"]


EPILOGUES = [(name, dtype) for name in reference.ACTIVATIONS for dtype in dtype_for(name)]
RESIDUALS = [*((None, dtype) for dtype in FLOATS), ("silu", "float32"), ("silu", "bfloat16")]


def smooth(name):
    """A bias that keeps a ReLU away from 0, within rounding of which its slope is arbitrary."""
    has_kink = name in ("relu", "leaky_relu")
    return lambda bias: 0 * bias + (16 * (bias > 0) - 8) if has_kink else bias


@pytest.mark.parametrize(("activation", "dtype"), [(None, "bfloat16"), *EPILOGUES])
@pytest.mark.parametrize("size", TILE_SIZES, ids=str)
def test_bias_and_activation(rng, activation, dtype, size):
    m, k, n = size
    shift, f = smooth(activation), reference.ACTIVATIONS.get(activation, lambda z: z)
    check(
        rng,
        lambda a, b, bias: exact(a, b, bias=shift(bias), activation=activation),
        lambda a, b, bias: f(a @ b + shift(bias)),
        [(m, k), (k, n), (n,)],
        dtype,
        rounds_in_between=activation is not None,
    )


@pytest.mark.parametrize(("activation", "dtype"), RESIDUALS)
@pytest.mark.parametrize("size", [(33, 31, 5), *TILE_SIZES], ids=str)
def test_a_residual(rng, activation, dtype, size):
    (m, k, n), f = size, reference.ACTIVATIONS.get(activation, lambda z: z)
    check(
        rng,
        lambda a, b, bias, y: exact(a, b, bias=bias, activation=activation, residual=y),
        lambda a, b, bias, y: f(a @ b + bias) + y,
        [(m, k), (k, n), (n,), (m, n)],
        dtype,
        rounds_in_between=activation is not None,
    )


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [("float32", None, 1e-3), ("bfloat16", None, 1e-5), ("bfloat16", "float32", 1e-5)],
)
@pytest.mark.parametrize("size", TILE_SIZES, ids=str)
def test_a_residual_on_a_batch_at_the_default_precision(rng, dtype, result, tolerance, size):
    m, k, n = size
    a, b = normal(rng, (2, m, k), dtype, k**-0.5), normal(rng, (2, k, n), dtype)
    residual = normal(rng, (2, m, n), result or dtype)
    y = matmul(a, b, residual=residual, preferred_element_type=result, implementation=OURS)
    assert_close(y, wide(a) @ wide(b) + wide(residual), tolerance)


@pytest.mark.parametrize("size", TILE_SIZES, ids=str)
def test_derivatives_in_tf32(rng, size):
    m, k, n = size
    primals, tangents = (
        [normal(rng, s, scale=k**-0.25) for s in ((m, k), (k, n), n)] for _ in "ab"
    )
    directions = tangents, normal(rng, (m, n))
    ours = partial(matmul_sigmoid, implementation=OURS)
    assert_close(
        derivatives(lambda a, b, bias: ours(a, b, bias=bias), primals, *directions),
        reference.derivatives(lambda a, b, c: (a @ b + c).sigmoid(), primals, *directions),
        TF32,
    )


@pytest.mark.parametrize("implementation", [OURS, "xla"])
@pytest.mark.parametrize(
    "shapes",
    [((16,), (16,), ()), ((16,), (3, 16, 8), (3, 8)), ((2, 1, 9, 24), (3, 24, 8), (2, 3, 9, 8))],
    ids=str,
)
def test_a_residual_alone_has_the_result_s_shape(rng, implementation, shapes):
    def ours(a, b, y):
        return exact(a, b, residual=y, implementation=implementation)

    check(rng, ours, lambda a, b, y: a @ b + y, shapes, "float32")


@pytest.mark.default_flags
def test_a_donated_operand_as_the_residual(rng):
    side = 2048 if PLATFORM == "cuda" else 40
    x, w = normal(rng, (side, side), "bfloat16"), normal(rng, (side, side), "bfloat16", side**-0.5)
    y = jax.jit(lambda x, w: exact(x, w, residual=x), donate_argnums=0)(jnp.array(x), w)
    assert_close(y, wide(x) @ wide(w) + wide(x))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", GATED_TILE_SIZES, ids=str)
def test_linear_glu_with_a_limit(rng, dtype, size):
    """The sums are small whole numbers, so that no rounding moves one across the limit."""
    (m, k, n), options = size, {"activation": "quick_gelu", "limit": 2, "value_offset": 1}
    x, w = (rng.integers(-1, 2, s) * (rng.random(s) < 3 * k**-0.5) for s in ((m, k), (k, 2 * n)))
    primals = [a.astype(dtype) for a in (x, w, rng.integers(-2, 3, 2 * n))]
    directions = [normal(rng, a.shape, dtype) for a in primals], normal(rng, (m, n), dtype)
    value, *rest = derivatives(
        lambda x, w, bias: exact_glu(x, w, bias=bias, **options), primals, *directions
    )
    expected_value, *expected_rest = reference.derivatives(
        lambda x, w, bias: reference.glu(x @ w + bias, **options), primals, *directions
    )
    assert_close(value, expected_value)
    assert_close(rest, expected_rest, max(1e-5, 2 * float(jnp.finfo(dtype).eps)))


@pytest.mark.parametrize(("activation", "dtype"), EPILOGUES)
@pytest.mark.parametrize("size", GATED_TILE_SIZES, ids=str)
def test_linear_glu(rng, activation, dtype, size):
    m, k, n = size
    shift, options = (
        smooth(activation),
        {"activation": activation, "gate_first": "gelu" in activation},
    )
    check(
        rng,
        lambda x, w, bias: exact_glu(x, w, bias=shift(bias), **options),
        lambda x, w, bias: reference.glu(x @ w + shift(bias), **options),
        [(m, k), (k, 2 * n), (2 * n,)],
        dtype,
        rounds_in_between=True,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", GATED_TILE_SIZES, ids=str)
def test_linear_glu_with_two_transposed_weights_and_one_bias(rng, dtype, size):
    m, k, n = size
    check(
        rng,
        lambda x, w, g, bias: exact_glu(x, w.T, w_gate=g.T, gate_bias=bias, activation="silu"),
        lambda x, w, g, bias: reference.glu(x @ w.T, x @ g.T + bias, activation="silu"),
        [(1, m, k), (n, k), (n, k), (n,)],
        dtype,
        rounds_in_between=True,
    )


@pytest.mark.parametrize("size", TILE_SIZES, ids=str)
def test_a_float32_result_and_bias_with_16_bit_operands(rng, size):
    m, k, n = size
    a, b, bias = (
        normal(rng, (2, m, k), "bfloat16"),
        normal(rng, (2, k, n), "bfloat16"),
        normal(rng, n),
    )
    expected = np.maximum(wide(a) @ wide(b) + bias, 0)
    for dtype in ("float32", None):
        y = exact(a, b, bias=bias, activation="relu", preferred_element_type=dtype)
        assert y.dtype == (dtype or "bfloat16")
        assert_close(y, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_matmul_shared(rng, dtype):
    check(
        rng,
        partial(matmul_shared, implementation=OURS),
        torch.matmul,
        [(2, 131, 77), (77, 67)],
        dtype,
    )


@pytest.mark.parametrize("implementation", [OURS, None, "xla"])
def test_highest_precision_is_true_float32_under_every_transform(implementation):
    a = jnp.array([[1.1111111, 2.2222222], [3.3333333, 4.4444444]])

    def corner(a, **options):
        return matmul(a, a.T, implementation=implementation, **options)[0, 0]

    highest = partial(corner, precision="highest")
    with jax.default_matmul_precision("highest"):
        value, pull = jax.vjp(corner, a)
    assert_close(
        [value, highest(a), jax.vmap(highest)(a[None])[0]], [np.float64(6.17284)] * 3, 1e-6
    )
    expected = np.array([[2.2222222, 4.4444444], [0, 0]])
    assert_close([pull(1.0)[0], jax.grad(highest)(a)], [expected] * 2, 1e-6)
    if implementation != "ffi":
        assert "HIGHEST" in lower_for("tpu", pull, 1.0).as_text()


PATHS = [("bfloat16", None), ("float32", None), ("float32", "highest")]


@pytest.mark.parametrize(("dtype", "precision"), PATHS)
def test_the_epilogue_sees_the_whole_sum(dtype, precision):
    f = partial(matmul_sigmoid, precision=precision, implementation=OURS)
    ones = jnp.ones((8192, 1), dtype)
    assert f(0 * ones.T, 0 * ones) == 0.5
    assert f(ones.T, ones.at[4096:].set(-1)) == 0.5


@pytest.mark.parametrize(("dtype", "precision"), PATHS)
def test_a_nan_stays_in_its_row_and_column(rng, dtype, precision):
    a, b = normal(rng, (70, 50), dtype), normal(rng, (50, 30), dtype)
    a[3, 49] = b[0, 29] = np.nan
    expected = (np.arange(70) == 3)[:, None] | (np.arange(30) == 29)
    np.testing.assert_array_equal(
        np.isnan(exact(a, b, activation="relu", precision=precision)), expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "precision"), PATHS)
@pytest.mark.parametrize("size", GATED_SIZES, ids=str)
def test_two_hundred_calls_give_the_same_bits(rng, dtype, precision, size):
    @jax.jit
    def run(*arrays):
        options = {"activation": "silu", "precision": precision, "implementation": "ffi"}
        y, pull = jax.vjp(lambda x, w, bias: linear_glu(x, w, bias=bias, **options), *arrays)
        return jnp.concatenate([array.ravel() for array in (y, *pull(y))])

    m, k, n = size
    arrays = jax.device_put([normal(rng, s, dtype, 0.1) for s in ((m, k), (k, 2 * n), 2 * n)])
    first = run(*arrays)
    assert all((run(*arrays) == first).all() for _ in range(200))


def cuda_text(f, *shapes, dtype="bfloat16"):
    return lower_for("cuda", f, *(jax.ShapeDtypeStruct(s, dtype) for s in shapes)).as_text()


def operand_shapes(text):
    calls = re.findall(r"@jaxkern_matmul_v1.*: \((.*)\) ->", text)
    return [re.findall(r"<([\dx]+)x\w+>", call) for call in calls]


@needs_cuda_build
def test_vmap_over_the_left_operand_is_one_product_with_the_weights_in_place():
    text = cuda_text(
        jax.vmap(partial(matmul, implementation="ffi"), (0, None)), (5, 16, 32), (32, 64)
    )
    assert operand_shapes(text) == [["1x80x32", "1x32x64"]]


@needs_cuda_build
def test_gradients_and_transposed_operands_are_read_in_place_and_the_forward_runs_once():
    def loss(x, w):
        return linear_glu(x, w.T, activation="silu", implementation="ffi").sum()

    text = cuda_text(jax.value_and_grad(loss, (0, 1)), (5, 16, 32), (64, 32))
    assert sorted(operand_shapes(text)) == [
        ["1x80x32", "1x64x32"],
        ["1x80x32", "1x80x64"],
        ["1x80x64", "1x64x32"],
    ]


@needs_cuda_build
def test_the_activation_s_cotangent_and_the_bias_gradient_are_one_pass():
    def pull_back(x, w, bias, g):
        f = partial(linear_glu, activation="silu", implementation="ffi")
        return jax.vjp(lambda x, w, bias: f(x, w, bias=bias), x, w, bias)[1](g)

    text = cuda_text(pull_back, (5, 16, 32), (32, 64), (64,), (5, 16, 32))
    assert text.count("@jaxkern_biased_activation_cotangent_v1") == 1
    assert not re.search(r"stablehlo.reduce.*5x16x", text)


@needs_cuda_build
def test_a_pre_activation_that_nothing_reads_is_not_written():
    def f(a, b):
        return jax.vjp(partial(matmul_sigmoid, implementation="ffi"), a, b)[0]

    assert "save = false" in cuda_text(f, (16, 32), (32, 64))


@needs_cuda_build
@pytest.mark.parametrize(
    ("size", "dtype", "options", "pays"),
    [
        ((4096, 4096, 4096), "bfloat16", {}, True),
        ((4096, 4096, 1024), "bfloat16", {}, False),
        ((65, 64, 64), "bfloat16", {"activation": "relu"}, True),
        ((8, 4096, 4096), "float16", {"activation": "relu"}, True),
        ((8, 512, 512), "float16", {"activation": "relu"}, False),
        ((4096, 96, 288), "bfloat16", {"bias": "float32"}, True),
        ((4096, 96, 288), "bfloat16", {"bias": "bfloat16"}, False),
        ((4096, 96, 288), "bfloat16", {"bias": "bfloat16", "activation": "relu"}, True),
        ((16384, 1024, 2048), "bfloat16", {"bias": "bfloat16"}, True),
        ((4096, 4096, 4096), "float32", {}, False),
        ((4096, 1024, 512), "float32", {"bias": "float32"}, False),
        ((4096, 1024, 512), "float32", {"activation": "relu"}, True),
        ((512, 1024, 4096), "float32", {"activation": "relu"}, False),
        ((1024, 1024, 1024), "float32", {"precision": "highest"}, True),
        ((8, 8192, 8192), "float32", {"precision": "highest"}, False),
    ],
    ids=str,
)
def test_none_chooses_the_kernel_on_hopper_where_it_pays(size, dtype, options, pays):
    m, k, n = size
    options = {**options, "bias": np.ones(n, options["bias"]) if "bias" in options else None}
    may_be_hopper = is_hopper() or (PLATFORM == "cpu" and BINARIES["cuda"].has_sm90)
    text = cuda_text(partial(matmul, **options), (m, k), (k, n), dtype=dtype)
    assert ("jaxkern_matmul" in text) == (pays and may_be_hopper)


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_formula_writes_no_float32_product_on_a_gpu(platform, activation):
    def f(a, b, bias, residual):
        return matmul(
            a, b, bias=bias, activation=activation, residual=residual, implementation="xla"
        )

    arrays = [np.ones(shape, jnp.bfloat16) for shape in ((3, 5), (5, 7), 7, (3, 7))]
    products = re.findall(
        r"dot_general.*-> tensor<3x7x(\w+)>", lower_for(platform, f, *arrays).as_text()
    )
    assert products == ["bf16" if platform == "cuda" else "f32"]


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_formula_is_as_exact_as_plain_jax(rng, activation, dtype):
    def ours(a, b, bias, y):
        return matmul(a, b, bias=bias, activation=activation, residual=y, implementation="xla")

    f = reference.ACTIVATIONS.get(activation, lambda z: z)
    shapes = (4000, 72), (72, 40), 40, (4000, 40)
    primals, tangents = ([normal(rng, s, dtype, 0.3) for s in shapes] for _ in range(2))
    directions = tangents, 1 + normal(rng, shapes[-1], dtype, 0.1)  # so that the bias's sum is long
    assert_close(
        derivatives(ours, primals, *directions),
        reference.derivatives(lambda a, b, c, y: f(a @ b + c) + y, primals, *directions),
        2 * float(jnp.finfo(dtype).eps),
    )


@pytest.mark.gpu
def test_matmul_shared_gives_the_same_bits_in_every_process():
    code = """
import hashlib, jaxkern, numpy as np
a = np.random.default_rng(0).standard_normal((2048, 520), np.float32)
for rows in (3, 2048):
    print(hashlib.sha256(np.asarray(jaxkern.matmul_shared(a[:rows], a.T)).tobytes()).hexdigest())
"""
    first, second = (run_python("-c", code) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_16_bit_bias_gets_a_gradient_that_is_summed_in_float32(implementation):
    a, b, bias = (jnp.ones(shape, jnp.bfloat16) for shape in [(4096, 8), (8, 8), (8,)])

    def gradient(bias, g):
        f = partial(matmul, a, b, implementation=implementation)
        return jax.vjp(lambda bias: f(bias=bias), bias)[1](g)

    assert_same_bits(gradient(bias, a)[0], 4096 * bias)
    text = lower_for("cuda", gradient, bias, a).as_text()
    assert re.findall(r"stablehlo.reduce.*tensor<4096x8x(\w+)>", text) == ["f32"]


MISTAKES = {
    "swapped operands": lambda a, b, *rest, **kw: ((b, a, *rest), kw),
    "a flipped transpose": lambda *xs, **kw: (xs, kw | {"b_transposed": not kw["b_transposed"]}),
    "a dropped bias": lambda *xs, **kw: (xs[:2], kw | {"bias": "none"}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_custom_call_is_caught(monkeypatch, rng, mistake):
    """The matrices are square, so that only the values can tell."""
    original = call.call_target

    def mistaken(target, types, *operands, **attributes):
        operands, attributes = MISTAKES[mistake](*operands, **attributes)
        return original(target, types, *operands, **attributes)

    def run():
        shapes = [(16, 16), (16, 16), (16,)]
        check(
            rng, lambda a, b, c: exact(a, b, bias=c), lambda a, b, c: a @ b + c, shapes, "float32"
        )

    run()
    monkeypatch.setattr(call, "call_target", mistaken)
    with pytest.raises(AssertionError, match="array 0 is off by"):
        run()


@pytest.mark.parametrize(
    ("dtypes", "options"),
    [
        (("int8", "int8"), {"preferred_element_type": jnp.int32}),
        (("int32", "float16"), {}),
        (("bfloat16", "float32"), {}),
        (("complex64", "float32"), {}),
        (("float32", "float32"), {"preferred_element_type": jnp.bfloat16}),
        (("float32", "float32"), {"precision": "F32_F32_F32"}),
    ],
    ids=str,
)
def test_jnp_matmul_s_dtypes(dtypes, options):
    a, b = (jnp.arange(9).reshape(3, 3).astype(dtype) for dtype in dtypes)
    assert_same_bits(matmul(a, b, **options), jnp.matmul(a, b, **options))


def column_parallel_case(rng):
    def f(x, w, w_gate, bias, gate_bias, **options):
        return linear_glu(
            x,
            w,
            w_gate=w_gate,
            bias=bias,
            gate_bias=gate_bias,
            activation="silu",
            precision="highest",
            **options,
        )

    arrays = [normal(rng, shape) for shape in ((6, 8), (8, 16), (8, 16), (16,), (16,))]
    return f, arrays, (jax.P(), *[jax.P(None, "model")] * 2, *[jax.P("model")] * 2)


def value_and_gradients(f, arrays):
    y, pull = jax.vjp(f, *arrays)
    return y, pull(y)


def model_mesh(axis_type):
    return jax.make_mesh((4,), ("model",), (axis_type,), devices=jax.devices("cpu"))


def test_column_sharded_weights_inside_shard_map(rng):
    f, arrays, specs = column_parallel_case(rng)
    mesh = model_mesh(AxisType.Auto)
    sharded = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P(None, "model"))
    placed = jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])
    assert_close(
        jax.jit(partial(value_and_gradients, sharded))(placed), value_and_gradients(f, arrays)
    )


def test_tensor_parallelism_on_an_explicit_mesh(rng):
    up, arrays, specs = column_parallel_case(rng)
    arrays, specs = [*arrays, normal(rng, (16, 8))], (*specs, jax.P("model"))

    def block(*arrays, out_sharding=None, **options):
        hidden = up(*arrays[:-1], **options)
        return matmul(hidden, arrays[-1], precision="highest", out_sharding=out_sharding, **options)

    expected = value_and_gradients(block, arrays)
    with jax.set_mesh(model_mesh(AxisType.Explicit)):
        placed = jax.device_put(arrays, list(specs))
        sharded = partial(block, out_sharding=jax.P())
        assert_close(jax.jit(partial(value_and_gradients, sharded))(placed), expected)
        if BINARIES["cuda"].kernels:
            on_kernels = partial(value_and_gradients, partial(sharded, implementation="ffi"))
            assert kernels_in(lower_for("cuda", on_kernels, placed)) == {
                "matmul",
                "biased_activation_cotangent",
            }


A, W = np.ones((2, 3)), np.ones((3, 4))
GLU = partial(linear_glu, activation="silu")


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: matmul(A, A), ValueError, r"a \(2, 3\) and b \(2, 3\) must agree on the size"),
        (lambda: matmul(2.0, W), ValueError, "at least one axis"),
        (lambda: matmul([A] * 2, [W] * 3), ValueError, "do not broadcast"),
        (
            lambda: matmul(A, W, bias=np.ones(3)),
            ValueError,
            r"bias must have shape \(4,\).*got \(3,\)",
        ),
        (
            lambda: matmul(A, W, bias=np.ones(4) * 1j),
            TypeError,
            "bias of dtype complex64 cannot be added",
        ),
        (
            lambda: matmul(A, W, residual=np.ones(4)),
            ValueError,
            r"residual must have shape \(2, 4\)",
        ),
        (lambda: GLU(A, W, limit=-1), ValueError, "limit must be positive"),
        (lambda: matmul(A, W, activation="gelu"), ValueError, "ambiguous"),
        (lambda: matmul(A, W, precision="best"), ValueError, "[Pp]recision"),
        (
            lambda: matmul_sigmoid(np.int32(A), np.int32(W)),
            TypeError,
            "needs a real floating result",
        ),
        (lambda: GLU(A, W[:, :3]), ValueError, "even number of columns"),
        (lambda: GLU(A, W[:, 0]), ValueError, "w must be a matrix"),
        (lambda: GLU(A, W, w_gate=W[:, :2]), ValueError, "w_gate must have w's shape"),
        (lambda: GLU(A, W, gate_bias=np.ones(2)), ValueError, "gate_bias needs w_gate"),
        (lambda: GLU(A, W, w_gate=W, gate_first=True), ValueError, "cannot go with w_gate"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_gradients_are_finite_at_huge_pre_activations(activation, has_bias):
    slopes = reference.FAR_SLOPES.get(activation, (0, 1))
    top, slopes = (2.0**60, (0, 2.0**61)) if activation == "squared_relu" else (1e20, slopes)
    w, bias = jnp.array([[-1e20, top]]), jnp.zeros(2) if has_bias else None
    f = partial(exact, jnp.ones((1, 1)), bias=bias, activation=activation)
    np.testing.assert_array_equal(jax.grad(lambda w: f(w).sum())(w), np.float32([slopes]))


def test_value_and_gate_weights_on_a_leading_axis_are_a_batch(rng):
    x, w = normal(rng, (3, 4)), normal(rng, (2, 4, 6))
    f = partial(exact_glu, x, activation="silu")
    assert_close(f(w), np.stack([f(w[0]), f(w[1])]))
    assert_close(f(w[0], w_gate=w[1]), (wide(x) @ w[0]) * jax.nn.silu(wide(x) @ w[1]))
