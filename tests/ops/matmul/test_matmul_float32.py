"""float32 products on a GPU: TF32 by default, and at "highest" as accurate as cuBLAS without it."""

from functools import partial

import jax
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import linear_glu, matmul, matmul_shared
from support import PRODUCT_SIZES, assert_close, is_hopper, normal, wide

pytestmark = pytest.mark.gpu
torch = reference.torch
exact = partial(matmul, precision="highest", implementation="ffi")


def on_cuda(f, arrays, cotangent, dtype):
    """torch's value and gradients."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch, for cuBLAS")
    assert torch.get_float32_matmul_precision() == "highest"
    *tensors, g = (torch.from_numpy(x).to("cuda", dtype) for x in (*arrays, cotangent))
    with torch.autograd.set_multithreading_enabled(False):  # its thread has no CUDA context
        y, pull = torch.func.vjp(f, *tensors)
        return [tensor.cpu().numpy() for tensor in (y, *pull(g))]


def assert_as_accurate_as_cublas(ours, theirs, arrays, cotangent, record_property):
    @jax.jit
    def run(*arrays):
        y, pull = jax.vjp(ours, *arrays)
        return y, *pull(cotangent)

    expected, cublas = (on_cuda(theirs, arrays, cotangent, t) for t in (torch.double, torch.float))
    ratios = [
        np.linalg.norm(wide(a) - e) / np.linalg.norm(c - e)
        for a, c, e in zip(run(*arrays), cublas, expected, strict=True)
    ]
    record_property("error over cuBLAS's", np.round(ratios, 2).tolist())
    assert max(ratios) <= 1.5


@pytest.mark.parametrize("signs", ["mixed", "positive"])
@pytest.mark.parametrize("side", [1024, 4096])
@pytest.mark.parametrize("epilogue", ["none", *reference.ACTIVATIONS, "gated"])
def test_highest_precision(rng, record_property, epilogue, side, signs):
    if side > 1024 and not is_hopper():
        pytest.skip(
            "the portable kernel's large tile sums in order, where cuBLAS may split the sum"
        )
    square = (side, side)
    columns = 2 * side if epilogue == "gated" else side
    a, b, bias, g = (normal(rng, s) for s in (square, (side, columns), columns, square))
    if signs == "positive":
        a, b, g = abs(a), abs(b) * side**-0.5, abs(g)
    if epilogue in ("relu", "leaky_relu"):  # within rounding of 0, the slope is arbitrary
        bias = 8 * np.sign(bias)

    def ours(a, b):
        if epilogue == "gated":
            return linear_glu(a, b, bias=bias, activation="silu", **exact.keywords)
        return exact(a, b) if epilogue == "none" else exact(a, b, bias=bias, activation=epilogue)

    def theirs(a, b):
        if epilogue == "none":
            return a @ b
        z = a @ b + torch.from_numpy(bias).to(a)
        gated = partial(reference.glu, activation="silu")
        return reference.ACTIVATIONS.get(epilogue, gated)(z)

    assert_as_accurate_as_cublas(ours, theirs, [a, b * side**-0.5], g, record_property)


def test_matmul_shared(rng, record_property):
    x, g = normal(rng, (2, 512, 512))
    ours, theirs = lambda x: matmul_shared(x, x), lambda x: x @ x
    assert_as_accurate_as_cublas(ours, theirs, [x], g, record_property)


def test_highest_precision_over_the_whole_range(rng):
    """Each term's factors are up to 10^68 apart, and each of the sum's terms matters."""
    scales = np.float32(10) ** rng.integers(-34, 35, 1000).astype(np.float32)
    a, b = normal(rng, (200, 1000)) * scales, normal(rng, (1000, 136)) / scales[:, None]
    y, expected = exact(a, b), wide(a) @ wide(b)
    assert np.linalg.norm(y - expected) <= 1.5 * np.linalg.norm(a @ b - expected)
    if is_hopper():  # whose split operands are more accurate than a float32 sum, at 4e-7
        assert_close(y, expected, 3e-7)


def test_highest_precision_on_infinite_and_largest_inputs(rng):
    largest = np.finfo(np.float32).max
    a, b = normal(rng, (70, 600)), normal(rng, (600, 40), scale=0.1)
    a[0, 5], a[1, 5], a[2, 7], a[3, 9] = np.inf, -np.inf, largest, -largest
    a[4, 5], a[4, 500] = np.inf, -np.inf
    a[5, 0] = np.uint32(0x7F800001).view(np.float32)  # a NaN in the bits that TF32 drops
    b[5, :2], b[7, :2] = (0, 1), (0, 1)
    with np.errstate(invalid="ignore"):
        expected = (wide(a)[:, :, None] * wide(b)).sum(1)
    np.testing.assert_allclose(exact(a, b), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("order", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("size", PRODUCT_SIZES, ids=str)
def test_the_default_rounds_operands_to_tf32_at_most(rng, order, size):
    """Rounding both operands gives an error of 2.9e-4. Truncating them would give 7.7e-4."""
    m, k, n = size
    a, b, bias = normal(rng, (2, m, k)), normal(rng, (k, n)), normal(rng, n)
    stored = [x.mT.copy() if o == "t" else x for x, o in zip((a, b), order, strict=True)]

    def f(*arrays):
        a, b = (x.mT if o == "t" else x for x, o in zip(arrays, order, strict=True))
        return matmul(a, b, bias=bias, activation="relu", implementation="ffi")

    y, expected = jax.jit(f)(*stored), np.maximum(wide(a) @ wide(b) + bias, 0)
    assert_close(y, expected, 1e-3)
    assert np.linalg.norm(y - expected) <= 3.5e-4 * np.linalg.norm(expected)
