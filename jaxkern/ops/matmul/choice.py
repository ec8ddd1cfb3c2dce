"""Which products `implementation=None` gives to the Hopper kernel. docs/matmul.md has the table."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from jaxkern._core.precision import is_highest
from jaxkern.ops.matmul.product import Product

LARGE = 4096


def kernel_pays(product: Product, operands: Sequence[ShapedArray]) -> bool:
    """False for the classes in which `jaxkern bench layers` finds XLA over 10% faster."""
    sizes = product.sizes(operands)

    def size(left: str, right: str, but_not: str) -> int:
        each = [sizes[label] for label in left if label in right and label not in but_not]
        return math.prod(n if isinstance(n, int) else LARGE for n in each)

    a, b, out = product.a, product.b, product.out
    m, k, n = size(a, out, b), size(a, b, out), product.sides * size(b, out, a)
    if operands[0].dtype == jnp.float32:  # the kernel starts by copying operands
        if is_highest(product.precision):
            return min(m, k, n) >= 256 and m * k * n >= 2**28
        return not product.is_bare and m >= max(k, 256)
    if product.is_bare:  # cuBLAS has more tiles to fit an odd shape with
        return min(m, k, n) >= LARGE
    # The formula writes a float32 product, so it is no match even where cuBLAS would fuse a bias.
    return m > 64 or k * n > 2**22  # XLA's smallest kernels start sooner
