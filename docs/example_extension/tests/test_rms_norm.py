import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.extend import check_op
from rms_norm import rms_norm

BOTH = {"rms_norm_forward_v1", "rms_norm_backward_v1"}


def arrays(shape, dtype="float32", weight_dtype="float32"):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal(shape), rng.standard_normal(shape[-1])
    return jnp.asarray(x, dtype), jnp.asarray(weight, weight_dtype)


def test_it_is_rms_norm():
    x, weight = (np.float64(array) for array in arrays((5, 300)))
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 2) * weight
    y = rms_norm(np.float32(x), np.float32(weight), epsilon=2, implementation="ffi")
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_it_keeps_its_kernels_under_every_transform():
    calls = check_op(rms_norm, arrays((4, 35, 301)), {"epsilon": 0.1})
    assert calls["vmap"] == {"rms_norm_forward_v1"}
    assert calls["grad"] == calls["shard_map"] == calls["Explicit mesh"] == BOTH
    assert calls["Auto mesh"] == BOTH


@pytest.mark.parametrize("dtypes", [("bfloat16", "bfloat16"), ("float16", "float32")], ids=str)
def test_16_bit_types(dtypes):
    calls = check_op(rms_norm, arrays((68, 40), *dtypes), checks=["grad", "Explicit mesh"])
    assert calls["Explicit mesh"] == BOTH


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)], ids=str)
def test_empty_arrays(shape):
    loss = jax.grad(lambda *xs: rms_norm(*xs, implementation="ffi").sum(), (0, 1))
    for gradient, array in zip(loss(*arrays(shape)), arrays(shape), strict=True):
        np.testing.assert_array_equal(gradient, jnp.zeros_like(array))


def test_a_weight_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        rms_norm(jnp.ones((2, 8)), jnp.ones(4))
