"""A row of the op table with inputs, and the programs that several tests make of it."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import naive
from jaxkern._core.library import BINARIES
from support import jit_reference, kernels_in, lower_for, normal, stream


class Subject:
    """A row with inputs. A transform maps a function of the floating-point ones to another."""

    def __init__(self, row, rng):
        self.row = row
        self.arrays = [operand.sample(rng) for operand in row.operands]
        self.is_float = [operand.high is None for operand in row.operands]
        self.floats = list(itertools.compress(self.arrays, self.is_float))
        rng = stream(row.name)  # these become constants, and equal programs are compiled once
        self.tangents = [normal(rng, array.shape) for array in self.floats]
        result = jax.eval_shape(partial(row.function, implementation="xla"), *self.arrays)
        self.cotangent = normal(rng, result.shape)

    def close_over(self, op, arrays):
        """`op` as a function of a list of its floating-point operands."""

        def f(floats):
            floats = iter(floats)
            pairs = zip(self.is_float, arrays, strict=True)
            return op(*(next(floats) if is_float else array for is_float, array in pairs))

        return f

    def on_floats(self, transform):
        def build(op):
            return lambda *arrays: transform(self.close_over(op, arrays))(
                list(itertools.compress(arrays, self.is_float))
            )

        return build

    def loss(self, f):
        return lambda floats: jnp.sum(jnp.sin(f(floats)) * self.cotangent)

    def value_and_gradient(self, f):
        """Every element of the value, where the loss alone could cancel to nearly nothing."""
        return with_value(lambda f: jax.grad(self.loss(f)))(f)

    def check(self, build, passes, arrays=None, mesh=None, without=()):
        """Checks `build(op)(*arrays)`, which must run the kernels of `passes` and no others."""
        arrays = self.arrays if arrays is None else arrays

        def using(implementation):
            return build(partial(self.row.function, implementation=implementation))

        implementation, kernels = self.route(passes, mesh)
        compiled = jax.jit(using(implementation)).lower(*arrays).compile()
        self.row.assert_close(compiled(*arrays), jit_reference(using("xla"))(*arrays))
        self.assert_route(kernels_in(compiled), kernels - set(without))
        self.assert_cuda_route(build, passes, arrays, mesh, without)
        return compiled

    def route(self, passes, mesh):
        return self.row.route(passes, "cuda" if on_gpu(mesh) or naive.IN_USE.value else "cpu", mesh)

    def assert_route(self, actual, expected):
        optional = self.row.fused - expected  # a derivative's program may also have a plain call
        assert actual - optional == expected

    def assert_cuda_route(self, build, passes, arrays, mesh, without=()):
        """Where the two routes differ, a CPU runs both. Elsewhere a lowering shows the GPU's."""
        is_run = on_gpu(mesh) or ("cpu" in self.row.formula_on and not mesh)
        if BINARIES["cuda"].kernels and not is_run:
            implementation, kernels = self.row.route(passes, "cuda", mesh)
            f = build(partial(self.row.function, implementation=implementation))
            self.assert_route(kernels_in(lower_for("cuda", f, *arrays)), kernels - set(without))


def on_gpu(mesh):
    return (mesh_devices() if mesh else jax.devices())[0].platform == "gpu"


def with_value(transform):
    return lambda f: lambda floats: (f(floats), transform(f)(floats))


def mesh_devices():
    return jax.devices()[:4] if len(jax.devices()) >= 4 else jax.devices("cpu")


def batch_mesh(axis_type):
    return jax.make_mesh((4,), ("batch",), (axis_type,), devices=mesh_devices())


def shard(row, arrays, mesh):
    specs = [jax.P() if operand.shared else jax.P("batch") for operand in row.operands]
    return jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs]), tuple(specs)


def every_pass(row, implementation):
    """A function of the operands whose program calls all three of the row's kernels."""
    f = partial(row.function, implementation=implementation)

    def run(*arrays):
        tangents = [np.zeros(a.shape, jax.float0) if a.dtype == np.int32 else a for a in arrays]
        return value_and_gradients(f, row)(*arrays), jax.jvp(f, arrays, tuple(tangents))[1]

    return run


def stored_arrays(row):
    rng = np.random.default_rng(0)
    return [operand.sample(rng) for operand in row.operands]


def value_and_gradients(f, row):
    floats = [n for n, operand in enumerate(row.operands) if operand.high is None]
    gradient = jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), floats)
    return jax.jit(lambda *arrays: (f(*arrays), gradient(*arrays)))
