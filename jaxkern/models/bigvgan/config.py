"""What a `config.json` says about the generator: its layers, and their parameters' shapes.

HiFi-GAN is the same network with a leaky ReLU for the Snake, and one more before each upsampling.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from jaxkern._core.arguments import as_count, as_flag, as_number, check_choice
from jaxkern.models.config import Config, counts, entry, is_list
from jaxkern.models.family import Parameter

MAX_BRANCHES = 10_000  # the largest published generator has 72
_DILATIONS = "resblock_dilation_sizes"
_SNAKE_REACH = 5  # steps to either side, through two 12-tap filters at twice the rate

# Two values of `model_type`, and what transformers takes for granted with each.
SPEECHT5, QWEN = "speecht5_hifigan", "qwen2_5_omni_bigvgan"
_BLOCKS = {"resblock": "1", "resblock_kernel_sizes": [3, 7, 11], _DILATIONS: [[1, 3, 5]] * 3}
_SPEECHT5 = _BLOCKS | {
    "activation": "leaky_relu",
    "normalize_before": True,
    "sampling_rate": 16000,
    "upsample_initial_channel": 512,
    "upsample_rates": [4] * 4,
    "upsample_kernel_sizes": [8] * 4,
}
_QWEN = _BLOCKS | {
    "activation": "snakebeta",
    "snake_logscale": True,
    "use_tanh_at_final": False,
    "use_bias_at_final": False,
    "sampling_rate": 24000,
    "upsample_initial_channel": 1536,
    "upsample_rates": [5, 3, 2, 2, 2, 2],
    "upsample_kernel_sizes": [11, 7, 4, 4, 4, 4],
}


def with_defaults(config: Config) -> Config:
    """In BigVGAN's own terms, whoever wrote it."""
    kind = config.get("model_type")
    if kind == SPEECHT5:
        return {**_SPEECHT5, "num_mels": config.get("model_in_dim", 80), **config}
    if kind == QWEN:
        return {**_QWEN, "num_mels": config.get("mel_dim", 80), **config}
    is_hifigan = not {"activation", "snake_logscale"} & config.keys()
    return {**config, "activation": "leaky_relu"} if is_hifigan else config


def frequency(config: Config, key: str) -> float | None:
    value = entry(config, key)
    is_number = isinstance(value, Real) or (np.ndim(value) == 0 and hasattr(value, "dtype"))
    if value is not None and not is_number:
        raise TypeError(f"the config's {key} must be a number of hertz or null, got {value!r}")
    return value


@dataclass(frozen=True)
class Convolution:
    """It keeps the length, unless it has a `rate`: then it is transposed, and upsamples by that."""

    name: str
    inputs: int
    outputs: int
    width: int
    dilation: int = 1
    rate: int | None = None
    has_bias: bool = True

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        sides = (self.inputs, self.outputs) if self.rate else (self.outputs, self.inputs)
        return *sides, self.width

    @property
    def extra_steps(self) -> int:
        """What an odd overlap adds to the upsampled length of a clip that is not empty."""
        return (self.width - self.rate) % 2 if self.rate else 0

    @property
    def padding(self) -> int:
        """The zeros at each end of the input, or if transposed the steps cut from the result's."""
        return (self.width - (self.rate or 1)) * self.dilation // 2


@dataclass(frozen=True)
class Activation:
    name: str
    channels: int


Branch = list[tuple[Activation, Convolution]]  # x += these in turn, applied to x
Block = list[Branch]


class Architecture:
    """`first`; each stage's upsampling and the mean of its blocks; `last_activation`; `last`."""

    def __init__(self, config: Config) -> None:
        config = with_defaults(config)
        kind, activation = str(entry(config, "resblock")), entry(config, "activation")
        check_choice("the config's resblock", kind, ("1", "2"))
        check_choice("the config's activation", activation, ("snake", "snakebeta", "leaky_relu"))
        self.has_snake, self.has_beta = activation != "leaky_relu", activation == "snakebeta"
        self.log_scale = self.has_snake and as_flag(
            "the config's snake_logscale", entry(config, "snake_logscale")
        )
        self.slope = as_number("the config's leaky_relu_slope", config.get("leaky_relu_slope", 0.1))
        self.origin = config.get("model_type")
        self.normalizes = self.origin == SPEECHT5 and as_flag(
            "the config's normalize_before", config["normalize_before"]
        )
        ups = "upsampler.{}" if self.origin == SPEECHT5 else "ups.{}" + ".0" * self.has_snake
        self.ends_in_tanh, ends_in_bias, self.is_bounded = (
            as_flag(f"the config's {key}", config.get(key, True))
            for key in ("use_tanh_at_final", "use_bias_at_final", "apply_final_activation")
        )
        mels, channels = counts(config, "num_mels", "upsample_initial_channel")
        self.first = Convolution("conv_pre", mels, channels, 7)

        self.stages: list[tuple[Convolution, list[Block]]] = []
        sizes = _pairs(config, "resblock_kernel_sizes", _DILATIONS)
        upsamplings = _pairs(config, "upsample_rates", "upsample_kernel_sizes")
        branches = sum(len(d) + 1 for _, d in sizes if is_list(d))
        if len(upsamplings) * branches > MAX_BRANCHES:
            raise ValueError(f"the config is over the limit of {MAX_BRANCHES} blocks and dilations")
        for i, (rate, width) in enumerate(upsamplings):
            if as_count("each of the config's upsample_kernel_sizes", width) < rate or channels < 2:
                raise ValueError(
                    f"the config cannot halve {channels} channels at rate {rate} with width {width}"
                )
            up = Convolution(ups.format(i), channels, channels // 2, width, rate=rate)
            channels //= 2
            numbered = enumerate(sizes, i * len(sizes))
            blocks = [_block(f"resblocks.{n}", kind, channels, *size) for n, size in numbered]
            self.stages.append((up, blocks))

        self.last_activation = Activation("activation_post", channels)
        outputs = as_count("the config's out_channels", config.get("out_channels", 1))
        self.last = Convolution("conv_post", channels, outputs, 7, has_bias=ends_in_bias)

    def layers(self) -> Iterator[Activation | Convolution]:
        yield self.first
        for up, blocks in self.stages:
            yield up
            yield from (
                layer for block in blocks for branch in block for pair in branch for layer in pair
            )
        yield from (self.last_activation, self.last)

    @property
    def hop(self) -> int:
        """The samples for each frame."""
        return math.prod(up.rate or 1 for up, _ in self.stages)

    def samples(self, frames: int) -> int:
        """Odd overlaps add some after a clip's last frame."""
        for up, _ in self.stages if frames else ():
            frames = frames * (up.rate or 1) + up.extra_steps
        return frames

    @property
    def context(self) -> int:
        """Follows the first and the last sample of frame 0 back to the frames that they read."""

        def reach(*layers: Convolution) -> int:  # each with the activation before it
            return sum(_SNAKE_REACH * self.has_snake + layer.padding for layer in layers)

        first, last = -reach(self.last), self.hop - 1 + reach(self.last)
        for up, blocks in reversed(self.stages):
            widest = max(reach(*(c for branch in block for _, c in branch)) for block in blocks)
            rate = up.rate or 1
            first = (first - widest + up.padding - up.width) // rate + 1
            last = (last + widest + up.padding) // rate
        return max(-first, last) + self.first.padding

    def parameters(self) -> dict[str, Parameter]:
        found = {}
        for layer in self.layers():
            if isinstance(layer, Activation):
                start = Parameter((layer.channels,), fill=not self.log_scale, is_wide=True)
                for name in ("alpha", "beta")[: self.has_snake + self.has_beta]:
                    found[f"{layer.name}.act.{name}"] = start
                continue
            fan_in = math.prod(layer.weight_shape[1:])
            found[f"{layer.name}.weight"] = Parameter(layer.weight_shape, fan_in)
            if layer.has_bias:
                found[f"{layer.name}.bias"] = Parameter((layer.outputs,), fan_in)
        for name, fill in [("mean", 0), ("scale", 1)] if self.origin == SPEECHT5 else ():
            found[name] = Parameter((self.first.inputs,), fill=fill, is_wide=True)
        return found


def _pairs(config: Config, key: str, other: str) -> list[tuple[int, Any]]:
    """Two lists side by side, of which the first holds counts."""
    left, right = entry(config, key), entry(config, other)
    are_lists = is_list(left) and is_list(right)
    if not are_lists or not 0 < len(left) == len(right):
        raise ValueError(
            f"the config's {key} and {other} must be lists of one length, got {left}, {right}"
        )
    left = [as_count(f"each of the config's {key}", count) for count in left]
    return list(zip(left, right, strict=True))


def _block(name: str, kind: str, channels: int, width: int, dilations: Any) -> Block:
    if width % 2 == 0 or not is_list(dilations):
        raise ValueError(
            f"each block needs an odd kernel size in resblock_kernel_sizes and a list in "
            f"{_DILATIONS}, got {width} and {dilations}"
        )
    groups = ["convs1", "convs2"] if kind == "1" else ["convs"]

    def pair(i: int, j: int) -> tuple[Activation, Convolution]:
        dilation = 1 if j else as_count(f"each of the config's {_DILATIONS}", dilations[i])
        return (
            Activation(f"{name}.activations.{len(groups) * i + j}", channels),
            Convolution(f"{name}.{groups[j]}.{i}", channels, channels, width, dilation),
        )

    return [[pair(i, j) for j in range(len(groups))] for i in range(len(dilations))]
