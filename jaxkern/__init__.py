"""Fused CUDA kernels for JAX that work under `jit`, `grad`, `jvp`, `vmap` and sharding."""

from jaxkern import extend as extend
from jaxkern._core.export import export_checks
from jaxkern.ops.add import add
from jaxkern.ops.attention import sliding_window_attention
from jaxkern.ops.conv import conv1d, conv_transpose1d, snake_conv1d
from jaxkern.ops.conv.general import conv_general_dilated
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.gather import gather, take, take_along_axis
from jaxkern.ops.gather.last_token import last_token
from jaxkern.ops.glu import geglu, glu, swiglu
from jaxkern.ops.matmul import linear_glu, matmul, matmul_shared, matmul_sigmoid
from jaxkern.ops.snake import anti_alias_snake, snake
from jaxkern.ops.snake.resampling import kaiser_sinc_filter
from jaxkern.ops.spectral import istft, spectrogram, stft
from jaxkern.ops.spectral.mel import mel_filters
from jaxkern.ops.stack import stack
from jaxkern.transforms.accelerate import accelerate, explain
from jaxkern.transforms.streaming import Stream, streaming

__version__ = "0.2.0"

__all__ = [
    "Snake",
    "Stream",
    "accelerate",
    "add",
    "anti_alias_snake",
    "conv1d",
    "conv_general_dilated",
    "conv_transpose1d",
    "explain",
    "export_checks",
    "gather",
    "geglu",
    "glu",
    "istft",
    "kaiser_sinc_filter",
    "last_token",
    "linear_glu",
    "matmul",
    "matmul_shared",
    "matmul_sigmoid",
    "mel_filters",
    "sliding_window_attention",
    "snake",
    "snake_conv1d",
    "spectrogram",
    "stack",
    "stft",
    "streaming",
    "swiglu",
    "take",
    "take_along_axis",
]
