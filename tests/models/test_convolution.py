"""Each form of the generator's convolutions, against torch."""

import re
from functools import partial

import jax
import pytest
from jax import lax
from jax.sharding import AxisType

import torch_reference as reference
from jaxkern.models.bigvgan.config import Convolution
from jaxkern.models.bigvgan.convolution import convolve
from support import assert_close, derivatives, lower_for, normal

torch = reference.torch

LAYERS = [
    Convolution("plain", 72, 5, 7),
    Convolution("dilated", 72, 72, 3, dilation=5),
    Convolution("by phases", 72, 72, 7, dilation=5),
    Convolution("in pairs", 64, 3, 1),
    Convolution("in fours", 48, 48, 11, dilation=5),
    Convolution("in eights", 24, 1, 7, dilation=2),
    Convolution("doubling", 6, 3, 4, rate=2),
    Convolution("without overlap", 6, 3, 4, rate=4),
    Convolution("one step longer", 6, 3, 6, rate=3),
    Convolution("long overlap", 6, 3, 11, rate=2),
]
layers = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *arrays, cpu, default: default(*arrays))
    with jax.default_matmul_precision("highest"):
        yield


def apply(layer, x, weight, bias, residual=None):
    params = {f"{layer.name}.weight": weight, f"{layer.name}.bias": bias}
    return convolve(layer, params, x, residual)


def operand_shapes(layer, batch, length):
    return [(batch, length, layer.inputs), layer.weight_shape, (layer.outputs,)]


@pytest.mark.parametrize("length", [1, 37, 40])
@layers
def test_values_and_derivatives(rng, layer, length):
    def theirs(x, weight, bias, residual=0):
        if layer.rate:
            padding = (layer.width - layer.rate) // 2
            return torch.conv_transpose1d(x.mT, weight, bias, layer.rate, padding).mT + residual
        return torch.conv1d(x.mT, weight, bias, 1, "same", layer.dilation).mT + residual

    shapes = operand_shapes(layer, 2, length)
    shapes.append(tuple(theirs(*map(torch.zeros, shapes)).shape))
    primals, tangents = ([normal(rng, shape) for shape in shapes] for _ in range(2))
    arguments = primals, tangents, normal(rng, shapes[-1])
    expected = reference.derivatives(theirs, *arguments)
    assert_close(derivatives(partial(apply, layer), *arguments), expected)


@layers
def test_no_steps_give_no_steps(rng, layer):
    y = apply(layer, *(normal(rng, shape) for shape in operand_shapes(layer, 2, 0)))
    assert y.shape == (2, 0, layer.outputs)


@pytest.mark.parametrize(
    ("layer", "spec"),
    [(layer, jax.P("x")) for layer in LAYERS] + [(layer, jax.P(None, "x")) for layer in LAYERS[:7]],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_sharded_on_an_explicit_mesh(rng, layer, spec):
    x, *params = (normal(rng, shape) for shape in operand_shapes(layer, 4, 12))
    f = jax.jit(jax.grad(lambda *arrays: (apply(layer, *arrays) ** 2).sum(), (0, 1, 2)))
    expected = f(x, *params)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, spec)
        assert_close(f(x, *params), expected)
        assert_close(f(x, *jax.device_put(params, jax.P())), expected)


@pytest.mark.parametrize("argnum", [0, 1], ids=["x", "weight"])
def test_a_dilated_layer_differentiated_twice_in_one_operand(rng, argnum):
    layer = Convolution("layer", 72, 1, 3, dilation=2, has_bias=False)
    arrays = normal(rng, (1, 5, 72)), normal(rng, (1, 72, 3))

    def ours(x, weight):
        return (convolve(layer, {"layer.weight": weight}, x) ** 3).sum()

    def theirs(x, weight):
        return (torch.conv1d(x.mT, weight, None, 1, "same", 2) ** 3).sum()

    expected = torch.func.jacrev(torch.func.grad(theirs, argnum), argnum)
    hessian = jax.jit(jax.hessian(ours, argnum))(*arrays)
    assert_close(hessian, expected(*map(reference.tensor, arrays)).numpy())


@pytest.mark.parametrize(("platform", "channels"), [("cpu", 24), ("cuda", 192)])
def test_the_platform_that_is_lowered_for_decides_on_groups(monkeypatch, rng, platform, channels):
    monkeypatch.undo()
    layer = Convolution("narrow", 24, 24, 7)
    arrays = [normal(rng, shape) for shape in operand_shapes(layer, 1, 64)]
    text = lower_for(platform, partial(apply, layer), *arrays).as_text()
    assert re.findall(r"stablehlo.convolution.*-> tensor<1x\d+x(\d+)x", text) == [str(channels)]
