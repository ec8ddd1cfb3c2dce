"""Every kernel, in every pass, on long axes and on huge arrays. Memory grows with the size."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from op_table import stacking, taking
from support import PLATFORM, TF32, assert_close, assert_same_bits, kernels_in, normal

LONG = 70_000  # past 65,535, the most that a grid has along y and z


@dataclass(frozen=True)
class Op:
    """Its operands have the axes b, t and c. In a name, "2" doubles c, and "1" and "3" are sizes.

    An operand that starts with "i" is integers up to the size of t.
    """

    function: object
    operands: str
    is_product: bool = False
    tolerance: float = 2e-5

    def sample(self, rng, dtype, **sizes):
        sizes |= {"1": 1, "2": 2 * sizes["c"], "3": 3}

        def one(name):
            shape = [sizes[axis] for axis in name.removeprefix("i")]
            if name.startswith("i"):
                return rng.integers(sizes["t"], size=shape, dtype=np.int32)
            scale = sizes["t"] ** -0.25 if self.is_product else 0.5
            return normal(rng, shape, dtype, scale)

        return list(map(one, self.operands.split()))

    def passes(self, implementation="ffi"):
        """The value, the JVP and the gradients."""

        def run(*arrays):
            floats = {n: a for n, a in enumerate(arrays) if a.dtype != np.int32}

            def f(floats):
                merged = (floats.get(n, a) for n, a in enumerate(arrays))
                return self.function(*merged, implementation=implementation)

            value, pull = jax.vjp(f, floats)
            return value, jax.jvp(f, [floats], [floats])[1], *pull(value)[0].values()

        return run


anti_alias, snake = (partial(f, log_scale=True) for f in (jaxkern.anti_alias_snake, jaxkern.snake))
gated = partial(taking, "bias", op=jaxkern.linear_glu, activation="silu")
OPS = {
    "anti_alias_snake": Op(anti_alias, "btc c c"),
    "anti_alias_snake channels first": Op(partial(anti_alias, channel_axis=-2), "bct c c"),
    "anti_alias_snake general": Op(taking("lengths", op=anti_alias, up_ratio=1), "btc c ib"),
    "snake": Op(snake, "btc c c"),
    "snake channels first": Op(partial(snake, channel_axis=-2), "bct c c"),
    "glu": Op(jaxkern.geglu, "bt2"),
    "add": Op(jaxkern.add, "btc b1c"),
    "stack": Op(stacking(1), "btc btc"),
    "stack last": Op(stacking(-1), "btc btc"),
    "stack converting": Op(stacking(2, dtype="float16"), "btc", tolerance=1e-3),
    "gather rows": Op(partial(jaxkern.take_along_axis, axis=1), "btc ibt1"),
    "gather elements": Op(partial(jaxkern.gather, axis=1), "btc ibtc"),
    "linear_glu": Op(gated(precision="highest"), "bt t2 2", True),
    "matmul batched": Op(partial(jaxkern.matmul, precision="highest"), "b1t btc", True),
    "matmul_shared": Op(jaxkern.matmul_shared, "bt tc", True),
    "conv1d": Op(taking("bias", op=jaxkern.conv1d, dilation=2), "btc 3c3 3", True, TF32),
    "conv1d depthwise": Op(
        lambda x, w, **kw: jaxkern.conv1d(x, w, groups=x.shape[2], **kw), "btc 31c", True
    ),
    "conv_transpose1d": Op(
        taking("bias", op=jaxkern.conv_transpose1d, stride=2), "bt3 33c c", True, TF32
    ),
}


def get_op(name):
    if OPS[name].is_product and PLATFORM != "cuda":
        pytest.skip("needs a CUDA GPU, and JAX found none")
    return OPS[name]


@pytest.mark.parametrize("axis", "btc")
@pytest.mark.parametrize("name", OPS)
def test_a_long_axis(rng, name, axis):
    op = get_op(name)
    arrays = op.sample(rng, "float32", **{"b": 2, "t": 3, "c": 2, axis: LONG})
    results = jax.jit(op.passes())(*arrays)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
        expected = jax.jit(op.passes("xla"))(*wide)
    assert_close(results, expected, op.tolerance)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stack_of_5000_arrays(rng, axis):
    parts = normal(rng, (5000, 3))
    y, pull = jax.vjp(jax.jit(stacking(axis, implementation="ffi")), *parts)
    assert_same_bits([y, np.stack(pull(y))], [np.stack(parts, axis), parts])


@pytest.mark.parametrize("axis", "btc")
@pytest.mark.parametrize("name", OPS)
def test_ten_times_the_size_takes_about_ten_times_the_memory(rng, name, axis):
    def peak_bytes(size):
        sizes = {"b": 4, "t": 2048, "c": 8}
        arrays = op.sample(rng, "float32", **{**sizes, axis: size * sizes[axis]})
        memory = jax.jit(op.passes()).lower(*arrays).compile().memory_analysis()
        return (
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )

    op = get_op(name)
    assert peak_bytes(20) <= 11 * peak_bytes(2)


def repeated(x, times, axis=0):
    return jnp.tile(x, [times if a == axis else 1 for a in range(x.ndim)])


@pytest.mark.huge
@pytest.mark.parametrize(
    ("name", "dtype", "t", "c"),
    [(name, "bfloat16", 1032, 1032 if "matmul_s" in name else 8) for name in OPS]
    + [("linear_glu", "bfloat16", 8, 1032), ("linear_glu", "float32", 1032, 8)],
)
def test_past_two_billion_elements(rng, name, dtype, t, c):
    """A repeated batch repeats its results, and multiplies the gradients of what it shares."""
    op = OPS[name]
    arrays = op.sample(rng, dtype, b=8, t=t, c=c)
    has_batch = ["b" in operand for operand in op.operands.split()]
    small = jax.jit(op.passes())(*arrays)
    times = 2**31 // max(a.size for a in (small[0], arrays[0], arrays[-1]) if len(a) == 8) + 2

    @jax.jit
    def errors(arrays, small):
        def error(big, small):
            big, small = (a.astype(jnp.float32) for a in (big, small))
            big = big / times if big.shape == small.shape else big.reshape(times, *small.shape)
            return jnp.nan_to_num(abs(big - small), nan=jnp.inf).max() / abs(small).max()

        big = [repeated(a, times) if flag else a for a, flag in zip(arrays, has_batch, strict=True)]
        return jnp.stack(list(map(error, op.passes()(*big), small)))

    assert (errors(arrays, small) <= 2**-6).all()


@pytest.mark.huge
@pytest.mark.parametrize(("shape", "channel_axis"), [((-1, 192), -1), ((-1, 1), -1)])
def test_a_signal_of_two_billion_samples(rng, shape, channel_axis):
    """A periodic signal must give, near its end, what it gives in a short one."""
    period = jnp.asarray(normal(rng, 1536 * 64, "bfloat16")).reshape(shape)

    @partial(jax.jit, static_argnums=1)
    def ending(period, repeats):
        x = repeated(period, repeats)
        y, pull = jax.vjp(lambda x: jaxkern.anti_alias_snake(x, 1.0, channel_axis=channel_axis), x)
        return y[-len(period) :], pull(x)[0][-len(period) :]

    assert_same_bits(ending(period, 2**31 // period.size + 2), ending(period, 2))


@pytest.mark.huge
@pytest.mark.parametrize("groups", [1, 3, 192])
def test_a_convolution_of_two_billion_samples(rng, groups):
    """Small integers, whose sums are exact in any order."""
    period, kernel = (
        jnp.asarray(rng.integers(-2, 3, shape), "bfloat16")
        for shape in [(1536, 192), (3, 192 // groups, 192)]
    )

    @partial(jax.jit, static_argnums=1)
    def ending(period, repeats):
        x = repeated(period, repeats)
        y, pull = jax.vjp(
            partial(jaxkern.conv1d, kernel=kernel, dilation=9, groups=groups, implementation="ffi"),
            x,
        )
        return y[-len(period) :], pull(x)[0][-len(period) :]

    assert_same_bits(ending(period, 2**31 // period.size + 2), ending(period, 2))


@pytest.mark.huge
@pytest.mark.parametrize(("anti_alias", "channels"), [(False, 192), (True, 48), (True, 192)])
def test_a_snake_and_a_convolution_of_two_billion_samples(rng, anti_alias, channels):
    period = normal(rng, (1536, channels), "bfloat16")
    kernel = normal(rng, (3, channels, channels), "bfloat16", channels**-0.5)

    @partial(jax.jit, static_argnums=1)
    def ending(period, repeats):
        x = repeated(period, repeats)
        y = jaxkern.snake_conv1d(x, 1.0, None, kernel, anti_alias=anti_alias, residual=x)
        return y[-len(period) :]

    assert_close(ending(period, 2**31 // period.size + 2), ending(period, 2), 2**-7)


@pytest.mark.huge
def test_spectra_of_two_billion_samples(rng):
    @partial(jax.jit, static_argnums=1)
    def last(clip, clips):
        x = repeated(clip, clips)
        y, pull = jax.vjp(partial(jaxkern.spectrogram, n_fft=1024, hop=480), x)
        return y[-1], pull(y)[0][-1], jaxkern.istft(jaxkern.stft(x, 400, 300), 400, 300)[-1]

    clip = jnp.asarray(normal(rng, (1, 2**20)))
    assert_close(last(clip, 2**11 + 1), last(clip, 1))


@pytest.mark.huge
def test_the_last_of_74900_gated_rows(rng):
    row = normal(rng, (1, 28672), "bfloat16")

    @partial(jax.jit, static_argnums=1)
    def last(row, rows):
        y, pull = jax.vjp(jaxkern.geglu, jnp.pad(row, [(rows - 1, 0), (0, 0)]))
        return y[-1], pull(y)[0][-1]

    assert_same_bits(last(row, 74_900), last(row, 1))


@pytest.mark.huge
def test_indices_past_two_billion(x64):
    def pick(x):
        return jaxkern.gather(x, jnp.array([2**31 + 1, -1, -1]), 0, implementation="ffi")

    def run(tail):
        y, pull = jax.vjp(pick, jnp.pad(tail, (2**31, 0)))
        return y, pull(y)[0][-3:]

    compiled = jax.jit(run).lower(tail := jnp.array([1, 2, 3], "bfloat16")).compile()
    assert kernels_in(compiled) == {"gather", "scatter_add"}
    assert [a.tolist() for a in compiled(tail)] == [[2, 3, 3], [0, 2, 6]]
