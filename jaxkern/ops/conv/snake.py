"""The Snake as a layer's input activation."""

from dataclasses import KW_ONLY, dataclass, field

import jax
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Snake:
    """The `input_activation` that is `snake`. It is a pytree whose leaves are `alpha` and `beta`.

    Args:
        alpha, beta, log_scale: As for `snake`.
        anti_alias: Whether it is `anti_alias_snake` instead, with its default filters.

    >>> jax.tree.leaves(Snake(1.0, 0.5, anti_alias=True))
    [1.0, 0.5]
    """

    alpha: ArrayLike
    beta: ArrayLike | None = None
    _: KW_ONLY
    log_scale: bool = field(default=False, metadata={"static": True})
    anti_alias: bool = field(default=False, metadata={"static": True})
