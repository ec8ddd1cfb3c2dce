"""What a `config.json` says about the generator: its layers, and their parameters' shapes."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from jaxkern._core.arguments import as_count, as_flag, check_choice

Config = Mapping[str, Any]

MAX_BRANCHES = 10_000  # the largest published generator has 72
_MAX_PIECES = 1_000_000  # of JSON text
_DILATIONS = "resblock_dilation_sizes"
_ACTIVATION_REACH = 5  # steps to either side, through two 12-tap filters at twice the rate


def as_json(config: Config) -> dict[str, Any]:
    """A copy that holds what `save` would write, and that later changes do not reach."""
    _check_mapping(config)
    pieces = json.JSONEncoder(default=as_builtin).iterencode(config)
    text = "".join(islice(pieces, _MAX_PIECES))
    if next(pieces, None):  # YAML's aliases can make a small file stand for a huge config
        raise ValueError(f"the config is over the limit of about {_MAX_PIECES // 4} entries")
    return json.loads(text)


def as_builtin(value: Any) -> Any:
    """JSON's `default`, for the containers of libraries such as OmegaConf."""
    if isinstance(value, Mapping):
        return dict(value)
    if _is_list(value):
        return list(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"the config may hold only what JSON can, got {type(value).__name__}")


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _check_mapping(config: Any) -> None:
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be the dict in config.json, got {type(config).__name__}")


def entry(config: Config, key: str) -> Any:
    _check_mapping(config)
    if key not in config:
        raise ValueError(f"the config has no {key!r}")
    return config[key]


def counts(config: Config, *keys: str) -> list[int]:
    return [as_count(f"the config's {key}", entry(config, key)) for key in keys]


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
        kind = str(entry(config, "resblock"))
        check_choice("the config's resblock", kind, ("1", "2"))
        check_choice("the config's activation", entry(config, "activation"), ("snake", "snakebeta"))
        self.has_beta = config["activation"] == "snakebeta"
        self.log_scale = as_flag("the config's snake_logscale", entry(config, "snake_logscale"))
        self.ends_in_tanh, ends_in_bias, self.is_bounded = (
            as_flag(f"the config's {key}", config.get(key, True))
            for key in ("use_tanh_at_final", "use_bias_at_final", "apply_final_activation")
        )
        mels, channels = counts(config, "num_mels", "upsample_initial_channel")
        self.first = Convolution("conv_pre", mels, channels, 7)

        self.stages: list[tuple[Convolution, list[Block]]] = []
        sizes = _pairs(config, "resblock_kernel_sizes", _DILATIONS)
        upsamplings = _pairs(config, "upsample_rates", "upsample_kernel_sizes")
        branches = sum(len(d) + 1 for _, d in sizes if _is_list(d))
        if len(upsamplings) * branches > MAX_BRANCHES:
            raise ValueError(f"the config is over the limit of {MAX_BRANCHES} blocks and dilations")
        for i, (rate, width) in enumerate(upsamplings):
            if as_count("each of the config's upsample_kernel_sizes", width) < rate or channels < 2:
                raise ValueError(
                    f"the config cannot halve {channels} channels at rate {rate} with width {width}"
                )
            up = Convolution(f"ups.{i}.0", channels, channels // 2, width, rate=rate)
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

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """A wave has an axis of channels only if it has several."""
        return (self.last.outputs,) if self.last.outputs > 1 else ()

    @property
    def tail(self) -> int:
        """The samples that odd overlaps add after a clip's last frame."""
        steps = 0
        for up, _ in self.stages:
            steps = steps * (up.rate or 1) + up.extra_steps
        return steps

    @property
    def context(self) -> int:
        """Follows the first and the last sample of frame 0 back to the frames that they read."""

        def reach(*layers: Convolution) -> int:  # each with the activation before it
            return sum(_ACTIVATION_REACH + layer.padding for layer in layers)

        first, last = -reach(self.last), self.hop - 1 + reach(self.last)
        for up, blocks in reversed(self.stages):
            widest = max(reach(*(c for branch in block for _, c in branch)) for block in blocks)
            rate = up.rate or 1
            first = (first - widest + up.padding - up.width) // rate + 1
            last = (last + widest + up.padding) // rate
        return max(-first, last) + self.first.padding

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape, by its name in a checkpoint with the weight norm folded."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in self.layers():
            if isinstance(layer, Activation):
                for name in ("alpha", "beta")[: 1 + self.has_beta]:
                    shapes[f"{layer.name}.act.{name}"] = (layer.channels,)
                continue
            shapes[f"{layer.name}.weight"] = layer.weight_shape
            if layer.has_bias:
                shapes[f"{layer.name}.bias"] = (layer.outputs,)
        return shapes

    def check(self, params: Mapping[str, Any]) -> None:
        """Raises unless `params` has exactly those names and shapes."""
        wanted = self.shapes()
        for name in wanted | dict(params):
            if name not in params:
                problem = "is missing"
            elif name not in wanted:
                problem = "has no place in it"
            elif (shape := np.shape(params[name])) != wanted[name]:
                problem = f"has shape {shape}, not {wanted[name]}"
            else:
                continue
            raise ValueError(f"generator.params disagrees with its config: {name} {problem}")


def _pairs(config: Config, key: str, other: str) -> list[tuple[int, Any]]:
    """Two lists side by side, of which the first holds counts."""
    left, right = entry(config, key), entry(config, other)
    are_lists = _is_list(left) and _is_list(right)
    if not are_lists or not 0 < len(left) == len(right):
        raise ValueError(
            f"the config's {key} and {other} must be lists of one length, got {left}, {right}"
        )
    left = [as_count(f"each of the config's {key}", count) for count in left]
    return list(zip(left, right, strict=True))


def _block(name: str, kind: str, channels: int, width: int, dilations: Any) -> Block:
    if width % 2 == 0 or not _is_list(dilations):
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
