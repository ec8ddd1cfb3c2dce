"""The Hopper product's planner, which needs no GPU."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import native
from jaxkern import matmul
from jaxkern.bench.timer import kernel_times
from jaxkern.ops.matmul import call
from support import GATED_SIZES, PRODUCT_SIZES, is_hopper


class Launch(NamedTuple):
    m: int
    n: int
    tile: int
    splits: int
    cluster: int
    thin_edge: int


@cache
def planner():
    sources = [native.SOURCE / "ops/matmul/sm90/plan.cc", Path(__file__).with_name("plans.cc")]
    return ctypes.CDLL(str(native.built("plans", sources))).plan_product


def launches(size, kind, b_transposed=False):
    """`kind` is "tf32" or "highest" for float32, and any other key of `WANTED` for bfloat16."""
    m, k, n = size
    room = call._partial_sums(m * n * (1 + (kind == "gated")), k)
    room += (k + -k % 32) * {"tf32": n * (not b_transposed), "highest": 2 * (m + n)}.get(kind, 0)
    flags = [kind in kinds for kinds in ("tf32 highest", "highest", "activated gated", "gated")]
    written = (ctypes.c_int64 * 12)()
    count = planner()(
        *map(ctypes.c_int64, size), *flags, b_transposed, ctypes.c_int64(room), written
    )
    return [Launch(*written[6 * n : 6 * n + 6]) for n in range(count)]


def features(size, kind):
    for b_transposed in (False, True):
        first, *rest = each = launches(size, kind, b_transposed)
        if rest:
            yield "peeled rows" if first.m < size[0] else "peeled columns"
        for launch in each:
            yield launch.tile
            yield from [("cluster", launch.tile)] * (launch.cluster > 1)
            yield from ["split"] * (launch.splits > 1)
            has_waves = launch.m * launch.n > 132 * 128 * 256
            yield from ["thin"] * launch.thin_edge + ["thin waves"] * (launch.thin_edge * has_waves)


PEELED = {"peeled rows", "peeled columns"}
# The tiles' indices are those of `for_each_tile`.
WANTED = {
    "bare": {*range(6, 11), ("cluster", 6), ("cluster", 10), "split", "thin waves", *PEELED},
    "activated": {*range(6), ("cluster", 0), ("cluster", 1), ("cluster", 3), "thin waves", *PEELED},
    "gated": {0, 2, 3, 4, ("cluster", 0), ("cluster", 3), "split", "peeled columns"},
    "tf32": {*range(5), ("cluster", 1), ("cluster", 3), "split", "thin"},
    "highest": {0, 1, ("cluster", 0), "split"},
}


@pytest.mark.parametrize("kind", WANTED)
def test_the_sizes_that_a_gpu_tests_take_every_kind_of_plan(kind):
    sizes = GATED_SIZES if kind == "gated" else PRODUCT_SIZES
    assert WANTED[kind] - {feature for size in sizes for feature in features(size, kind)} == set()


@pytest.mark.parametrize("kind", ["bare", "activated"])
@pytest.mark.parametrize("size", [(5000, 3072, 9000), (4096, 4096, 4104), (4096, 768, 50264)])
def test_blocks_share_the_loads_of_lines_that_start_in_the_middle_of_a_sector(size, kind):
    assert launches(size, kind)[0].cluster == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("bare", "bfloat16", {}),
        ("activated", "bfloat16", {"activation": "relu"}),
        ("tf32", "float32", {}),
        ("highest", "float32", {"precision": "highest"}),
    ],
    ids=["bare", "activated", "tf32", "highest"],
)
def test_a_hopper_launches_those_tiles(kind, dtype, options):
    if not is_hopper() or jax.devices()[0].core_count != 132:
        pytest.skip("needs a Hopper GPU of 132 multiprocessors, and a build for it")

    @jax.jit
    def f(a, b, transposed):
        return [matmul(a, w, implementation="ffi", **options) for w in (b, transposed.T)]

    names = {
        name
        for m, k, n in PRODUCT_SIZES
        for name, _ in kernel_times(f, [np.ones(s, dtype) for s in ((m, k), (k, n), (n, k))])
    }
    tiles = {f for size in PRODUCT_SIZES for f in features(size, kind) if isinstance(f, int)}
    assert sum("matmul_kernel" in name for name in names) == len(tiles), names
    assert any("reduce_splits" in name for name in names)
    assert not any("matmul_shared" in name for name in names)
