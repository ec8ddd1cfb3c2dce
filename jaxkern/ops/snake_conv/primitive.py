"""The primitive of `snake_conv1d`. Under differentiation it gives way to the separate ops, since
the weights' gradient needs the activated signal in memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.core_axes import Weights
from jaxkern._core.derivatives import jvp_through
from jaxkern._core.primitive import CUDA_ALONE
from jaxkern.ops.conv.convolution import Convolution
from jaxkern.ops.conv.primitive import ClipOperation
from jaxkern.ops.snake_conv.call import call_snake_convolution
from jaxkern.ops.snake_conv.fusion import Fusion
from jaxkern.ops.snake_conv.separate import separately


class _SnakeConvolutionKernel(ClipOperation):
    def __init__(self) -> None:
        def results(x: ShapedArray, kernel: ShapedArray, *_: Any, fusion: Fusion) -> Any:
            return [fusion.conv.result(x, kernel)]

        formula = partial(separately, implementation="xla")
        super().__init__("snake_conv1d", formula=formula, results=results, platforms=CUDA_ALONE)
        ad.primitive_jvps[self] = partial(jvp_through, separately)

    def describe(self, **params: Any) -> tuple[Convolution, Weights]:
        return params["fusion"].conv, params["fusion"].weights

    def call(self, *operands: Array, is_hopper: bool, **params: Any) -> Sequence[Array]:
        return call_snake_convolution(operands, params["fusion"], self.target, is_hopper)


snake_conv_p = _SnakeConvolutionKernel()
