"""What the call layer offers that no released op uses yet: weights, several results, a second
version of a target, and a float attribute with a default. The op's kernels are in naive.cc."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import naive
from jaxkern._core.broadcasting import with_size
from jaxkern._core.custom_call import CustomCall, call_target
from jaxkern._core.derivatives import nonlinear
from jaxkern._core.manifest import Target
from support import assert_close, kernels_in, normal


def formula(x, w, *, gain):
    y = gain * w * x
    return [y, (y**2).sum(-1, keepdims=True)]


scale_p = nonlinear(
    "scale",
    formula=formula,
    results=lambda x, w, gain: [x, x.update(shape=with_size(x.shape, -1, 1))],
    plan=lambda x, w, gain: CustomCall({"gain": gain}, axis=-1),
    weights=[1],
    versions=(2, 1, 1),
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with naive.kernels(), jax.default_device(jax.devices("cpu")[0]):
        yield


def loss(op, which=(0, 1)):
    return lambda x, w: sum(jnp.sin(op(x, w)[n]).sum() for n in which)


def gradient(op, **options):
    return jax.grad(loss(op, **options), (0, 1))


def over_two(f, axes):
    return lambda *arrays: jax.vmap(f, axes)(
        *(
            a if axis is None else jnp.stack([a, 1 - a], axis)
            for a, axis in zip(arrays, axes, strict=True)
        )
    )


def hessian_products(op):
    """Forward over reverse and reverse over reverse, through one result and through both."""

    def run(x, w):
        fs = gradient(op), gradient(op, which=[1])
        return [(jax.jvp(f, (x, w), (x, w))[1], jax.vjp(f, x, w)[1]((x, w))) for f in fs]

    return run


TRANSFORMS = {
    "jit": lambda op: op,
    "jvp": lambda op: lambda x, w: jax.jvp(op, (x, w), (2 * x, 3 * w)),
    "jvp in the weight": lambda op: lambda x, w: jax.jvp(partial(op, x), [w], [w]),
    "grad": gradient,
    "grad of one result": partial(gradient, which=[1]),
    "grad in the weight": lambda op: jax.grad(loss(op), 1),
    "second order": hessian_products,
    "vmap over rows": lambda op: over_two(op, (1, None)),
    "vmap over weights": lambda op: over_two(op, (None, 1)),
    "a gradient for each entry": lambda op: over_two(gradient(op), (0, None)),
    "grad of vmap": lambda op: gradient(over_two(op, (0, None))),
}


def build(transform, implementation):
    return jax.jit(transform(partial(scale_p, gain=0.75, implementation=implementation)))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("implementation", ["ffi", None])
def test_transforms(rng, name, implementation):
    arrays = normal(rng, (4, 3)), normal(rng, 3)
    ours = build(TRANSFORMS[name], implementation).lower(*arrays)
    assert_close(ours.compile()(*arrays), build(TRANSFORMS[name], "xla")(*arrays))
    assert bool(kernels_in(ours)) == ((name, implementation) != ("vmap over weights", None))


def test_vmap_over_rows_is_one_call_with_the_weight_in_place():
    text = build(TRANSFORMS["vmap over rows"], None).lower(np.ones((4, 3)), np.ones(3)).as_text()
    assert re.findall(r"@(jaxkern_\w+).*: \((.*)\) ->", text) == [
        ("jaxkern_scale_v2", "tensor<2x4x3xf32>, tensor<3xf32>")
    ]


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_a_weight_s_gradient_is_summed_across_shards(rng, kind):
    def transform(op):
        if kind == "manual":
            op = jax.shard_map(op, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
        return gradient(op)

    arrays = normal(rng, (4, 3)), normal(rng, 3)
    expected = build(gradient, "xla")(*arrays)
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))):
        arrays = jax.device_put(arrays, (jax.P("x"), jax.P()))
        compiled = build(transform, None).lower(*arrays).compile()
        assert_close(compiled(*arrays), expected)
    assert kernels_in(compiled) == (set() if kind == "auto" else {"scale", "scale_cotangent"})
    assert "all-gather" not in compiled.as_text()


def test_an_earlier_version_runs_without_a_later_attribute():
    x, w = np.float32([[1, 2]]), np.float32([3, 4])
    call = partial(call_target, Target("scale", 1), [x], x, w)
    assert_close([call(), call(gain=0.5)], [x * w, 0.5 * x * w])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"gain .* the wrong type"):
        jax.device_get(call(gain=1))
