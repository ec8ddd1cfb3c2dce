"""Which products `implementation=None` gives to the Hopper kernel."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from jaxkern._core.precision import is_highest
from jaxkern.ops.matmul.product import Product

LARGE = 4096
CACHE_LINE = 64  # in 16-bit elements


def kernel_pays(product: Product, operands: Sequence[ShapedArray]) -> bool:
    """False for the classes in which XLA can be over 10% faster."""
    sizes = product.sizes(operands)

    def size(left: str, right: str, but_not: str) -> int:
        each = [sizes[label] for label in left if label in right and label not in but_not]
        return math.prod(n if isinstance(n, int) else LARGE for n in each)

    a, b, out = product.a, product.b, product.out
    m, k, n = size(a, out, b), size(a, b, out), product.sides * size(b, out, a)
    if operands[0].dtype == jnp.float32:
        if is_highest(product.precision):  # the kernel starts by copying both operands
            return min(m, k, n) >= 256 and m * k * n >= 2**28
        copies_weights = product.gate != "none"
        return product.activation is not None and m >= max(1024, k * copies_weights)
    if not cublas_fuses(product, operands):
        return m > 64 or k * n > 2**22  # XLA's smallest kernels start sooner
    # For a batch of tokens, cuBLAS splits the sum and adds the parts in a second launch.
    if 32 <= m <= 256 and min(k, n) >= 1536 and k % CACHE_LINE == n % CACHE_LINE == 0:
        return True
    # cuBLAS has many more tiles to fit a shape with, which counts until there are several waves.
    return min(m, k, n) >= LARGE or (not product.is_bare and m * n >= 2**25 and k > 256)


def cublas_fuses(product: Product, operands: Sequence[ShapedArray]) -> bool:
    """Whether plain JAX has no separate pass for the epilogue."""
    biases = product.split(operands)[2]
    return product.activation is None and all(bias.dtype == product.dtype for bias in biases)
