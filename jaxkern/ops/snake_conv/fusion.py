"""What the primitive of `snake_conv1d` computes."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array

from jaxkern._core.explicit_mesh import Weights
from jaxkern._core.primitive import Implementation
from jaxkern.ops.conv.convolution import Convolution, Extras, Snake


@dataclass(frozen=True)
class Fusion:
    """A convolution with its `Extras`.

    The operands are the convolution's, the addends, any lengths, alpha and beta, then any packed
    copy of the kernel.

    Attributes:
        snake_implementation: That of the activation, wherever it runs on its own.
    """

    conv: Convolution
    anti_alias: bool
    log_scale: bool
    addends: int
    scale: float
    has_lengths: bool
    is_packed: bool
    snake_implementation: Implementation

    @classmethod
    def of(
        cls,
        conv: Convolution,
        extras: Extras,
        anti_alias: bool,
        packed: Array | None,
        implementation: Implementation,
    ) -> tuple["Fusion", list[Array]]:
        """Also returns the operands that follow the convolution's."""
        snake, addends, scale, lengths = extras
        assert snake
        fusion = cls(
            conv, anti_alias, snake.log_scale, len(addends), scale, lengths is not None,
            packed is not None, implementation,
        )  # fmt: skip
        return fusion, jax.tree.leaves([addends, lengths, snake.alpha, snake.beta, packed])

    @property
    def conv_operands(self) -> int:
        return 2 + self.conv.bias + self.conv.residual

    @property
    def weights(self) -> Weights:
        alpha = self.conv_operands + self.addends + self.has_lengths
        return Weights([*range(1, 2 + self.conv.bias), *range(alpha, alpha + 2 + self.is_packed)])

    def split(self, operands: Sequence[Array]) -> tuple[Sequence[Array], Extras]:
        """The convolution's operands, and the rest."""
        *rest, alpha, beta = operands[self.conv_operands : len(operands) - self.is_packed]
        lengths = rest.pop() if self.has_lengths else None
        extras = Extras(Snake(alpha, beta, self.log_scale), rest, self.scale, lengths)
        return operands[: self.conv_operands], extras
