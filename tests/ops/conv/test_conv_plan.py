"""The convolutions' planners for Hopper, which need no GPU."""

import ctypes
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import native
from jaxkern.ops.conv.kernels import residual_unit
from support import CONVOLUTION_SIZES, FEW_ROW_SIZES, SHORT_CLIP_SIZES

SHARED_BYTES, MULTIPROCESSORS = 227 << 10, 132


class Layer(NamedTuple):
    batch: int
    steps: int
    inputs: int
    outputs: int
    taps: int
    dilation: int = 1
    stride: int = 1
    upsampling: int = 1
    is_float: bool = False
    has_snake: bool = False
    is_activated: bool = False
    has_residual: bool = False

    def backward(self):
        return self._replace(inputs=self.outputs, outputs=self.inputs, has_residual=False)


class Tiling(NamedTuple):
    """A tile has `steps` of each of `clips`, in its `rows`. Those for few rows count from -1."""

    is_short: bool
    tile: int
    splits: int
    clips: int
    steps: int
    rows: int
    taps: int
    copied_steps: int
    stages: int
    shared_bytes: int


@cache
def planners():
    folder = native.SOURCE / "ops/conv/sm90"
    sources = [*sorted(folder.glob("*.cc")), Path(__file__).with_name("plans.cc")]
    return ctypes.CDLL(str(native.built("conv_plans", sources)))


def call(name, layers, *others):
    sizes = np.int64(layers)
    return getattr(planners(), name)(sizes.ctypes, *others)


def plan(*layers):
    """The count of launches, then each layer's tiling."""
    written = np.zeros((len(layers), len(Tiling._fields)), np.int64)
    return call("plan_layers", layers, len(layers), written.ctypes), *map(
        Tiling._make, written.tolist()
    )


def plan_gradient(layer):
    written = np.zeros(len(Tiling._fields), np.int64)
    call("plan_gradient", layer, written.ctypes)
    return Tiling._make(written.tolist())


def random_layer(rng):
    def size(most):
        return int(most ** rng.random())

    period = {rng.choice(["stride", "upsampling"]): rng.choice([2, 5, 8])}
    return Layer(
        size(3000), size(100_000), 8 * size(300), 8 * size(300), size(50),
        **(period if rng.random() < 0.3 else {"dilation": size(300)}),
        **{name: rng.random() < 0.3 for name in Layer._fields[-4:]},
    )  # fmt: skip


def test_every_plan_fits_the_hardware(rng):
    for _ in range(400):
        layer = random_layer(rng)
        others = (layer._replace(taps=rng.integers(1, 12)) for _ in range(rng.integers(3)))
        _, *tilings = plan(layer, *others)
        assert all(each.splits <= 8 and each.clips <= layer.batch for each in tilings), layer
        for each in *tilings, plan_gradient(layer):
            assert each.shared_bytes <= SHARED_BYTES and each.stages >= 2, layer
            assert 0 < each.clips * each.steps <= each.rows and each.copied_steps <= 256, layer


def test_a_layer_of_one_tap_takes_its_clips_as_one():
    assert plan(Layer(512, 64, 768, 768, 1)) == plan(Layer(1, 512 * 64, 768, 768, 1))


def features(sizes):
    """Of the plans that the tests named `test_every_tile` take at those sizes."""

    def options(tiling):
        return tiling.tile, f"split {tiling.splits > 1}", f"interleaved {tiling.clips > 1}"

    for is_float in FLAGS:
        layer = Layer(*sizes, is_float=is_float, has_residual=True)
        activated = layer._replace(is_activated=True, has_residual=False)
        for each in layer, layer.backward(), activated, activated.backward():
            if (tiling := plan(each)[1]).is_short:
                yield from (("short", is_float, option) for option in options(tiling))
            else:
                yield "long", each.is_activated, tiling.tile
        yield from (("gradient", is_float, option) for option in options(plan_gradient(layer)))


FLAGS = False, True
OPTIONS = [*range(5), *(f"{name} {flag}" for name in ("split", "interleaved") for flag in FLAGS)]
WANTED = {*product(["long"], FLAGS, range(10)), *product(["short", "gradient"], FLAGS, OPTIONS)}


def test_the_gpu_s_test_sizes_take_every_kind_of_plan():
    assert WANTED.difference(*map(features, CONVOLUTION_SIZES + SHORT_CLIP_SIZES)) == set()


def test_a_product_of_few_rows_has_a_kernel_of_its_own():
    assert [plan(Layer(*sizes))[1].tile for sizes in FEW_ROW_SIZES] == [-1, -1, -2]
    for layer in Layer(256, 1, 512, 3072, 1), Layer(1, 1, 512, 512, 1, has_snake=True):
        assert plan(layer)[1].tile >= 0


def test_a_short_clip_s_sum_is_split_over_most_of_the_gpu():
    _, tiling = plan(Layer(1, 64, 768, 768, 11, 3))
    assert tiling.is_short and tiling.splits * 768 // 64 > MULTIPROCESSORS / 2


def test_many_short_clips_fill_the_tiles():
    layer = Layer(256, 20, 768, 768, 7, 3)
    for tiling in plan(layer)[1], plan_gradient(layer):
        used = layer.steps / (-(-layer.steps // tiling.steps) * tiling.steps)
        assert used * tiling.clips * tiling.steps > 0.8 * tiling.rows


@pytest.mark.parametrize(("steps", "taps"), [(1, 1), (3, 1), (4, 3), (7, 5), (10, 7)])
def test_taps_that_meet_only_the_padding_are_dropped(steps, taps):
    assert plan(Layer(8, steps, 256, 256, 7, 3))[1].taps == taps


@pytest.mark.parametrize(("steps", "launches"), [(64, 1), (512, 1), (100_000, 3)])
def test_short_branches_share_a_launch_with_the_longest_first(steps, launches):
    count, *tilings = plan(*(Layer(1, steps, 768, 768, taps) for taps in (3, 11, 7)))
    assert count == launches
    assert [each.taps for each in tilings] == ([11, 7, 3] if count == 1 else [3, 11, 7])


def test_every_unit_that_python_takes_fits():
    outputs, reach = residual_unit.MAX_OUTPUTS, residual_unit.MAX_RECEPTIVE_FIELD
    for has_snake, most in enumerate(
        [residual_unit.MAX_ELU_CHANNELS, residual_unit.MAX_SNAKE_CHANNELS]
    ):
        for middle in range(8, most + 1, 8):
            first = Layer(1, 1000, 512, middle, 2, reach)
            second = Layer(1, 1000, middle, outputs, 1, has_snake=has_snake)
            assert call("count_unit_bytes", [first, second]) <= SHARED_BYTES


@pytest.mark.parametrize("steps", [1, 640, 100_000])
def test_anti_aliased_branches_get_blocks_by_their_work(steps):
    blocks = np.zeros(3, np.int64)
    layers = [Layer(1, steps, 96, 96, taps) for taps in (3, 7, 11)]
    call("share_anti_alias_blocks", layers, 3, blocks.ctypes)
    boxes = -(-steps // 64)
    assert blocks.sum() == min(3 * boxes, MULTIPROCESSORS)
    assert blocks.max() <= boxes and (boxes < 100 or blocks[0] < blocks[1] < blocks[2])
