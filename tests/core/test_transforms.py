"""Every op under every transform gives what JAX makes of its formula, by the declared route."""

import itertools
import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import naive
from op_table import ROWS
from subject import Subject, batch_mesh, shard, with_value
from support import (
    PLATFORM,
    assert_same_bits,
    jit_reference,
    kernels_in,
    lower_for,
    run_function,
)

pytestmark = pytest.mark.default_flags

SETTINGS = {row.name: (row, nullcontext) for row in ROWS}
if PLATFORM == "cpu":
    SETTINGS |= {f"{r.name} naive": (r, naive.kernels) for r in ROWS if "cpu" in r.formula_on}


@pytest.fixture(params=SETTINGS)
def row(request):
    row, setting = SETTINGS[request.param]
    with setting():
        yield row


@pytest.fixture
def subject(row, rng):
    return Subject(row, rng)


def test_eager(row, subject):
    ours, formula = (
        subject.close_over(partial(row.function, implementation=i), subject.arrays)
        for i in (None, "xla")
    )
    row.assert_close(ours(subject.floats), jit_reference(formula)(subject.floats))
    row.assert_close(
        jax.grad(subject.loss(ours))(subject.floats),
        jit_reference(jax.grad(subject.loss(formula)))(subject.floats),
    )


def test_jit(subject):
    subject.check(lambda op: op, "forward")


def test_jvp(subject):
    def transform(f):
        return lambda floats: jax.jvp(f, [floats], [subject.tangents])

    subject.check(subject.on_floats(transform), "forward tangent")


def test_grad(subject):
    subject.check(subject.on_floats(lambda f: jax.grad(subject.loss(f))), "forward cotangent")


def test_derivatives_in_one_operand_at_a_time(subject):
    def transform(f):
        def run(floats):
            results = []
            for n, tangent in enumerate(subject.tangents):

                def one(value, n=n):
                    return f([*floats[:n], value, *floats[n + 1 :]])

                results += jax.jvp(one, [floats[n]], [tangent])
                results += jax.vjp(one, floats[n])[1](subject.cotangent)
            return results

        return run

    subject.check(subject.on_floats(transform), "forward tangent cotangent")


def test_unused_gradients_are_dropped(subject):
    def transform(f):
        return lambda floats: jax.grad(subject.loss(f))(floats)[0]

    subject.check(
        subject.on_floats(transform), "forward cotangent", without=["conv1d_weight_gradient"]
    )


def test_linearize_and_its_transposes(subject):
    def transform(f):
        def run(floats):
            value, push = jax.linearize(f, floats)
            pull = jax.linear_transpose(push, floats)
            push_again = jax.linear_transpose(pull, subject.cotangent)
            return value, pull(subject.cotangent), push_again((subject.tangents,))

        return run

    subject.check(subject.on_floats(transform), "forward tangent cotangent")


def test_jacfwd(subject):
    subject.check(subject.on_floats(with_value(jax.jacfwd)), "forward tangent")


def test_jacrev(subject):
    subject.check(subject.on_floats(with_value(jax.jacrev)), "forward cotangent")


def test_hessian(subject):
    def transform(f):
        return lambda floats: (
            jax.grad(subject.loss(f))(floats),
            jax.hessian(subject.loss(f))(floats),
        )

    subject.check(subject.on_floats(transform), "forward tangent cotangent")


def test_grad_of_jvp(subject):
    def transform(f):
        return jax.grad(lambda floats: jax.jvp(subject.loss(f), [floats], [floats])[1])

    subject.check(subject.on_floats(transform), "forward tangent cotangent")


def test_grad_of_grad(subject):
    def transform(f):
        return jax.grad(
            lambda floats: sum(jnp.sum(g**2) for g in jax.grad(subject.loss(f))(floats))
        )

    subject.check(subject.on_floats(transform), "forward tangent cotangent")


def test_vmap_over_every_combination_of_axes(row, subject, rng):
    choices = itertools.product(*([None, 0, len(operand.shape)] for operand in row.operands))
    combinations = [axes for axes in choices if any(axis is not None for axis in axes)]
    stacked = [operand.sample(rng, 2) for operand in row.operands]

    def build(op):
        def one(axes, arrays):
            pairs = zip(arrays, axes, strict=True)
            placed = [a[0] if axis is None else jnp.moveaxis(a, 0, axis) for a, axis in pairs]
            return jax.vmap(op, axes)(*placed)

        return lambda *arrays: [one(axes, arrays) for axes in combinations]

    subject.check(build, "forward", stacked)


def test_vmap_of_grad(row, subject, rng):
    gradient = subject.on_floats(lambda f: jax.grad(subject.loss(f)))
    axes = [None if operand.shared else 0 for operand in row.operands]
    arrays = [operand.sample(rng, *([] if operand.shared else [2])) for operand in row.operands]
    subject.check(lambda op: jax.vmap(gradient(op), tuple(axes)), "forward cotangent", arrays)


def test_vmap_over_nothing(row, rng):
    arrays = [operand.sample(rng, 0) for operand in row.operands]
    assert jax.vmap(row.function)(*arrays).shape[0] == 0


def scanned(f):
    def run(floats):
        def step(total, scale):
            return total + f([scale * value for value in floats]), None

        return jax.lax.scan(step, f(floats), jnp.array([0.9, 1.1]))[0]

    return run


@pytest.mark.parametrize("wrap", [scanned, jax.checkpoint])
def test_grad_through(wrap, subject):
    build = subject.on_floats(lambda f: subject.value_and_gradient(wrap(f)))
    subject.check(build, "forward cotangent")


def test_a_pullback_repeats_its_bits_and_leaves_its_inputs(row, subject):
    floats, cotangent = jax.device_put((subject.floats, subject.cotangent))
    _, pull = jax.vjp(subject.close_over(row.function, subject.arrays), floats)
    assert_same_bits(pull(cotangent), pull(cotangent))
    assert_same_bits((floats, cotangent), (subject.floats, subject.cotangent))


def test_other_platforms_get_the_formula(row, subject):
    assert not kernels_in(lower_for("tpu", row.function, *subject.arrays))
    with pytest.raises(NotImplementedError, match="only for CPU and CUDA"):
        lower_for("tpu", partial(row.function, implementation="ffi"), *subject.arrays)


def test_an_unknown_implementation_is_refused(row, subject):
    with pytest.raises(ValueError, match=r"implementation must be one of .*'cuda'"):
        row.function(*subject.arrays, implementation="cuda")


def assert_unsharded_result(subject, build, compiled, arrays):
    unsharded = jit_reference(build(partial(subject.row.function, implementation="xla")))
    subject.row.assert_close(compiled(*arrays), unsharded(*subject.arrays))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_batch_is_not_gathered(kind, row, subject):
    mesh = batch_mesh(AxisType[kind.capitalize()])
    arrays, _ = shard(row, subject.arrays, mesh)
    build = subject.on_floats(subject.value_and_gradient)
    with jax.set_mesh(mesh):
        compiled = subject.check(build, "forward cotangent", arrays, kind)
    assert_unsharded_result(subject, build, compiled, arrays)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_only_the_first_operand_is_sharded(kind, row, subject):
    if (kind, row.name) == ("explicit", "matmul_batched"):
        pytest.skip("jnp.matmul's rules refuse batch axes that are sharded differently")
    mesh = batch_mesh(AxisType[kind.capitalize()])
    build = subject.on_floats(subject.value_and_gradient)
    expected = jit_reference(build(partial(row.function, implementation="xla")))(*subject.arrays)
    with jax.set_mesh(mesh):
        first = jax.device_put(subject.arrays[0], jax.P("batch"))
        row.assert_close(jax.jit(build(row.function))(first, *subject.arrays[1:]), expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_scan_inside_shard_map(check_vma, row, subject):
    mesh = batch_mesh(AxisType.Auto)
    arrays, specs = shard(row, subject.arrays, mesh)
    differentiate = subject.on_floats(subject.value_and_gradient)
    per_shard = partial(
        jax.shard_map, mesh=mesh, in_specs=specs, out_specs=jax.P("batch"), check_vma=check_vma
    )
    scan = subject.on_floats(scanned)
    compiled = subject.check(
        lambda op: differentiate(per_shard(scan(op))), "forward cotangent", arrays, "manual"
    )
    assert_unsharded_result(subject, lambda op: differentiate(scan(op)), compiled, arrays)


def run_in_cuda_graphs(name):
    """Runs in a new process, where the first call of each kernel is the one that is captured."""
    (row,) = [row for row in ROWS if row.name == name]
    rng = np.random.default_rng(0)
    subject = Subject(row, rng)

    def transform(f):
        return lambda floats: (jax.jvp(f, [floats], [floats]), jax.grad(subject.loss(f))(floats))

    build = subject.on_floats(transform)
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    graph = jax.jit(build(partial(row.function, implementation="ffi")), compiler_options=options)
    formula = jax.jit(build(partial(row.function, implementation="xla")))
    alive = []  # so that every replay sees new addresses
    for _ in range(4):
        arrays = jax.device_put([operand.sample(rng) for operand in row.operands])
        alive.append((arrays, graph(*arrays)))
        row.assert_close(alive[-1][1], formula(*arrays))


@pytest.mark.gpu
def test_cuda_graph_capture_and_replay(row):
    process = run_function(
        run_in_cuda_graphs,
        row.name,
        TF_CPP_MIN_LOG_LEVEL="0",
        TF_CPP_VMODULE="command_buffer_thunk=3",
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert "command buffer" in process.stderr
