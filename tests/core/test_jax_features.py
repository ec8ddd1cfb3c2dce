"""Under JAX's less common features, every op behaves as the plain `jnp` function would."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify, compute_on, jet
from jax.sharding import AxisType

import jaxkern
from op_table import PLAIN, ROWS
from subject import Subject, batch_mesh, shard
from support import (
    PLATFORM,
    assert_close,
    assert_same_bits,
    jit_reference,
    kernels_in,
    lower_for,
    needs_cuda_build,
)

pytestmark = pytest.mark.default_flags


def rows(keep=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(keep, ROWS)), ids=lambda row: row.name)


def plain(row):
    return PLAIN[row.name][0] if row.name in PLAIN else partial(row.function, implementation="xla")


@pytest.fixture
def subject(row, rng):
    return Subject(row, rng)


def on_host(f):
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)  # its name in JAX 0.10
    return decorator(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


@rows()
def test_host_offloading(row, subject):
    build = subject.on_floats(subject.value_and_gradient)
    expected = jit_reference(build(plain(row)))(*subject.arrays)
    jax.jit(build(row.function)).trace(*subject.arrays)  # which must not be taken from a cache
    offloaded = build(on_host(row.function))
    lowered = lower_for("cuda", offloaded, *subject.arrays)
    assert not kernels_in(lowered)
    assert "@optimization_barrier" not in lowered.as_text()  # a call, on which XLA aborts there
    tolerance = row.tolerance if row.fused else 1e-5  # the others are too narrow for TF32
    assert_close(jax.jit(offloaded)(*subject.arrays), expected, tolerance)
    with pytest.raises(NotImplementedError, match="offloaded to the host"):
        lower_for("cuda", on_host(partial(row.function, implementation="ffi")), *subject.arrays)


@rows()
@pytest.mark.parametrize("among", [[0], range(4)], ids=["first", "all"])
def test_arrays_in_host_memory_get_the_formula(row, subject, among):
    def passes(op, *arrays):
        result, pull = jax.vjp(
            *subject.on_floats(lambda f: lambda floats: (f, floats))(op)(*arrays)
        )
        return result, pull(result)

    host = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    arrays = [jax.device_put(a, host) if n in among else a for n, a in enumerate(subject.arrays)]
    ours = jax.jit(partial(passes, row.function))
    assert not kernels_in(lower_for("cuda", ours, *arrays))
    actual = ours(*arrays)
    assert actual[0].sharding.memory_kind == "pinned_host"
    row.assert_close(actual, jit_reference(partial(passes, plain(row)))(*subject.arrays))
    with pytest.raises(NotImplementedError, match="in host memory"):
        row.function(*arrays, implementation="ffi")


def test_arrays_in_host_memory_stay_there_for_host_compute():
    def f(x):
        return on_host(jaxkern.geglu)(jax.device_put(x, jax.memory.Space.Host))

    text = lower_for("cuda", f, np.ones(8, np.float32)).as_text()
    assert text.count("@annotate_device_placement") == 2  # the two of `f` itself


def cast_floats(subject, arrays, kind, among):
    pairs = enumerate(zip(subject.is_float, arrays, strict=True))
    return [lax.pcast(a, "batch", to=kind) if flag and n in among else a for n, (flag, a) in pairs]


@rows()
@pytest.mark.parametrize("among", [[0], range(3)], ids=["first", "all"])
@pytest.mark.parametrize("inside", ["shard_map", "explicit"])
def test_unreduced_arrays(row, subject, among, inside):
    """Each of four shards holds a quarter of the value."""

    def quarters(*arrays):
        cast = cast_floats(subject, arrays, "varying", among)
        scaled = [a if a is b else a / 4 for a, b in zip(cast, arrays, strict=True)]
        return cast_floats(subject, scaled, "unreduced", among)

    def manual(*arrays):
        return lax.psum(row.function(*quarters(*arrays)), "batch")

    def explicit(*arrays):
        pairs = enumerate(subject.is_float)
        specs = tuple(jax.P(unreduced={"batch"}) if f and n in among else jax.P() for n, f in pairs)
        split = jax.shard_map(lambda *xs: tuple(quarters(*xs)), out_specs=specs)
        return jax.reshard(row.function(*split(*arrays)), jax.P())

    if (inside, row.name, jax.__version_info__ < (0, 12)) == ("explicit", "add_broadcast", True):
        pytest.skip("this JAX cannot broadcast an unreduced array")
    expected = plain(row)(*subject.arrays)
    with jax.set_mesh(batch_mesh(AxisType.Explicit)):
        f = jax.jit(jax.shard_map(manual, out_specs=jax.P()) if inside == "shard_map" else explicit)
        arrays = jax.device_put(subject.arrays, jax.P())
        if row.name.startswith(("add", "stack")) and len(among) > 1:
            assert_close(f(*arrays), expected)
        else:
            with pytest.raises(TypeError, match="cannot take unreduced arrays"):
                f(*arrays)


@rows()
@pytest.mark.parametrize("among", [[1], range(3)], ids=["second", "all"])
def test_reduced_arrays(row, subject, among):
    """They hold the whole value on every shard. Only their gradients are unreduced."""

    def reducing(op):
        def f(*arrays):
            pairs = enumerate(zip(subject.is_float, arrays, strict=True))
            spec = jax.P(reduced={"batch"})
            cast = [jax.reshard(a, spec) if flag and n in among else a for n, (flag, a) in pairs]
            return jax.reshard(op(*cast), jax.P())

        return f

    build = subject.on_floats(subject.value_and_gradient)
    expected = jit_reference(build(plain(row)))(*subject.arrays)
    with jax.set_mesh(batch_mesh(AxisType.Explicit)):
        arrays = jax.device_put(subject.arrays, jax.P())
        try:
            actual = jax.jit(build(reducing(row.function)))(*arrays)
        except Exception as error:
            assert "reduced" in str(error)
            with pytest.raises(Exception, match="reduced"):
                jax.jit(build(reducing(plain(row))))(*arrays)
        else:
            assert_close(actual, expected)


@rows(lambda row: any(operand.shared for operand in row.operands))
def test_reduced_weights_keep_the_kernel_in_shard_map(row, subject):
    mesh = batch_mesh(AxisType.Explicit)
    arrays, specs = shard(row, subject.arrays, mesh)
    weights = [n for n, operand in enumerate(row.operands) if operand.shared]

    def build(op):
        def one_shard(*arrays):
            return op(*cast_floats(subject, arrays, "reduced", weights))

        f = jax.shard_map(one_shard, in_specs=specs, out_specs=jax.P("batch"))
        return subject.on_floats(subject.value_and_gradient)(f)

    expected = jit_reference(subject.on_floats(subject.value_and_gradient)(plain(row)))(
        *subject.arrays
    )
    implementation, kernels = row.route("forward cotangent", "cpu", "manual")
    with jax.set_mesh(mesh):
        f = jax.jit(build(partial(row.function, implementation=implementation)))
        assert kernels_in(f.lower(*arrays)) >= kernels
        row.assert_close(f(*arrays), expected)


@needs_cuda_build
@rows()
def test_one_export_for_several_platforms(row, subject):
    exporter = export.export(
        jax.jit(row.function),
        platforms=["tpu", "cpu", "cuda"],
        disabled_checks=jaxkern.export_checks(),
    )
    exported = export.deserialize(exporter(*subject.arrays).serialize(vjp_order=1))
    build = subject.on_floats(subject.value_and_gradient)
    expected = jit_reference(build(plain(row)))(*subject.arrays)
    for platform in {"cpu", PLATFORM}:
        arrays = jax.device_put(subject.arrays, jax.devices(platform)[0])
        compiled = jax.jit(build(exported.call)).lower(*arrays).compile()
        row.assert_close(compiled(*arrays), expected)
        direct = jax.jit(build(row.function)).lower(*arrays).compile()
        assert kernels_in(compiled) == kernels_in(direct)


POLICIES = {
    "dots": jax.checkpoint_policies.dots_saveable,
    "no_batch_dims": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "offload": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "nothing": jax.checkpoint_policies.nothing_saveable,
}


def count_products(program):
    text = str(program)
    fused_pairs = len(re.findall(r"gate='separate'", text))
    return len(re.findall(r"= (?:dot_general|matmul|matmul_shared)\[", text)) + fused_pairs


@rows(lambda row: row.name.startswith(("matmul", "linear_glu")))
@pytest.mark.parametrize("policy", POLICIES)
def test_checkpoint_policies_see_products(row, subject, policy):
    def build(op):
        def transform(f):
            step = jax.checkpoint(lambda floats: jnp.sin(f(floats)), policy=POLICIES[policy])

            def scanned(floats):
                stacked = [jnp.stack([value, 0.9 * value]) for value in floats]
                return lax.scan(lambda _, layer: (None, step(layer)), None, stacked)[1].sum(0)

            return jax.value_and_grad(subject.loss(scanned))

        return jax.jit(subject.on_floats(transform)(op))

    ours = build(partial(row.function, implementation=row.implementation_on(PLATFORM)))
    programs = [f.trace(*subject.arrays).jaxpr for f in (ours, build(plain(row)))]
    assert count_products(programs[0]) == count_products(programs[1])
    assert ("<host>" in str(programs[0])) == ("<host>" in str(programs[1]))
    assert_close(ours(*subject.arrays)[1], build(plain(row))(*subject.arrays)[1])


def test_a_saved_product_keeps_its_pre_activation_alone(rng):
    def layer(x, w):
        return jnp.sin(jaxkern.linear_glu(x, w, activation="silu"))

    f = jax.checkpoint(layer, policy=POLICIES["dots"])
    pull = jax.eval_shape(lambda *xs: jax.vjp(f, *xs)[1], jnp.ones((5, 3)), jnp.ones((3, 8)))
    assert sorted(leaf.shape for leaf in jax.tree.leaves(pull)) == [(3, 8), (5, 3), (5, 8)]


@rows()
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_weak_types(row, subject, implementation):
    weak = [
        jnp.full(a.shape, 0.5) if is_float else a
        for is_float, a in zip(subject.is_float, subject.arrays, strict=True)
    ]
    op = partial(row.function, implementation=implementation)
    for arrays in (weak, [subject.arrays[0], *weak[1:]], [weak[0], *subject.arrays[1:]]):
        floats = [a for is_float, a in zip(subject.is_float, arrays, strict=True) if is_float]
        expected = all(jax.typeof(a).weak_type for a in floats)
        if row.name in PLAIN:
            expected = jax.eval_shape(plain(row), *arrays).weak_type
        assert jax.eval_shape(op, *arrays).weak_type == expected
    assert op(*weak).weak_type == jax.eval_shape(op, *weak).weak_type


@rows(lambda row: row.name in PLAIN and PLAIN[row.name][1])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_linear_transpose(row, subject, dtype):
    def convert(array):
        return (array * 2**26).astype(dtype) if array.dtype != dtype == "int32" else array

    arrays, cotangent = list(map(convert, subject.arrays)), convert(subject.cotangent)
    if dtype == "int32" and "glu" in row.name:
        pytest.skip("an activation makes floats of integers")
    if dtype == "int32" and "conv" in row.name:
        pytest.skip("lax's own transpose of an integer convolution is float0")

    def transposed(op, linear):
        def f(chosen):
            return op(*(chosen.get(n, array) for n, array in enumerate(arrays)))

        return jax.linear_transpose(f, {n: arrays[n] for n in linear})(cotangent)

    ours = partial(row.function, implementation=row.implementation_on(PLATFORM))
    for linear in PLAIN[row.name][1]:
        actual = transposed(ours if dtype == "float32" else row.function, linear)
        check = row.assert_close if dtype == "float32" else assert_same_bits
        check(actual, transposed(plain(row), linear))


@rows(lambda row: row.name in ("geglu", "snake", "matmul_sigmoid"))
def test_linear_transpose_refuses_what_is_not_linear(row, subject):
    f = jax.linear_transpose(lambda x: row.function(x, *subject.arrays[1:]), subject.arrays[0])
    with pytest.raises((NotImplementedError, AssertionError)):  # as plain JAX does
        f(subject.cotangent)


@rows()
def test_checkify_sees_inside_the_formula(row, subject):
    formula = partial(row.function, implementation="xla")
    checked = jax.jit(checkify.checkify(formula, checkify.float_checks))
    error, result = checked(*subject.arrays)
    assert error.get() is None
    row.assert_close(result, plain(row)(*subject.arrays))

    # Infinities of both signs, from which the op itself makes a NaN.
    def infinite(n, array):
        signs = (-1) ** (n + np.arange(array.size).reshape(array.shape))
        return np.float32(np.inf * signs) if subject.is_float[n] else np.full_like(array, 3)

    arrays = list(itertools.starmap(infinite, enumerate(subject.arrays)))
    if not row.name.startswith(("add", "swiglu")):
        arrays[0] = arrays[0].clip(0)
    error, result = checked(*arrays)
    if not row.moves_data or row.name.startswith("add"):
        assert np.isnan(result).any() and "nan generated by primitive" in error.get()


@rows(lambda row: row.name in ("snake", "geglu", "add", "stack", "gather", "linear_glu"))
def test_jet_takes_the_formula(row, subject):
    def f(x):
        return row.function(x, *subject.arrays[1:], implementation="xla")

    x, dx = subject.arrays[0], subject.tangents[0]
    assert_close(jet.jet(f, [x], [[dx]])[1][0], jax.jvp(f, [x], [dx])[1])


@rows()
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_an_eager_call_is_one_program_that_is_traced_once(
    row, subject, rng, implementation, cold_caches
):
    events = []

    def listen(event, *_, **__):
        events.append(event.rpartition("/")[2])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        row.function(*subject.arrays, implementation=implementation)
        assert events.count("backend_compile_duration") == 1
        events.clear()
        row.function(*(o.sample(rng) for o in row.operands), implementation=implementation)
        assert events == []
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_options_that_compare_equal_are_told_apart():
    x, index = jnp.ones(1), jnp.array([5])
    for fill in (0.0, -0.0, np.nan, np.float32(2), np.array(3.0), jnp.array(4.0)):
        assert_same_bits(jaxkern.gather(x, index, 0, fill_value=fill), np.float32([fill]))
    for fill in (complex(1, 0.0), complex(1, -0.0)):
        assert_same_bits(jaxkern.gather(x + 0j, index, 0, fill_value=fill), np.complex64([fill]))
    jaxkern.glu(jnp.ones(2), gate_first=True)
    with pytest.raises(TypeError, match="gate_first must be True or False"):
        jaxkern.glu(jnp.ones(2), gate_first=1)


def test_a_filter_that_is_changed_in_place_takes_effect():
    taps, x = np.float32([1, 0]), jnp.zeros((3, 1)).at[:].set(jnp.pi)
    f = partial(jaxkern.anti_alias_snake, x, 1.0, down_filter=taps)
    before = f()
    taps *= 2
    assert_close(f(), 2 * before)
