"""The cases of each op: a quick pair for `jaxkern`, and full tables for `jaxkern bench`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import Case, Input, Mode

DTYPES = (jnp.float32, jnp.bfloat16)
TRAINING: tuple[Mode, ...] = ("forward", "forward + gradient")


@dataclass(frozen=True)
class Suite:
    """`quick` is small enough for any CPU. So is `cpu`, which stands in for `gpu` there."""

    quick: Callable[[Mode], Case]
    gpu: Callable[[], Iterator[Case]]
    cpu: Callable[[], Iterator[Case]]


def _snake(b: int, c: int, t: int, channel_axis: int, dtype: DTypeLike, mode: Mode) -> Case:
    x = Input((b, t, c) if channel_axis == -1 else (b, c, t), dtype)
    parameter = Input((c,), jnp.float32, scale=0.5)
    return Case(
        f"{list(x.shape)}, channels {'last' if channel_axis == -1 else 'first'}",
        partial(jaxkern.anti_alias_snake, log_scale=True, channel_axis=channel_axis),
        [x, parameter, parameter],
        mode,
        traffic=x.bytes * (2 if mode == "forward" else 5),
    )


def _snake_gpu() -> Iterator[Case]:
    stages = [(192, 8192), (768, 1024), (48, 32768), (24, 65536), (192, 8191)]
    modes: tuple[Mode, ...] = (*TRAINING, "jvp")
    for (c, t), axis, mode, dtype in product(stages, (-2, -1), modes, DTYPES):
        yield _snake(32, c, t, axis, dtype, mode)


def _snake_cpu() -> Iterator[Case]:
    for axis, mode in product((-2, -1), TRAINING):
        yield _snake(1, 96, 16384, axis, jnp.float32, mode)


SUITES = {
    "anti_alias_snake": Suite(
        partial(_snake, 1, 96, 16384, -1, jnp.float32), _snake_gpu, _snake_cpu
    ),
}
