"""`extend.Op`, on the sample kernels."""

import copy
import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxkern
from jaxkern.extend import Op, Target, check_op
from samples import cumsum, cumsum_op, library, on_the_cpu, peak_op, scale, scale_op  # noqa: F401
from support import assert_close, normal

pytestmark = pytest.mark.halved
X, W = np.float32([[1, 2]]), np.float32([3, 4])


def kernels_in(program):
    return set(
        re.findall(r'(?:custom_call @|custom_call_target=")samples_(\w+)_v\d', program.as_text())
    )


def loss(op, which=(0, 1)):
    return lambda x, w: sum(jnp.sin(op(x, w)[n]).sum() for n in which)


def gradient(op, **options):
    return jax.grad(loss(op, **options), (0, 1))


def over_two(f, axes):
    return lambda *arrays: jax.vmap(f, axes)(
        *(
            a if axis is None else jnp.stack([a, 1 - a], axis)
            for a, axis in zip(arrays, axes, strict=True)
        )
    )


def hessian_products(op):
    """Forward over reverse and reverse over reverse, through one result and through both."""

    def run(x, w):
        fs = gradient(op), gradient(op, which=[1])
        return [(jax.jvp(f, (x, w), (x, w))[1], jax.vjp(f, x, w)[1]((x, w))) for f in fs]

    return run


TRANSFORMS = {
    "jit": lambda op: op,
    "jvp": lambda op: lambda x, w: jax.jvp(op, (x, w), (2 * x, 3 * w)),
    "jvp in the weight": lambda op: lambda x, w: jax.jvp(partial(op, x), [w], [w]),
    "grad": gradient,
    "grad of one result": partial(gradient, which=[1]),
    "grad in the weight": lambda op: jax.grad(loss(op), 1),
    "second order": hessian_products,
    "vmap over rows": lambda op: over_two(op, (1, None)),
    "vmap over weights": lambda op: over_two(op, (None, 1)),
    "a gradient for each entry": lambda op: over_two(gradient(op), (0, None)),
    "grad of vmap": lambda op: gradient(over_two(op, (0, None))),
}


def build(transform, implementation):
    return jax.jit(transform(partial(scale_op(), gain=0.75, implementation=implementation)))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("implementation", ["ffi", None])
def test_transforms(rng, name, implementation):
    arrays = normal(rng, (4, 3)), normal(rng, 3)
    ours = build(TRANSFORMS[name], implementation).lower(*arrays)
    assert_close(ours.compile()(*arrays), build(TRANSFORMS[name], "xla")(*arrays))
    assert bool(kernels_in(ours)) == ((name, implementation) != ("vmap over weights", None))


def test_vmap_over_rows_is_one_call_with_the_weight_in_place():
    text = build(TRANSFORMS["vmap over rows"], None).lower(np.ones((4, 3)), np.ones(3)).as_text()
    assert re.findall(r"@(samples_\w+).*: \((.*)\) ->", text) == [
        ("samples_scale_v2", "tensor<2x4x3xf32>, tensor<3xf32>")
    ]


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_a_weight_s_gradient_is_summed_across_shards(rng, kind):
    def transform(op):
        if kind == "manual":
            op = jax.shard_map(op, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
        return gradient(op)

    arrays = normal(rng, (4, 3)), normal(rng, 3)
    expected = build(gradient, "xla")(*arrays)
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))):
        arrays = jax.device_put(arrays, (jax.P("x"), jax.P()))
        compiled = build(transform, None).lower(*arrays).compile()
        assert_close(compiled(*arrays), expected)
    assert kernels_in(compiled) == {"scale", "scale_cotangent"}
    assert "all-gather" not in compiled.as_text()


def test_an_earlier_version_runs_without_a_later_attribute():
    def first(x, w, gain=None):
        return x * w * (gain or 1)

    op = Op(first, library(), forward=Target("scale", 1), core_axes=[-1], weights="w")
    call = partial(op, X, W, implementation="ffi")
    assert_close([call(), call(gain=0.5)], [X * W, 0.5 * X * W])
    with pytest.raises(ERRORS, match=r"samples scale: attribute gain .* the wrong type"):
        jax.device_get(call(gain=1))


ERRORS = (jax.errors.JaxRuntimeError, ValueError)


@pytest.mark.parametrize("gain", [2, np.int8(2), np.float64(2), jnp.array(2.0)], ids=repr)
def test_an_attribute_with_a_float_default_reaches_the_kernel_as_a_float(gain):
    assert_close(scale_op()(X, w=W, gain=gain, implementation="ffi")[0], 2 * X * W)


@pytest.mark.parametrize(
    ("changes", "gradient", "tangent"),
    [
        ({"jvp": None}, {"scale", "scale_cotangent"}, {"scale"}),
        ({"jvp": None, "backward": None}, {"scale"}, {"scale"}),
    ],
)
def test_a_derivative_with_no_kernel_comes_from_the_formula(rng, changes, gradient, tangent):
    arrays, checks = [normal(rng, (4, 3)), normal(rng, 3)], ["grad", "jvp", "grad of grad"]
    calls = check_op(scale_op(**changes), arrays, checks=checks)
    names = {check: {call[len("samples_") : -3] for call in calls[check]} for check in checks}
    assert (names["grad"], names["jvp"]) == (gradient, tangent)


def test_two_core_axes_an_integer_result_a_workspace_and_arrays_of_other_ranks(rng):
    arrays = [normal(rng, (4, 2, 3, 5)), normal(rng, (4, 2))]
    calls = check_op(peak_op(), arrays, {"levels": [1, 2, 4]})
    both = {"samples_peak_v1", "samples_peak_cotangent_v1"}
    assert calls["grad"] == calls["vmap of grad"] == calls["Explicit mesh"] == both


def test_an_attribute_names_the_core_axis(rng):
    calls = check_op(cumsum_op("axis"), [normal(rng, (4, 3, 2))], {"axis": 1})
    assert calls["vmap"] == calls["Explicit mesh"] == {"samples_cumsum_v1"}


@pytest.mark.parametrize("implementation", [None, "ffi"])
@pytest.mark.parametrize(
    "spec", [jax.P("x", "y"), jax.P(None, "x"), jax.P("y", None, "x")], ids=str
)
def test_a_sharded_core_axis_gives_the_right_result(rng, implementation, spec):
    arrays = normal(rng, (2, 2, 4)), normal(rng, 4)
    expected = build(gradient, "xla")(*arrays)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, (spec, jax.P()))
        compiled = build(gradient, implementation).lower(*arrays).compile()
        assert_close(compiled(*arrays), expected)
    assert bool(kernels_in(compiled)) == (implementation == "ffi" or len(spec) < 3)


def test_a_symbolic_export_with_its_gradient(rng):
    op = jax.jit(partial(peak_op(), levels=(0.5,), implementation="ffi"))
    shape = jax.export.symbolic_shape("batch, rows, 3")
    types = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct(shape[:1], "float32")
    exported = jax.export.export(op, platforms=["cpu"], disabled_checks=jaxkern.export_checks())
    stored = jax.export.deserialize(exported(*types).serialize(vjp_order=1))
    arrays = normal(rng, (5, 2, 3)), normal(rng, 5)
    assert_close(*(gradient(f, which=[1])(*arrays) for f in (stored.call, op)))


def test_other_dtypes_run_the_formula():
    op, x = scale_op(dtypes=["float32"]), X.astype("float16")
    assert not kernels_in(jax.jit(op).lower(x, W))
    with pytest.raises(NotImplementedError, match="samples has no scale kernel for float16"):
        op(x, W, implementation="ffi")


def test_it_shows_the_formula_s_signature_and_docstring():
    assert str(inspect.signature(cumsum_op([-1]))) == "(x, axis=-1, *, implementation=None)"
    assert peak_op().__doc__.startswith("Of each matrix")


def test_a_formula_for_one_rank_is_mapped_under_vmap(rng):
    def formula(x, *, axis: int):
        assert x.ndim == 2
        return jnp.cumsum(x, 1)

    op, x = partial(simple(formula), axis=-1, implementation="ffi"), normal(rng, (2, 3, 3, 3))
    ours, plain = (
        jax.jit(jax.vmap(jax.vmap(jax.grad(lambda x, f=f: jnp.sin(f(x)).sum()))))
        for f in (op, partial(jnp.cumsum, axis=1))
    )
    assert_close(ours(x), plain(x))
    assert kernels_in(ours.lower(x)) == {"cumsum"}


def biased(x, w, bias=None, *, gain=1.0, power=1):
    return gain * x**power * w + (0 if bias is None else jnp.asarray(bias))


@pytest.mark.parametrize("implementation", [None, "ffi"])
@pytest.mark.parametrize("given", [{"bias": W}, {"bias": jnp.float32(1)}, {"power": 2}], ids=str)
def test_an_attribute_that_the_kernel_never_reads(given, implementation):
    op = simple(biased, forward=Target("scale", 1), weights="w")
    assert_close(op(X, W, None, gain=2, power=1, implementation=implementation), 2 * X * W)
    with pytest.raises(ERRORS, match=f"never read the attribute {next(iter(given))}"):
        jax.device_get(op(X, W, **given, implementation=implementation))


def test_a_backward_kernel_must_read_only_what_changes_the_gradients():
    def formula(x, w, *, gain=1.0, offset=0.0, factor=1.0):
        y, energy = scale(x, w, gain=gain)
        return factor * y + offset, energy

    op = simple(formula, forward=None, backward=Target("scale_cotangent"), weights="w")

    def gradient(**options):
        return jax.device_get(jax.grad(lambda x: op(x, W, **options)[0].sum())(X))

    assert_close(gradient(gain=2, offset=5), 2 * W[None])
    with pytest.raises(ERRORS, match="scale_cotangent: it never read the attribute factor"):
        gradient(factor=2)


def test_a_formula_that_closes_over_a_tracer():
    def f(gain, implementation):
        op = simple(lambda x, *, axis=-1: gain * jnp.cumsum(x, axis))
        return op(X, implementation=implementation).sum()

    assert jax.grad(f)(1.0, "xla") == 4
    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.grad(f)(1.0, None)


@pytest.mark.parametrize("dtypes", ["float32", jnp.float32, np.dtype("float32")], ids=str)
def test_one_dtype_stands_for_a_list_of_it(dtypes):
    op = jax.jit(scale_op(dtypes=dtypes))
    assert kernels_in(op.lower(X, W)) and not kernels_in(op.lower(np.float16(X), W))


def test_a_layer_that_holds_an_op_can_be_copied():
    layer = copy.deepcopy({"op": scale_op(), "library": library(), "w": W})
    assert_close(layer["op"](X, layer["w"], implementation="ffi")[0], X * W)


def reserved(x, *, live=True):
    return x


def named(x):
    return {"y": x}


def simple(formula, **options):
    return Op(formula, library(), **{"forward": Target("cumsum"), "core_axes": [-1]} | options)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: Op(scale, "libsamples.so", forward=None, core_axes=[]), TypeError, "Library"),
        (lambda: scale_op(backward="scale_cotangent"), TypeError, "backward must be an extend"),
        (lambda: scale_op(core_axes=[1]), ValueError, "must list negative axes"),
        (lambda: scale_op(core_axes=-1), ValueError, r"such as \[-1\]"),
        (lambda: scale_op(core_axes="axis"), ValueError, "not an attribute of the formula"),
        (lambda: scale_op(weights=["x"]), ValueError, r"after its first, \['w'\]; got 'x'"),
        (lambda: scale_op(platforms=["gpu"]), ValueError, "one of 'cpu', 'cuda'"),
        (lambda: scale_op(dtypes=["float33"]), TypeError, "dtypes must list dtypes"),
        (lambda: scale_op(dtypes=None), TypeError, "dtypes must list dtypes"),
        (lambda: scale_op(weights=1), ValueError, "weights must be among"),
        (lambda: simple("cumsum"), TypeError, "formula must be a function"),
        (lambda: Target("scale", "2"), TypeError, "version an integer"),
        (lambda: Target("scale", workspace=1000), TypeError, "workspace must be a function"),
        (
            lambda: scale_op(forward=Target("scale", 2, workspace=lambda *_, **__: 1000))(X, W),
            TypeError,
            "workspace of scale must return a jax.ShapeDtypeStruct",
        ),
        (lambda: simple(reserved), ValueError, "cannot be named live"),
        (lambda: simple(named)(X), TypeError, "must return an array or a tuple"),
        (
            lambda: scale_op(weights=[])(X, W),
            ValueError,
            "unless the op lists it among its weights",
        ),
        (lambda: scale_op(core_axes=[])(X, W), ValueError, "not all axes outside core_axes"),
        (lambda: scale_op()(1.0, W), ValueError, "x needs at least 1 axes"),
        (lambda: scale_op()(X), TypeError, "missing a required argument: 'w'"),
        (lambda: scale_op()(X, "w"), TypeError, "w must be an array"),
        (lambda: scale_op()(X, W, gain={}), TypeError, "gain must be None, a bool"),
        (lambda: jax.jit(scale_op())(X, W, gain=2.0), TypeError, "must be a constant"),
        (lambda: simple(cumsum, core_axes="axis")(X, 2), ValueError, "axis=2 is out of range"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
