"""Tells whether two formulas, or their derivatives, are the same program."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.derivatives import Mask, is_inexact, restrict
from jaxkern._core.primitive import Formula


def fingerprint(formula: Formula, avals: Sequence[ShapedArray], live: Mask) -> str:
    """The lowered text of the formula or, if any arrays are `live`, of their gradients alone."""

    def floats(*arrays: Array) -> list[Array]:
        return list(filter(is_inexact, formula(*arrays)))

    def gradients(arrays: Sequence[Array], cotangents: list[Array]) -> Any:
        return jax.vjp(restrict(floats, arrays, live), *compress(arrays, live))[1](cotangents)

    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        if any(live):
            traced = jax.jit(gradients).trace(types, jax.eval_shape(floats, *types))
        else:
            traced = jax.jit(formula).trace(*types)
        return traced.lower(lowering_platforms=("cpu",)).as_text()
