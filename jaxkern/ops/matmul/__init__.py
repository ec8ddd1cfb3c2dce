"""Matrix products with fused epilogues: the public functions and their checks."""

from collections.abc import Sequence
from functools import partial
from string import ascii_letters
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.arguments import as_addend, as_array, as_flag
from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import KERNEL_FLOATS, bias_dtype
from jaxkern._core.precision import resolve_precision, unless_plain_precision
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import OutSharding, mesh_of, spec_of
from jaxkern.ops.activations import Activation, ActivationLike, as_activation, weak_after
from jaxkern.ops.glu import NO_CLAMP, Clamp
from jaxkern.ops.matmul.primitive import PRIMITIVES
from jaxkern.ops.matmul.product import Gate, Product


@jitted(a=operand, b=operand, bias=operand, residual=operand)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: ActivationLike | None = None,
    residual: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`activation(a @ b + bias) + residual` in one kernel, with `jnp.matmul`'s shapes and dtypes.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`. The leading axes broadcast.
        bias: `[N]`. It is added in float32, and does not change the result's dtype.
        activation: None, or one of those of `glu`.
        residual: Of the result's shape. It is converted to the result's dtype.
        precision: As in JAX, for the derivatives too.
        preferred_element_type: The result's dtype.
        out_sharding: The result's sharding on an Explicit mesh.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    >>> print(matmul(jnp.eye(2), jnp.ones((2, 2)), bias=jnp.array([1, -3]), activation="relu"))
    [[2. 0.]
     [2. 0.]]
    """
    return _multiply(
        "matmul", ("a", a), {"b": b}, {"bias": bias}, as_activation(activation), "none",
        precision, preferred_element_type, out_sharding, implementation, residual=residual,
    )  # fmt: skip


@jitted(a=operand, b=operand, bias=operand)
def matmul_sigmoid(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`matmul` with `activation="sigmoid"`.

    >>> print(matmul_sigmoid(jnp.zeros(8192), jnp.zeros(8192)))
    0.5
    """
    return _multiply(
        "matmul", ("a", a), {"b": b}, {"bias": bias}, Activation("sigmoid"), "none",
        precision, preferred_element_type, out_sharding, implementation,
    )  # fmt: skip


@jitted(x=operand, w=operand, w_gate=operand, bias=operand, gate_bias=operand)
def linear_glu(
    x: ArrayLike,
    w: ArrayLike,
    *,
    activation: ActivationLike,
    w_gate: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    gate_first: bool = False,
    limit: float | None = None,
    value_offset: float = 0.0,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`glu(x @ w + bias, activation=...)` in one kernel.

    Inside `shard_map`, shard columns only in the form with `w_gate`: a column shard of packed
    weights would pair values with values.

    Args:
        x: `[..., K]`.
        w: `[K, 2N]`, the value's columns and then the gate's. With `w_gate`, the value's `[K, N]`.
            Any leading axes are a batch, as in `matmul`.
        activation, limit, value_offset: As for `glu`.
        w_gate: The gate's `[K, N]`, if it is a separate array.
        bias: One for each column of `w`.
        gate_bias: One for each column of `w_gate`.
        gate_first: Whether the gate is the first half of `w`.
        precision, preferred_element_type, out_sharding, implementation: As for `matmul`.

    Returns:
        `[..., N]`.

    >>> print(linear_glu(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 4.0]]), activation="relu"))
    [24.]
    """
    checked = Activation.checked(activation)
    gate: Gate = "first" if as_flag("gate_first", gate_first) else "second"
    weights, biases = {"w": w}, {"bias": bias}
    if w_gate is not None:
        if gate_first:
            raise ValueError("gate_first=True orders the halves of w, and cannot go with w_gate=")
        gate, weights["w_gate"], biases["gate_bias"] = "separate", w_gate, gate_bias
    elif gate_bias is not None:
        raise ValueError("gate_bias needs w_gate; with packed weights, bias has both halves")
    return _multiply(
        "matmul", ("x", x), weights, biases, checked, gate,
        precision, preferred_element_type, out_sharding, implementation,
        clamp=Clamp.checked(limit, value_offset),
    )  # fmt: skip


@jitted(a=operand, b=operand)
def matmul_shared(
    a: ArrayLike,
    b: ArrayLike,
    *,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`a @ b` by the portable kernel: shared-memory tiles and exact float32 multiply-adds.

    >>> print(matmul_shared(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """
    return _multiply(
        "matmul_shared", ("a", a), {"b": b}, {}, None, "none",
        "highest", None, out_sharding, implementation,
    )  # fmt: skip


def _multiply(
    kernel: str,
    left: tuple[str, ArrayLike],
    named_weights: dict[str, ArrayLike],
    named_biases: dict[str, ArrayLike | None],
    activation: Activation | None,
    gate: Gate,
    precision: Any,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    implementation: Implementation,
    *,
    clamp: Clamp = NO_CLAMP,
    residual: ArrayLike | None = None,
) -> Array:
    a, weights = as_array(*left), [as_array(*item) for item in named_weights.items()]
    _check_shapes(left[0], a, next(iter(named_weights)), weights, gate)
    dtype = jnp.result_type(a, *weights)
    a, *weights = (array.astype(dtype) for array in (a, *weights))

    precision = resolve_precision(precision)
    plain = partial(
        jnp.matmul, precision=precision, preferred_element_type=preferred, out_sharding=out_sharding
    )
    (result,) = jax.make_jaxpr(plain)(a, weights[0]).out_avals
    biases = _check_biases(named_biases, weights[0], result.dtype)
    if activation and not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(
            f"activation={activation.name!r} needs a real floating result, got {result.dtype}"
        )

    # A vector becomes a matrix. Batch axes that broadcast are dropped: the labels tell the rest.
    vectors = [axis for axis, array in ((-2, a), (-1, weights[0])) if array.ndim == 1]
    a = a[None] if a.ndim == 1 else a
    weights = [w[:, None] if w.ndim == 1 else w for w in weights]
    batch = jnp.broadcast_shapes(a.shape[:-2], weights[0].shape[:-2])
    labels = ascii_letters[26:][: len(batch)]
    a, a_labels = _drop_broadcast_axes(a, batch, labels)
    dropped = [_drop_broadcast_axes(w, batch, labels) for w in weights]

    residuals = []
    if residual is not None:
        addend = as_addend("residual", residual, result.shape, result.dtype).astype(result.dtype)
        residuals.append(jnp.expand_dims(broadcast_to(addend, result), vectors))

    spec = spec_of(result)
    for axis in vectors:
        spec.insert(len(batch) if axis == -2 else len(spec), None)
    mesh = mesh_of([result, *map(jax.typeof, (a, *weights, *biases, *residuals))])
    product = Product(
        a=a_labels + "mk",
        b=dropped[0][1] + "kn",
        out=labels + "mn",
        bias="n" if biases else None,
        activation=activation,
        gate=gate,
        clamp=clamp,
        residual=bool(residuals),
        dtype=result.dtype,
        precision=precision,
        sharding=jax.NamedSharding(mesh, result.sharding.spec.update(partitions=spec))
        if mesh.explicit_axes
        else None,
    )
    (y,) = PRIMITIVES[kernel](
        a, *(w for w, _ in dropped), *biases, *residuals,
        product=product, implementation=implementation, uncovered=_uncovered(product, dtype),
    )  # fmt: skip
    y = y.squeeze(tuple(vectors)) if vectors else y
    given = left[1], named_weights, named_biases, residual
    return y if preferred is not None else weak_after([activation], y, *given)


def _check_shapes(a_name: str, a: Array, b_name: str, weights: Sequence[Array], gate: Gate) -> None:
    b = weights[0]
    shapes = f"{a_name} {a.shape} and {b_name} {b.shape}"
    if gate != "none" and b.ndim < 2:
        raise ValueError(f"{b_name} must be a matrix, got shape {b.shape}")
    if min(a.ndim, b.ndim) == 0:
        raise ValueError(f"{shapes} must each have at least one axis")
    if a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise ValueError(f"{shapes} must agree on the size of the summed axis")
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of {shapes} do not broadcast") from None
    if weights[-1].shape != b.shape:
        raise ValueError(f"w_gate must have w's shape {b.shape}, got {weights[-1].shape}")
    if gate in ("first", "second") and b.shape[-1] % 2:
        raise ValueError(f"w must have an even number of columns, got shape {b.shape}")


def _check_biases(named: dict[str, ArrayLike | None], b: Array, result_dtype: Any) -> list[Array]:
    """No biases, or one for each weight, all of one dtype."""
    shape = b.shape[-1:] if b.ndim > 1 else (1,)
    given = {
        name: as_addend(name, bias, shape, result_dtype)
        for name, bias in named.items()
        if bias is not None
    }
    if not given:
        return []
    dtype = bias_dtype(given.values(), b.dtype, result_dtype)
    some = next(iter(given.values()))
    return [
        given[name].astype(dtype) if name in given else jnp.zeros_like(some, dtype)
        for name in named
    ]


def _drop_broadcast_axes(array: Array, batch: tuple[int, ...], labels: str) -> tuple[Array, str]:
    skipped = len(batch) - (array.ndim - 2)
    kept = [size == batch[skipped + axis] for axis, size in enumerate(array.shape[:-2])]
    if not all(kept):
        array = array.squeeze(tuple(axis for axis, keep in enumerate(kept) if not keep))
    return array, "".join(label for label, keep in zip(labels[skipped:], kept, strict=True) if keep)


def _uncovered(product: Product, dtype: Any) -> str | None:
    if dtype not in KERNEL_FLOATS or product.dtype not in (dtype, jnp.float32):
        return f"{dtype} operands with a {product.dtype} result"
    if algorithm := unless_plain_precision(product.precision):
        return algorithm
    return "an unreduced result" if product.sharding and product.sharding.spec.unreduced else None
