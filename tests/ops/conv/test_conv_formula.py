"""Each form of the convolutions' formula, against torch in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from convolutions import formulas_of_a_gpu, layer, random_layer
from jaxkern import conv1d, matmul
from support import PLATFORM, assert_close, assert_same_bits, lower_for

LAYERS = {
    "plain": layer(2, 37, 72, 5, 7),
    "dilated": layer(2, 37, 72, 8, 3, dilation=5, residual=True),
    "by phases": layer(2, 37, 72, 8, 7, dilation=5, residual=True, activation="silu"),
    "by uneven phases": layer(2, 40, 72, 8, 4, dilation=15),
    "dilated past the end": layer(2, 5, 72, 8, 3, dilation=100),
    "in pairs": layer(2, 37, 64, 3, 2, padding="VALID"),
    "in fours": layer(2, 40, 48, 48, 11, dilation=5, residual=True),
    "in eights": layer(2, 1, 24, 1, 7, dilation=2, padding="CAUSAL"),
    "strided": layer(2, 37, 6, 3, 4, stride=3),
    "strided and dilated": layer(2, 37, 6, 3, 4, stride=2, dilation=9),
    "upsampled": layer(2, 37, 6, 3, 6, transposed=True, stride=3, padding=1),
    "upsampled with gaps": layer(2, 7, 6, 3, 2, transposed=True, stride=5, padding=-3),
    "in groups": layer(2, 37, 6, 9, 3, groups=3, stride=2),
    "depthwise": layer(2, 37, 6, 6, 7, groups=6, dilation=9),
}
# On a CPU, None is the formula under the primitives' own rules. "xla" is JAX's autodiff of it.
routes = pytest.mark.parametrize("implementation", ["xla"] if PLATFORM == "cuda" else [None, "xla"])


@pytest.fixture
def as_on_a_gpu():
    with formulas_of_a_gpu():
        yield


def precision_for(implementation):
    return {"precision": "highest"} if implementation == "xla" else {}


@routes
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_derivatives(as_on_a_gpu, rng, name, implementation):
    LAYERS[name].check(rng, "float32", implementation, **precision_for(implementation))


@pytest.mark.parametrize("name", ["by phases", "in fours", "upsampled"])
def test_bfloat16(as_on_a_gpu, rng, name):
    LAYERS[name].check(rng, "bfloat16", "xla")


@routes
@pytest.mark.parametrize("seed", range(8))
def test_random_layers(as_on_a_gpu, rng, seed, implementation):
    drawn = random_layer(rng, 60, [1, 5, 24, 72])
    drawn.check(rng, "float32", implementation, **precision_for(implementation))


@pytest.mark.parametrize("argnum", [0, 1], ids=["x", "kernel"])
def test_a_dilated_layer_differentiated_twice_in_one_operand(as_on_a_gpu, rng, argnum):
    dilated = layer(1, 5, 72, 1, 3, dilation=2)
    arrays, _ = dilated.sample(rng)
    torch, f = reference.torch, dilated.function("xla", precision="highest")
    theirs = torch.func.grad(lambda *xs: (dilated.apply(reference, *xs) ** 3).sum(), argnum)
    expected = torch.func.jacrev(theirs, argnum)(*map(reference.tensor, arrays))
    hessian = jax.jit(jax.hessian(lambda *xs: (f(*xs) ** 3).sum(), argnum))(*arrays)
    assert_close(hessian, expected.numpy())


@pytest.mark.parametrize(("platform", "channels"), [("cpu", 24), ("cuda", 192)])
def test_the_platform_that_is_lowered_for_decides_on_folding(rng, platform, channels):
    narrow = layer(1, 64, 24, 24, 7)
    text = lower_for(platform, narrow.function("xla"), *narrow.sample(rng)[0]).as_text()
    assert re.findall(r"stablehlo.convolution.*-> tensor<1x\d+x(\d+)x", text) == [str(channels)]


@pytest.mark.parametrize(("platform", "has_phases"), [("cpu", False), ("cuda", True)])
def test_only_a_gpu_turns_dilation_into_a_second_axis(rng, platform, has_phases):
    operands, g = LAYERS["by phases"].sample(rng)
    f = LAYERS["by phases"].function("xla")
    text = lower_for(platform, lambda *xs: jax.vjp(f, *xs)[1](g), *operands).as_text()
    assert ("[b, 0, 1, f]" in text) == has_phases


@pytest.mark.parametrize("name", ["dilated", "by phases", "upsampled"])
def test_xla_is_given_no_slow_gradient(rng, name):
    """Plain JAX has one with a stride or an upsampled input, and a filter as long as the signal."""
    operands, g = LAYERS[name].sample(rng)
    f = LAYERS[name].function("xla")
    text = lower_for("cuda", lambda *xs: jax.vjp(f, *xs)[1](g), *operands).as_text()
    assert "stablehlo.convolution" in text
    assert set(re.findall(r"(?:stride|lhs_dilate) = \[([^\]]*)\]", text)) <= {"1", "1, 1"}


@pytest.mark.skipif(PLATFORM == "cuda", reason="XLA has no such convolution on a GPU")
@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_other_dtypes(dtype):
    x, kernel = jnp.arange(4).astype(dtype)[:, None], jnp.array([1, 10], dtype)[:, None, None]
    y = conv1d(x, kernel, bias=jnp.array([100]), padding="VALID")
    assert_same_bits(y[:, 0], np.array([110, 121, 132], dtype))


@pytest.mark.parametrize("name", ["bias", "residual"])
@pytest.mark.parametrize(
    ("dtype", "wider"), [("int8", "int32"), ("uint8", "int8"), ("int32", "uint32")]
)
def test_an_integer_addend_that_could_wrap_around(name, dtype, wider):
    x, addend = np.ones((1, 1), dtype), {name: np.ones((1, 1) if name == "residual" else 1, wider)}
    for f, weights in [(conv1d, x[None]), (matmul, x)]:
        with pytest.raises(
            TypeError, match=f"{name} of dtype {wider} cannot be added to .* {dtype}"
        ):
            f(x, weights, **addend)
