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
from jaxkern.extend import check_op, transforms
from op_table import ROWS
from subject import Subject, batch_mesh, mesh_devices, shard, with_value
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

# These combine passes whose formulas the other tests lower. A row with a naive kernel runs them on
# that alone, which is the stricter route.
COMBINED = re.compile(
    "jacfwd|jacrev|hessian|linearize|grad of jvp|one array at a time|scan|checkpoint|check_vma"
)


@pytest.fixture(params=SETTINGS)
def row(request):
    row, setting = SETTINGS[request.param]
    if f"{request.param} naive" in SETTINGS and COMBINED.search(request.node.name):
        pytest.skip("runs on this row's naive kernel")
    with setting():
        yield row


@pytest.fixture
def subject(row, rng):
    return Subject(row, rng)


ALL_PASSES = "forward tangent cotangent"
# The checks of `check_op`, with the passes whose kernels each must run. Later tests are stricter
# than those that are left out.
CHECKS = {
    "eager": "",
    "independent axes": "",
    "jit": "forward",
    "jvp": "forward tangent",
    "grad": "forward cotangent",
    "one array at a time": ALL_PASSES,
    "linearize": ALL_PASSES,
    "grad of jvp": ALL_PASSES,
    "grad of grad": ALL_PASSES,
    "vmap of grad": "forward cotangent",
    "scan": "forward cotangent",
    "checkpoint": "forward cotangent",
    "shard_map": "forward cotangent",
    "shard_map without check_vma": "forward cotangent",
}


@pytest.mark.parametrize("name", CHECKS)
def test_check_op(name, row, subject):
    passes, mesh = CHECKS[name], "manual" if "shard_map" in name else None
    implementation, kernels = subject.route(passes, mesh)
    step = -1 if row.operands[0].shared else 1  # `check_op` takes the batch from the first array
    arrays = subject.arrays[::step]
    weights = [index for index, operand in enumerate(row.operands[::step]) if operand.shared]

    def ordered(op):
        return lambda *arrays, **options: op(*arrays[::step], **options)

    with jax.default_device(mesh_devices()[0] if mesh else None):
        calls = check_op(
            ordered(row.function), arrays, {"implementation": implementation}, weights=weights,
            tolerance=row.tolerance, checks=[name],
        )  # fmt: skip
        if passes:
            subject.assert_route({call[len("jaxkern_") : -3] for call in calls[name]}, kernels)
            formula = partial(ordered(row.function), implementation="xla")
            program = transforms.PROGRAMS[name](transforms.Subject(formula, arrays, weights))
            with jax.set_mesh(program.mesh):
                subject.assert_cuda_route(
                    lambda op: partial(program.run, ordered(op)), passes, program.arrays, mesh
                )


def test_unused_gradients_are_dropped(subject):
    def transform(f):
        return lambda floats: jax.grad(subject.loss(f))(floats)[0]

    subject.check(
        subject.on_floats(transform), "forward cotangent", without=["conv1d_weight_gradient"]
    )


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


def covering_pairs(choices):
    """Few combinations, in which every two operands have every two of their choices."""

    def pairs(combination):
        return set(itertools.combinations(enumerate(combination), min(2, len(choices))))

    candidates = [c for c in itertools.product(*choices) if any(axis is not None for axis in c)]
    missing = set().union(*map(pairs, candidates))
    while missing:
        yield (best := max(candidates, key=lambda c: len(pairs(c) & missing)))
        missing -= pairs(best)


def test_vmap_over_every_pair_of_axes(row, subject, rng):
    combinations = list(covering_pairs([[None, 0, len(each.shape)] for each in row.operands]))
    stacked = [operand.sample(rng, 2) for operand in row.operands]

    def build(op):
        def one(axes, arrays):
            pairs = zip(arrays, axes, strict=True)
            placed = [a[0] if axis is None else jnp.moveaxis(a, 0, axis) for a, axis in pairs]
            return jax.vmap(op, axes)(*placed)

        return lambda *arrays: [one(axes, arrays) for axes in combinations]

    subject.check(build, "forward", stacked)


def test_vmap_over_nothing(row, rng):
    arrays = [operand.sample(rng, 0) for operand in row.operands]
    assert jax.vmap(row.function)(*arrays).shape[0] == 0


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
def test_only_one_operand_is_sharded(kind, row, subject):
    if (kind, row.name) == ("explicit", "matmul_batched"):
        pytest.skip("jnp.matmul's rules refuse batch axes that are sharded differently")
    mesh = batch_mesh(AxisType[kind.capitalize()])
    build = subject.on_floats(subject.value_and_gradient)
    expected = jit_reference(build(partial(row.function, implementation="xla")))(*subject.arrays)
    with jax.set_mesh(mesh):
        arrays, first = list(subject.arrays), [each.shared for each in row.operands].index(False)
        arrays[first] = jax.device_put(arrays[first], jax.P("batch"))
        row.assert_close(jax.jit(build(row.function))(*arrays), expected)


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
