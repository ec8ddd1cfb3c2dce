"""`accelerate` among JAX's transforms and control flow, and `explain`."""

import re
import sys
from dataclasses import astuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxkern
from accelerated import TOLERANCE, assert_same_meaning, conv, fused, with_gradients
from jaxkern import accelerate, explain
from subject import batch_mesh
from support import FUSES, assert_close, kernels_in, lower_for, needs_cuda_build, normal

pytestmark = [pytest.mark.usefixtures("every_kernel"), pytest.mark.halved]
WHOLE = "elu before, bias, residual"


def layer(x, kernel):
    return x + (conv(nn.elu(x), kernel) + kernel[0, 0])


@pytest.fixture
def arrays(rng):
    return normal(rng, (4, 12, 8)), normal(rng, (3, 8, 8), scale=0.2)


@jax.custom_vjp
def doubled_gradient(x, kernel):
    return layer(x, kernel)


doubled_gradient.defvjp(lambda *xs: jax.vjp(layer, *xs), lambda pull, g: pull(2 * g))
no_gradient = jax.custom_jvp(layer)
no_gradient.defjvp(lambda xs, ts: (layer(*xs), 0 * ts[0]))
CONSTANT = np.full((3, 8, 8), 0.1, np.float32)

HOLDERS = {
    "jit": lambda x, w: x + (jax.jit(conv)(jax.jit(nn.elu)(x), w) + w[0, 0]),
    "jit with donation": lambda x, w: jax.jit(layer, donate_argnums=0)(x + 1, w),
    "scan": lambda x, w: lax.scan(lambda x, w: (layer(x, w), x.sum()), x, jnp.stack([w, -w])),
    "cond": lambda x, w: lax.cond(w[0, 0, 0] ** 2 >= 0, layer, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint(layer),
    "constants": lambda x, w: jax.checkpoint(jax.jit(lambda x: layer(x, CONSTANT)))(x),
    "custom_vjp": doubled_gradient,
    "custom_jvp": no_gradient,
    "vmap": lambda x, w: jax.vmap(layer, (0, None))(x[:, None], w),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_it_rewrites_inside(arrays, name):
    assert fused(HOLDERS[name], *arrays) == [WHOLE]
    assert_same_meaning(HOLDERS[name], *arrays)


def test_a_while_loop(arrays):
    def f(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))[1]

    assert fused(f, *arrays) == [WHOLE]
    assert_close(jax.jit(accelerate(f))(*arrays), f(*arrays), TOLERANCE)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
        lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])),
        lambda f: lambda x, w: jax.hessian(lambda s: (f(s * x, s * w) ** 2).sum())(1.0),
        lambda f: with_gradients(jax.checkpoint(f)),
        accelerate,
    ],
    ids=["eager", "jvp", "vmap", "hessian", "checkpoint", "twice"],
)
def test_transforms_around_it(arrays, around):
    assert_close(around(accelerate(layer))(*arrays), around(layer)(*arrays), TOLERANCE)


def test_a_policy_saves_what_it_did(arrays):
    def f(x, w):
        return jnp.sin(layer(checkpoint_name(conv(x, w), "kept") + 1, w))

    def residuals(f):
        pull = jax.eval_shape(lambda *xs: jax.vjp(f, *xs)[1], *arrays)
        return sorted(leaf.shape for leaf in jax.tree.leaves(pull))

    policies = jax.checkpoint_policies
    for policy in policies.save_only_these_names("kept"), policies.dots_saveable, None:
        saving = jax.checkpoint(f, policy=policy)
        assert residuals(accelerate(saving)) == residuals(saving)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("is_manual", [False, True], ids=["whole", "shard_map"])
def test_a_mesh(arrays, kind, is_manual):
    def per_shard(x, w):
        y = lax.scan(lambda x, _: (layer(x, w) - lax.pmean(x, "batch"), None), x, length=1)[0]
        return nn.leaky_relu(conv(y, w), 0.9)

    specs = jax.P("batch"), jax.P()
    f = jax.shard_map(per_shard, in_specs=specs, out_specs=specs[0]) if is_manual else layer
    with jax.set_mesh(batch_mesh(kind)):
        arrays = jax.device_put(arrays, specs)
        assert fused(f, *arrays) == [WHOLE, "leaky_relu"][: 1 + is_manual]
        step = jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))
        compiled = jax.jit(accelerate(step)).lower(*arrays).compile()
        assert_close(compiled(*arrays), jax.jit(step)(*arrays), TOLERANCE)
        assert "all-gather" not in compiled.as_text()
        assert "unchanged" not in [row.runs for row in explain(step, *arrays)]
        y = jax.jit(accelerate(f))(*arrays)
        assert y.sharding.is_equivalent_to(arrays[0].sharding, 3)


def test_effects_keep_their_order_and_their_values(arrays):
    def f(x, w):
        total = jax.new_ref(jnp.zeros(()))
        z = conv(x, w)
        jax.debug.callback(seen.append, z, ordered=True)
        total[...] += z[0, 0, 0]
        y = layer(nn.relu(z), w)
        jax.debug.callback(seen.append, y, ordered=True)
        return total[...]

    seen = []
    results = [jax.jit(each)(*arrays) for each in (accelerate(f), f)]
    jax.effects_barrier()
    assert_close(seen[:2], seen[2:], TOLERANCE)
    assert results[0] == seen[0][0, 0, 0]


def test_any_arguments_and_results(arrays):
    def f(x, *, weights, mode, repeats):
        for _ in range(repeats if mode == "deep" else 1):
            x = layer(x, weights["kernel"])
        return {"y": x, "mode": mode, "count": repeats, "none": None, "weak": jnp.sin(1.0)}

    options = {"weights": {"kernel": arrays[1]}, "mode": "deep", "repeats": 2}
    actual, expected = (each(arrays[0], **options) for each in (accelerate(f), f))
    assert_close(actual.pop("y"), expected.pop("y"), TOLERANCE)
    assert actual == expected and actual["weak"].weak_type
    assert len(explain(f, jax.ShapeDtypeStruct((4, 12, 8), "float32"), **options)) == 2
    with pytest.raises(TypeError, match="takes a function"):
        accelerate(arrays[0])


def test_weak_types_stay():
    x, kernel = jnp.full((1, 5, 2), 1.0), jnp.full((3, 2, 2), 1.0)
    for f in conv, layer:
        assert jax.eval_shape(accelerate(f), x, kernel) == jax.eval_shape(f, x, kernel)


def test_a_symbolic_export(arrays):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time, 8"), "float32")
    exporter = jax.export.export(
        jax.jit(accelerate(layer)), disabled_checks=jaxkern.export_checks()
    )
    assert_close(exporter(x, arrays[1]).call(*arrays), layer(*arrays), TOLERANCE)


def test_with_nothing_to_match_the_program_is_the_same(arrays):
    def f(x, w):
        image = lax.conv(x[None], jnp.ones((1, 4, 3, 3)), [1, 1], "SAME")
        return lax.scan(lambda x, w: (nn.softmax(x @ w), None), nn.relu(image), w)[0]

    assert jax.jit(accelerate(f)).lower(*arrays).as_text() == jax.jit(f).lower(*arrays).as_text()


def test_jit_traces_it_once(arrays):
    calls = []
    f = jax.jit(accelerate(lambda *xs: calls.append(1) or layer(*xs)))
    f(*arrays), f(*arrays)
    assert len(calls) == 1


def test_a_jitted_function_is_compiled_once_outside_jit(arrays, caplog):
    f = accelerate(jax.jit(lambda *xs: layer(*xs)))
    f(*arrays)
    with jax.log_compiles():
        f(*arrays)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_long_program_needs_no_deep_recursion(arrays):
    def f(x, w):
        for n in range(sys.getrecursionlimit() * 2):
            x = jnp.tanh(x) if n % 500 else layer(x, w)
        return x

    assert "conv_general_dilated" not in str(jax.make_jaxpr(accelerate(f))(*arrays))


@needs_cuda_build
@pytest.mark.parametrize("options", [{"stride": 2}, {"upsampling": 3}, {"groups": 2}], ids=str)
def test_a_differentiated_program_gets_both_kernels(rng, options):
    def loss(x, kernel):
        return (conv(x, kernel, [(2, 2)], **options) ** 2).sum()

    arrays = normal(rng, (2, 300, 16 * options.get("groups", 1))), normal(rng, (5, 16, 16))
    lowered = lower_for("cuda", accelerate(jax.grad(loss, (0, 1))), *arrays)
    assert kernels_in(lowered) == {"conv1d", "conv1d_weight_gradient"}
    assert "stablehlo.convolution" not in lowered.as_text()


@pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")
def test_explain(arrays):
    def f(x, w):
        x = layer(x, w)
        x = jaxkern.geglu(x)
        x = conv(x, w[:1, :4, :3])
        return lax.conv(x[None], jnp.ones((1, 4, 3, 3)), [1, 1], "SAME") @ w[0, :3]

    report, line = explain(f, *arrays), f.__code__.co_firstlineno
    assert [row.source for row in report] == [
        f"test_accelerate.py:{n}" if n else f"accelerated.py:{conv.__code__.co_firstlineno + 1}"
        for n in (0, line + 2, 0, line + 4, line + 4)
    ]
    assert [astuple(row)[1:] for row in report] == [
        ("convolution float32[4,12,8] by [3,8,8]", WHOLE, "conv1d", ""),
        ("glu float32[4,12,8]", "", "glu", ""),
        (
            "convolution float32[4,12,4] by [1,4,3]", "", "formula",
            "XLA is as fast at these sizes, on this device",
        ),
        ("convolution float32[1,4,12,3] by float32[1,4,3,3]", "", "unchanged", "it is not 1-D"),
        ("product float32[1,1,12,3] by [3,8]", "", "unchanged", "there is nothing to fuse into it"),
    ]  # fmt: skip
    assert re.match(
        r"source +layer +fused +runs +why\n.*2 of 5 layers run wholly on kernels.$",
        str(report),
        re.S,
    )
