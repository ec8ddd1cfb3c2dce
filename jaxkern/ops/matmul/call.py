"""Turns a labelled product into the kernels' form: [batch, M, K] times [batch, K, N]."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._core.custom_call import call_target
from jaxkern._core.precision import is_highest
from jaxkern.ops.activations import attributes_of
from jaxkern.ops.matmul.product import Product

ALIGNMENT = 8  # TMA needs lines of 16-bit elements to start on multiples of 16 bytes
FAST_ALIGNMENTS = (64, 16)  # it is faster if they start on a cache line, or at least on a sector

# Split-K needs a set of sums for each split of K. A split is never shorter than this, and a
# product with more sums than fit twice fills the GPU as it is.
MIN_SPLIT, MAX_SPLITS, MAX_PARTIAL_SUMS = 256, 32, 20 << 20
TF32_LINE = 32  # copies of float32 operands are padded to whole lines


def call_kernel(*operands: Array, target: str, product: Product, sm90: bool) -> list[Array]:
    """The reshapes and transposes here cost nothing, in gradients too, if the right operand has
    all of the left one's batch axes or none. For `sm90`, lines are padded for TMA."""
    sizes = product.sizes(operands)
    a, weights, biases = product.split(operands)

    # All axes that only `a` has, next to the columns, fold into M. The rest of the result is batch.
    n = product.out[-1]
    batch = product.out[:-1].rstrip("".join(set(product.a) - set(product.b + (product.bias or ""))))
    m = product.out[len(batch) : -1]
    k = "".join(label for label in product.a if label not in product.out)
    a_transposed, b_transposed = product.a[-1] not in k, product.b[-1] in k

    def size(labels: str) -> Any:
        return math.prod(sizes[label] for label in labels)

    def padding(count: Any, is_line: bool) -> Any:
        return _line_padding(count) if sm90 and is_line else 0

    def to_matrices(array: Array, labels: str, rows: str, columns: str) -> Array:
        entries = batch if set(batch) & set(labels) else ""
        order = entries + rows + columns
        array = array.transpose([labels.index(label) for label in order if label in labels])
        kept = [axis for axis, label in enumerate(order) if label in labels]
        array = lax.broadcast_in_dim(array, [sizes[label] for label in order], kept)
        return array.reshape(size(entries), size(rows), size(columns))

    halves = 2 if product.is_packed else 1
    columns = sizes[n] // halves
    more_m, more_n = padding(size(m), a_transposed), padding(columns, True)
    more_k = padding(size(k), b_transposed or not a_transposed)

    if a_transposed:
        a = _pad(_pad(to_matrices(a, product.a, k, m), 1, more_k), 2, more_m)
    else:
        a = _pad(to_matrices(a, product.a, m, k), 2, more_k)
    if b_transposed:
        weights = [
            _pad(_pad(to_matrices(w, product.b, n, k), 2, more_k), 1, more_n, halves)
            for w in weights
        ]
    else:
        weights = [
            _pad(_pad(to_matrices(w, product.b, k, n), 1, more_k), 2, more_n, halves)
            for w in weights
        ]
    biases = [
        _pad(to_matrices(bias, product.bias or "", "", n), 2, more_n, halves) for bias in biases
    ]

    parts = [1, *([halves] * product.sides if product.save else [])]
    shapes = [(size(batch), size(m) + more_m, count * (columns + more_n)) for count in parts]
    types = [jax.ShapeDtypeStruct(shape, product.dtype) for shape in shapes]
    residuals = [
        _pad(_pad(to_matrices(residual, product.out, m, n), 1, more_m), 2, more_n)
        for residual in operands[len(operands) - product.residual :]
    ]
    if sm90:
        floats = _copies(a, weights, a_transposed, b_transposed, is_highest(product.precision))
        floats += _partial_sums(product.sides * halves * math.prod(shapes[0]), size(k))
        types.append(jax.ShapeDtypeStruct((floats,), jnp.float32))
    results = call_target(
        target,
        types,
        a,
        *weights,
        *biases,
        *residuals,
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        bias=_bias_attribute(biases),
        **attributes_of(product.activation),
        gate=product.gate,
        highest_precision=is_highest(product.precision),
        residual=product.residual,
        save=product.save,
        **product.clamp.attributes,
    )
    leading = [sizes[label] for label in product.out[:-1]]
    return [
        _pad(_pad(result, 1, -more_m), 2, -more_n, count).reshape(*leading, count * columns)
        for result, count in zip(results, parts, strict=False)
    ]


def _line_padding(count: Any) -> Any:
    """Lines that need a copy anyway are padded to where TMA is fastest, if that adds little."""
    if isinstance(count, int) and count % ALIGNMENT:
        for unit in FAST_ALIGNMENTS:
            if count >= 16 * unit:
                return -count % unit
    return -count % ALIGNMENT


def _copies(
    a: Array, weights: Sequence[Array], a_transposed: bool, b_transposed: bool, highest: bool
) -> Any:
    """Room for the float32 operands that tensor cores cannot read in place; see sm90/copies.h."""
    floats = 0
    for array, k_last in [(a, not a_transposed), *((w, b_transposed) for w in weights)]:
        entries, rows, k = array.shape if k_last else array.mT.shape
        if array.dtype == jnp.float32 and (highest or not k_last):
            floats += entries * rows * (k + -k % TF32_LINE) * (2 if highest else 1)
    return floats


def _partial_sums(sums: Any, k: Any) -> int:
    """Room for split-K. The kernel decides how much of it to use."""
    if not isinstance(sums, int) or sums == 0:
        return 0
    splits = min(MAX_PARTIAL_SUMS // sums, MAX_SPLITS)
    if isinstance(k, int):
        splits = min(splits, k // MIN_SPLIT)
    return splits * sums if splits > 1 else 0


def _pad(array: Array, axis: int, count: Any, parts: int = 1) -> Array:
    """Extends, or with a negative count trims, each of the equal parts along an axis."""
    if isinstance(count, int) and count == 0:
        return array
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    length = array.shape[axis] // parts
    split = array.reshape(*before, parts, length, *after)
    widths = [(0, count if i == axis + 1 else 0, 0) for i in range(split.ndim)]
    padded = lax.pad(split, jnp.zeros((), array.dtype), widths)
    return padded.reshape(*before, parts * (length + count), *after)


def _bias_attribute(biases: Sequence[Array]) -> str:
    if not biases:
        return "none"
    return "float32" if biases[0].dtype == jnp.float32 else "operand"
