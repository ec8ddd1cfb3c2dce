"""`jax.export` with symbolic sizes, the programs that earlier releases stored, and JAX's cache."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxkern
import naive
from jaxkern._core.library import BINARIES
from jaxkern.models import bigvgan
from joint_layers import JOINT_ROWS
from op_table import BATCH, BIAS, ROWS, Operand, convolution, depthwise, taking
from streams import STREAM_ROWS
from subject import batch_mesh, every_pass, mesh_devices, shard, stored_arrays, value_and_gradients
from support import (
    PLATFORM,
    ROOT,
    TINY,
    assert_close,
    cache_counts_of_two_processes,
    needs_cuda_build,
    normal,
    printing_cache_counts,
)

rows = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
STORED = ROOT / "tests/data/exports"


def shape_of(operand, batch, time):
    """The table's axes of size 7 and 5 are time."""
    sizes = {7: time, 5: time + 2}
    first, *rest = (sizes.get(n, n) for n in operand.shape)
    return (first if operand.shared else batch, *rest)


def export_row(row, platform):
    sizes = export.symbolic_shape("batch, time")
    types = [
        jax.ShapeDtypeStruct(shape_of(o, *sizes), np.int32 if o.high else np.float32)
        for o in row.operands
    ]
    f = jax.jit(partial(row.function, implementation=row.implementation_on(platform)))
    return export.export(f, platforms=[platform], disabled_checks=jaxkern.export_checks())(*types)


def sample(row, rng, batch, time):
    return [Operand(shape_of(o, batch, time), high=o.high).sample(rng) for o in row.operands]


def assert_is_the_formula(exported, row, arrays):
    formula = partial(row.function, implementation="xla")
    row.assert_close(*(value_and_gradients(f, row)(*arrays) for f in (exported.call, formula)))


@rows
def test_a_round_trip_with_symbolic_batch_and_time(row, rng):
    exported = export.deserialize(export_row(row, PLATFORM).serialize(vjp_order=1))
    for batch, time in [(1, 1), (3, 300)]:
        assert_is_the_formula(exported, row, sample(row, rng, batch, time))


@needs_cuda_build
@rows
def test_a_symbolic_export_for_cuda_has_the_kernels(row):
    exported = export_row(row, "cuda")
    for program, kernels in ((exported, row.fused or row.forward), (exported.vjp(), row.cotangent)):
        assert all(f"@jaxkern_{kernel}_v" in program.mlir_module() for kernel in kernels)


@rows
def test_a_symbolic_export_on_sharded_input(row, rng):
    arrays = sample(row, rng, BATCH, 9)
    sharded, _ = shard(row, arrays, batch_mesh(jax.sharding.AxisType.Auto))
    platform = "cuda" if mesh_devices()[0].platform == "gpu" else "cpu"
    assert_is_the_formula(export_row(row, platform), row, sharded)


def test_the_generator_with_symbolic_batch_and_frames(rng):
    generator = bigvgan.load(TINY)
    f = jax.jit(lambda mel, lengths: generator(mel, lengths=lengths))
    shape = export.symbolic_shape("batch, frames, 20")
    types = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.int32)
    exported = export.export(f, disabled_checks=jaxkern.export_checks())(*types)
    arguments = normal(rng, (2, 9, 20)), np.int32([9, 4])
    assert_close(export.deserialize(exported.serialize()).call(*arguments), f(*arguments))


def test_without_the_checks_jax_refuses():
    with pytest.raises(ValueError, match="jaxkern_glu_v1"):
        export.export(jax.jit(jaxkern.geglu))(np.ones(8, np.float32))


def in_float16(x, kernel, **options):
    return jaxkern.conv1d(x.astype("float16"), kernel.astype("float16"), **options).astype(x.dtype)


def ragged(x, kernel, lengths, **options):
    leaky = {"input_activation": ("leaky_relu", 0.25), "activation": ("leaky_relu", 0.5)}
    return jaxkern.conv1d(x, kernel, lengths=lengths, padding="VALID", **leaky, **options)


def whole_depthwise(x, kernel, alpha, lengths, **options):
    options |= {"lengths": lengths, "groups": 2, "dilation": 2, "scale": 0.5}
    y = jaxkern.conv1d(x, kernel, input_activation=jaxkern.Snake(alpha), residual=(x, x), **options)
    return jaxkern.conv1d(y, kernel, input_activation=("leaky_relu", 0.25), stride=3, **options)


def in_blocks(x, kernel, **options):
    wide = jnp.tile(x, 64), jnp.tile(kernel, (1, 64, 64)) / 64
    return jaxkern.conv1d(*wide, groups=2, **options)[..., ::64]


# For attributes that the table's rows lack.
RAGGED = [Operand((2, 7, 1)), Operand((2, 1, 2), shared=True), Operand((2,), high=8)]
WIDE = [Operand((1, 5, 69)), Operand((2, 69, 88), shared=True)]
FOLDED = [Operand((1, 5, 2)), Operand((2, 2, 4), shared=True), Operand((4,), shared=True)]
STORED_ROWS = [
    *ROWS,
    *JOINT_ROWS,
    *STREAM_ROWS,
    replace(convolution("conv1d_spare", in_float16, WIDE), tolerance=4e-3),
    convolution("conv1d_ragged", ragged, RAGGED),
    convolution("conv1d_folded", taking("bias", op=jaxkern.conv1d), FOLDED),
    convolution("conv1d_in_blocks", in_blocks, [Operand((1, 7, 2)), RAGGED[1]]),
    depthwise(
        "conv1d_whole_depthwise", whole_depthwise, [Operand((2, 7, 2)), RAGGED[1], BIAS, RAGGED[2]]
    ),
]


def store(platform, version, names):
    """Adds a stored export of those rows, as each new target or attribute must. Replace none."""
    chosen = [row for row in STORED_ROWS if row.name in names]

    def f(operands):
        return {
            r.name: every_pass(r, r.implementation_on(platform))(*operands[r.name]) for r in chosen
        }

    exporter = export.export(
        jax.jit(f), platforms=[platform], disabled_checks=jaxkern.export_checks()
    )
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps source paths out of it
    exported = exporter({row.name: stored_arrays(row) for row in chosen})
    with (STORED / f"{platform}_v{version}.bin").open("xb") as file:
        file.write(exported.serialize())


@pytest.mark.halved
@pytest.mark.parametrize("path", sorted(STORED.glob("*.bin")), ids=lambda path: path.stem)
def test_a_stored_export_still_runs(every_kernel, path):
    platform = path.stem.partition("_")[0]
    exported = export.deserialize(bytearray(path.read_bytes()))
    if platform == "cuda" and PLATFORM != "cuda":  # the naive launchers stand in for the GPU's
        platform, exported = "cpu", replace(exported, platforms=("cpu",))
    names = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0][0]
    stored_rows = [row for row in STORED_ROWS if row.name in names]
    operands = {row.name: stored_arrays(row) for row in stored_rows}
    with jax.default_device(jax.devices(platform)[0]):
        results = exported.call(operands)
    for row in stored_rows:
        row.assert_close(results[row.name], jax.jit(every_pass(row, "xla"))(*operands[row.name]))


@pytest.mark.parametrize(("version", "name"), [(1, "conv1d_after_elu"), (2, "conv1d_depthwise")])
def test_a_stored_export_for_an_auto_mesh_still_runs(version, name):
    """It is the CUDA program of `value_and_gradients`, with its batch on four devices."""
    (row,) = [row for row in ROWS if row.name == name]
    exported = export.deserialize(
        bytearray((STORED / f"auto_mesh/cuda_v{version}.bin").read_bytes())
    )
    assert "has_shard_axis" in exported.mlir_module()
    mesh = jax.make_mesh(
        (4,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    with naive.kernels(), jax.default_device(jax.devices("cpu")[0]):
        results = replace(exported, platforms=("cpu",)).call(
            *shard(row, stored_arrays(row), mesh)[0]
        )
        formula = value_and_gradients(partial(row.function, implementation="xla"), row)
        assert_close(results, formula(*stored_arrays(row)))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_cuda_build)])
def test_every_target_is_in_a_stored_export(platform):
    paths = STORED.glob(f"{platform}_*.bin")
    text = "".join(export.deserialize(bytearray(p.read_bytes())).mlir_module() for p in paths)
    assert {
        target for target in BINARIES[platform].targets if f"@{target.full_name()}(" not in text
    } == set()


def run_every_row():
    with printing_cache_counts():
        for row in ROWS:
            f = every_pass(row, row.implementation_on(PLATFORM))
            jax.block_until_ready(jax.jit(f)(*stored_arrays(row)))


@pytest.mark.halved
def test_a_second_process_hits_the_persistent_cache(tmp_path):
    first, (hits, misses) = cache_counts_of_two_processes(run_every_row, tmp_path)
    assert misses == 0 and hits == sum(first) >= len(ROWS)
