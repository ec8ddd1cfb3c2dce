"""Every way to shard an op gives the unsharded result, and gathers no more than its formula does.

The batch axis is also covered, with its route, in test_transforms.py.
"""

import math
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxkern
from jaxkern._core.library import Binary
from jaxkern.ops.add import _add
from jaxkern.ops.gather.primitives import gather_p, scatter_add_p
from jaxkern.ops.matmul import primitive as products
from jaxkern.ops.stack.primitives import stack_p, unstack_p
from op_table import Operand, stacking, taking
from support import assert_close, kernels_in, lower_for, needs_cuda_build, run_function


@dataclass(frozen=True)
class Layout:
    """An op, and a shape and a spec for each operand. "8x 4 8y" is [8, 4, 8] as P("x", None, "y").

    Integer operands end in "i". `result` is the result's spec, where shards need no other shard.
    """

    function: object
    operands: list[str]
    result: str | None = None
    may_gather: bool = False

    def sample(self, rng):
        shapes = [tuple(map(int, re.findall(r"\d+", text))) for text in self.operands]
        highs = [8 if text.endswith("i") else None for text in self.operands]
        return [Operand(s, high=high).sample(rng) for s, high in zip(shapes, highs, strict=True)]

    @property
    def specs(self):
        return tuple(map(to_spec, self.operands))


def to_spec(text):
    return jax.P(*(axis or None for axis in re.findall(r"\d+([xy]?)", text)))


def row_parallel(op):
    def f(*arrays, **options):
        is_explicit = jax.typeof(arrays[0]).sharding.mesh.explicit_axes
        return op(*arrays, out_sharding=jax.P("x") if is_explicit else None, **options)

    return f


def accumulating(x, y, out, **options):
    return jaxkern.stack([x, y], out=out, accumulate=True, **options)


snake, first = jaxkern.anti_alias_snake, partial(jaxkern.anti_alias_snake, channel_axis=-2)
gather, take = partial(jaxkern.gather, axis=1), partial(jaxkern.take_along_axis, axis=1)
last_token, two_arrays = taking("lengths", op=jaxkern.last_token), taking("gate", op=jaxkern.geglu)
sigmoid = taking("bias", op=jaxkern.matmul_sigmoid, precision="highest")
residual = taking("residual", op=jaxkern.matmul, precision="highest")
linear_glu = partial(jaxkern.linear_glu, activation="silu", precision="highest")
gated, two_weights = taking("bias", op=linear_glu), taking("w_gate", op=linear_glu)

LAYOUTS = {
    "snake channels": Layout(jaxkern.snake, ["4x 8 4y", "4y", "4y"], "4x 8 4y"),
    "snake time": Layout(jaxkern.snake, ["4x 8y 4", "4"], "4x 8y 4", may_gather=True),
    "anti-alias channels last": Layout(snake, ["4x 8 4y", "4y", "4y"], "4x 8 4y"),
    "anti-alias channels first": Layout(first, ["4x 4y 8", "4y"], "4x 4y 8"),
    "anti-alias lengths": Layout(taking("lengths", op=snake), ["4x 8 4y", "4y", "4xi"], "4x 8 4y"),
    "anti-alias time": Layout(snake, ["4x 16y 4", "4"], may_gather=True),
    "anti-alias time and ratios": Layout(
        partial(snake, down_ratio=3), ["4x 16y 4", "4"], may_gather=True
    ),
    "glu sequence": Layout(jaxkern.geglu, ["4x 4y 8"], "4x 4y 4"),
    "glu packed columns": Layout(jaxkern.geglu, ["4x 16y"]),
    "glu separate columns": Layout(two_arrays, ["4x 8y", "4x 8y"], "4x 8y"),
    "add": Layout(jaxkern.add, ["4x 8y", "4x 8y"], "4x 8y"),
    "add broadcast": Layout(jaxkern.add, ["4x 8y", "8y"], "4x 8y"),
    "add outer": Layout(jaxkern.add, ["4x 1", "1 8y"], "4x 8y"),
    "stack first": Layout(stacking(0), ["4x 8y", "4x 8y"], "2 4x 8y"),
    "stack last": Layout(stacking(-1), ["4x 8y", "4x 8y"], "4x 8y 2"),
    "stack accumulate": Layout(accumulating, ["4x 8y", "4x 8y", "2 4x 8y"], "2 4x 8y"),
    "stack accumulate along the stack": Layout(accumulating, ["4x 8", "4x 8", "2y 4x 8"]),
    "gather columns": Layout(gather, ["4x 8 4y", "4x 6 4yi"], "4x 6 4y"),
    "gather picks": Layout(gather, ["4x 8 4", "4x 6y 4i"]),
    "gather table": Layout(gather, ["4x 8y 4", "4x 6 4i"]),
    "take columns": Layout(take, ["4x 8 4y", "4x 6 1i"], "4x 6 4y"),
    "take from a shared table": Layout(take, ["1 8 4y", "4x 6 1i"], "4x 6 4y"),
    "take embeddings": Layout(partial(jaxkern.take, axis=0), ["8 4y", "4x 6i"], "4x 6 4y"),
    "last token columns": Layout(last_token, ["4x 8 4y", "4xi"], "4x 4y"),
    "last token sequence": Layout(last_token, ["4x 8y 4", "4xi"]),
    "matmul data parallel": Layout(sigmoid, ["4x 4y 8", "8 4", "4"], "4x 4y 4"),
    "matmul column parallel": Layout(sigmoid, ["4x 8", "8 4y", "4y"], "4x 4y"),
    "matmul residual": Layout(residual, ["4x 8", "8 4y", "4x 4y"], "4x 4y"),
    "matmul residual row parallel": Layout(row_parallel(residual), ["4x 8y", "8y 4", "4x 4"]),
    "matmul row parallel": Layout(row_parallel(sigmoid), ["4x 8y", "8y 4", "4"]),
    "matmul sharded weights": Layout(sigmoid, ["4x 8", "8x 4", "4"]),
    "matmul_shared column parallel": Layout(jaxkern.matmul_shared, ["4x 8", "8 4y"], "4x 4y"),
    "matmul_shared row parallel": Layout(row_parallel(jaxkern.matmul_shared), ["4x 8y", "8y 4"]),
    "linear_glu data parallel": Layout(gated, ["4x 4y 8", "8 8", "8"], "4x 4y 4"),
    "linear_glu column parallel": Layout(two_weights, ["4x 8", "8 4y", "8 4y"], "4x 4y"),
    "linear_glu packed columns": Layout(gated, ["4x 8", "8 16y", "16y"]),
    "linear_glu row parallel": Layout(row_parallel(gated), ["4x 8y", "8y 8", "8"]),
}
SETTINGS = [
    (name, kind)
    for name, layout in LAYOUTS.items()
    for kind in ("auto", "explicit", "manual")
    if kind != "manual" or layout.result
]
INDEPENDENT = [(name, kind) for name, kind in SETTINGS if kind != "auto" and LAYOUTS[name].result]


FAVOURED = jax.make_user_context(False)  # so that JAX's caches tell the two kinds of program apart
MOVING = [name for name in LAYOUTS if name.startswith(("add", "stack", "gather", "take", "last"))]


@contextmanager
def kernels_pay():
    """None then takes a kernel whatever the sizes and the device, unless the sharding forbids."""
    with ExitStack() as stack:
        for owner, rule in [
            (products, "kernel_pays"),
            (Binary, "runs_sm90"),
            *((kernel, "_pays") for kernel in (_add, stack_p, unstack_p, gather_p, scatter_add_p)),
        ]:
            stack.enter_context(mock.patch.object(owner, rule, lambda *_, **__: True))
        with FAVOURED(True):
            yield


def make_mesh(kind, devices):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    return jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)


@contextmanager
def on_four_cpus(layout, kind, arrays):
    """Enters a mesh of that kind, and gives the arrays as the layout shards them."""
    with jax.set_mesh(make_mesh(kind, jax.devices("cpu"))):
        yield jax.device_put(arrays, list(layout.specs))


def program(layout, kind, implementation):
    """The value, and the gradients of a loss."""
    op = partial(layout.function, implementation=implementation)
    if kind == "manual":
        op = jax.shard_map(op, in_specs=layout.specs, out_specs=to_spec(layout.result))
    floats = [n for n, text in enumerate(layout.operands) if not text.endswith("i")]
    gradient = jax.grad(lambda *arrays: jnp.sin(op(*arrays)).sum(), floats)
    return jax.jit(lambda *arrays: (op(*arrays), gradient(*arrays)))


@cache
def unsharded(name):
    return program(LAYOUTS[name], None, "xla")


def gathered_elements(compiled):
    shapes = re.findall(r"\[([\d,]+)\]\S*\)? all-gather(?:-start)?\(", compiled.as_text())
    return sum(math.prod(map(int, shape.split(","))) for shape in shapes)


def check_gathers(layout, kind, arrays, implementation=None):
    ours, formula = (
        program(layout, kind, i).lower(*arrays).compile() for i in (implementation, "xla")
    )
    assert layout.may_gather or gathered_elements(ours) <= gathered_elements(formula)
    return ours


@pytest.mark.parametrize(("name", "kind"), SETTINGS)
@pytest.mark.halved
def test_on_four_cpus(rng, name, kind):
    layout = LAYOUTS[name]
    arrays = layout.sample(rng)
    expected = unsharded(name)(*arrays)
    with on_four_cpus(layout, kind, arrays) as placed:
        assert_close(check_gathers(layout, kind, placed)(*placed), expected)


@pytest.mark.parametrize(("name", "kind"), [each for each in SETTINGS if each[0] in MOVING])
@pytest.mark.halved
def test_on_four_cpus_by_the_kernels_that_a_gpu_would_take(rng, name, kind):
    with kernels_pay():
        test_on_four_cpus(rng, name, kind)


@needs_cuda_build
@pytest.mark.parametrize(("name", "kind"), INDEPENDENT)
def test_independent_shards_get_kernels_on_cuda(rng, name, kind):
    layout = LAYOUTS[name]
    with kernels_pay(), on_four_cpus(layout, kind, layout.sample(rng)) as placed:
        lowered = lower_for("cuda", program(layout, kind, None), *placed)
    assert kernels_in(lowered)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "name", ["glu sequence", "glu packed columns", "stack first", "gather columns", "gather table"]
)
def test_ffi_keeps_the_kernel_even_if_it_must_gather(rng, name, kind):
    layout = LAYOUTS[name]
    arrays = layout.sample(rng)
    expected = unsharded(name)(*arrays)
    with on_four_cpus(layout, kind, arrays) as placed:
        compiled = program(layout, kind, "ffi").lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    assert len(kernels_in(compiled)) == 2
    assert gathered_elements(compiled) == 0 or not layout.result


def test_the_count_of_gathered_elements():
    with jax.set_mesh(make_mesh("explicit", jax.devices("cpu"))):
        x = jax.device_put(np.ones((4, 8)), jax.P("x"))
        assert (
            gathered_elements(jax.jit(lambda x: jax.reshard(x, jax.P())).lower(x).compile()) == 32
        )


def compile_for_mock_gpus(kind):
    """Runs in a new process, which sees one GPU as four."""
    mesh = make_mesh(kind, jax.devices())
    for name in [name for name, its_kind in SETTINGS if its_kind == kind]:
        layout = LAYOUTS[name]
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))
            for x, spec in zip(layout.sample(np.random.default_rng(0)), layout.specs, strict=True)
        ]
        print(name, flush=True)
        with kernels_pay(), jax.set_mesh(mesh):
            compiled = check_gathers(layout, kind, types)
        assert kernels_in(compiled) or (name, kind) not in INDEPENDENT


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_compiling_for_four_gpus(kind):
    process = run_function(
        compile_for_mock_gpus,
        kind,
        prelude='jax.config.update("jax_mock_gpu_topology", "4x1x1")',
        # The mock has no other hosts to autotune with.
        XLA_FLAGS="--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0",
    )
    assert process.returncode == 0, process.stdout[-500:] + process.stderr[-3000:]
