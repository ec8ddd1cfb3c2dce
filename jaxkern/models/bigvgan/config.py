"""What a `config.json` says about the generator: its layers, and their parameters' shapes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxkern._core.arguments import as_count, as_flag, check_choice

Config = Mapping[str, Any]


def entry(config: Config, key: str) -> Any:
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be the dict in config.json, got {type(config).__name__}")
    if key not in config:
        raise ValueError(f"the config has no {key!r}")
    return config[key]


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


@dataclass(frozen=True)
class Activation:
    name: str
    channels: int


Branch = list[tuple[Activation, Convolution]]  # x += these in turn, applied to x
Block = list[Branch]


class Architecture:
    """`first`; each stage's upsampling and the mean of its blocks; `last_activation`; `last`."""

    def __init__(self, config: Config) -> None:
        check_choice("the config's resblock", str(entry(config, "resblock")), ("1", "2"))
        check_choice("the config's activation", entry(config, "activation"), ("snake", "snakebeta"))
        self.has_beta = config["activation"] == "snakebeta"
        self.log_scale = as_flag("the config's snake_logscale", entry(config, "snake_logscale"))
        self.ends_in_tanh, ends_in_bias = (
            as_flag(f"the config's {key}", config.get(key, True))
            for key in ("use_tanh_at_final", "use_bias_at_final")
        )
        mels, channels = (
            as_count(f"the config's {key}", entry(config, key))
            for key in ("num_mels", "upsample_initial_channel")
        )
        self.first = Convolution("conv_pre", mels, channels, 7)

        self.stages: list[tuple[Convolution, list[Block]]] = []
        blocks = _pairs(config, "resblock_kernel_sizes", "resblock_dilation_sizes")
        for i, (rate, width) in enumerate(
            _pairs(config, "upsample_rates", "upsample_kernel_sizes")
        ):
            if as_count("an upsample kernel size", width) < rate or channels < 2:
                raise ValueError(
                    f"the config cannot halve {channels} channels at rate {rate} with width {width}"
                )
            up = Convolution(f"ups.{i}.0", channels, channels // 2, width, rate=rate)
            channels //= 2
            names = (f"resblocks.{i * len(blocks) + j}" for j in range(len(blocks)))
            kind = str(config["resblock"])
            self.stages.append(
                (
                    up,
                    [
                        _block(name, kind, channels, *b)
                        for name, b in zip(names, blocks, strict=True)
                    ],
                )
            )

        self.last_activation = Activation("activation_post", channels)
        self.last = Convolution("conv_post", channels, 1, 7, has_bias=ends_in_bias)

    def layers(self) -> Iterator[Activation | Convolution]:
        yield self.first
        for up, blocks in self.stages:
            yield up
            yield from (
                layer for block in blocks for branch in block for pair in branch for layer in pair
            )
        yield from (self.last_activation, self.last)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape, by its name in a checkpoint with the weight norm folded."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in self.layers():
            if isinstance(layer, Activation):
                for name in ("alpha", "beta")[: 1 + self.has_beta]:
                    shapes[f"{layer.name}.act.{name}"] = (layer.channels,)
                continue
            sides = (layer.inputs, layer.outputs) if layer.rate else (layer.outputs, layer.inputs)
            shapes[f"{layer.name}.weight"] = (*sides, layer.width)
            if layer.has_bias:
                shapes[f"{layer.name}.bias"] = (layer.outputs,)
        return shapes


def _pairs(config: Config, counts: str, others: str) -> list[tuple[int, Any]]:
    left, right = entry(config, counts), entry(config, others)
    if not all(isinstance(v, list | tuple) for v in (left, right)) or not 0 < len(left) == len(
        right
    ):
        raise ValueError(
            f"the config's {counts} and {others} must be lists of one length, got {left}, {right}"
        )
    return [
        (as_count(f"each of the config's {counts}", a), b) for a, b in zip(left, right, strict=True)
    ]


def _block(name: str, kind: str, channels: int, width: int, dilations: Any) -> Block:
    if width % 2 == 0 or not isinstance(dilations, list | tuple):
        raise ValueError(
            f"a block needs an odd kernel size and a list of dilations, got {width} and {dilations}"
        )
    groups = ["convs1", "convs2"] if kind == "1" else ["convs"]
    return [
        [
            (
                Activation(f"{name}.activations.{len(groups) * i + j}", channels),
                Convolution(
                    f"{name}.{group}.{i}",
                    channels,
                    channels,
                    width,
                    1 if j else as_count("a dilation", dilation),
                ),
            )
            for j, group in enumerate(groups)
        ]
        for i, dilation in enumerate(dilations)
    ]
