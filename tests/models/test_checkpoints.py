"""Reading published checkpoints, and saving."""

import json
import os
import pickle
import random
import shutil
import tempfile
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_reference as reference
from jaxkern.models import bigvgan
from jaxkern.models.checkpoint.torch_file import open_torch_file
from jaxkern.models.config import read_config
from support import ROOT, TINY, assert_close, assert_same_bits, run_python

torch = reference.torch
PT, SAVED = "bigvgan_generator.pt", "bigvgan_generator.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "größe 音", copy_function=shutil.copyfile)


@pytest.fixture
def state():
    return torch.load(TINY / PT, weights_only=True)["generator"]


def folded(state):
    result = {key: value for key, value in state.items() if not key.endswith(("_g", "_v"))}
    for name in (key.removesuffix("_g") for key in state if key.endswith("_g")):
        g, v = state[f"{name}_g"].double(), state[f"{name}_v"].double()
        result[name] = g * v / v.norm(dim=(1, 2), keepdim=True)
    return result


def parameters(state):
    return {
        key: value.double().numpy() for key, value in folded(state).items() if "filter" not in key
    }


def parametrized(state):
    new = {
        "weight_g": "parametrizations.weight.original0",
        "weight_v": "parametrizations.weight.original1",
    }
    return {
        f"{name}.{new.get(end, end)}": v
        for key, v in state.items()
        for name, end in [key.rsplit(".", 1)]
    }


def as_views(state):
    """Parameters that share one storage, at offsets and with strides."""
    pool = torch.cat([value.transpose(0, -1).flatten() for value in state.values()])
    pieces = pool.split([value.numel() for value in state.values()])
    return {
        key: torch.nn.Parameter(piece.view(value.transpose(0, -1).shape).transpose(0, -1))
        for (key, value), piece in zip(state.items(), pieces, strict=True)
    }


@pytest.mark.parametrize("spell", [dict, parametrized, folded, as_views])
@pytest.mark.parametrize("wrapped", [True, False])
def test_spellings(folder, state, spell, wrapped):
    torch.save({"generator": spell(state), "steps": 5} if wrapped else spell(state), folder / PT)
    assert_close(bigvgan.load(folder).params, parameters(state), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_storage(folder, state, dtype):
    state = {key: value.to(getattr(torch, dtype)) for key, value in state.items()}
    torch.save(state, folder / PT)
    assert_close(bigvgan.load(str(folder)).params, parameters(state), 1e-6)


def test_loading_does_not_import_torch():
    code = """
import sys
from jaxkern.models import bigvgan
bigvgan.load(sys.argv[1])
assert "torch" not in sys.modules
"""
    process = run_python("-c", code, TINY)
    assert process.returncode == 0, process.stderr


def test_a_file_cannot_run_code(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"generator": Trap()}, folder / PT)
    with pytest.raises(ValueError, match="has no generator"):
        bigvgan.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "strides", "message"),
    [
        (1, (1,), "reaches element 25"),
        (0, (2,), "reaches element 47"),
        (23, (-1,), "malformed"),
        (0, (), "not a readable"),
    ],
)
def test_a_view_outside_its_storage(folder, state, offset, strides, message):
    rebuild, (storage, *_) = state["conv_pre.bias"].clone().__reduce_ex__(2)

    class View:
        def __reduce__(self):
            return rebuild, (storage, offset, (24,), strides, False, {})

    torch.save({**state, "conv_pre.bias": View()}, folder / PT)
    with pytest.raises(ValueError, match=message):
        bigvgan.load(folder)


def test_a_storage_that_is_too_short(folder):
    with zipfile.ZipFile(TINY / PT) as source, zipfile.ZipFile(folder / PT, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: -4 if name.endswith("data/0") else None])
    with pytest.raises(ValueError, match="data/0 does not hold the"):
        bigvgan.load(folder)


@pytest.mark.parametrize("name", [PT, SAVED, "config.json"])
@pytest.mark.parametrize("damage", ["truncated", "Git LFS pointer"])
def test_damaged_files_are_named(folder, name, damage):
    if name == SAVED:
        bigvgan.save(bigvgan.load(folder), folder)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    (folder / name).write_bytes(
        (folder / name).read_bytes()[:-300] if damage == "truncated" else pointer
    )
    cause = "" if (name, damage) == ("config.json", "truncated") else damage
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        bigvgan.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ups.1.0.bias": None}, "has no tensor ups.1.0.bias"),
        ({"conv_pre.weight_g": None}, "has no tensor conv_pre.weight_g"),
        (
            {"conv_pre.bias": np.ones(5)},
            r"conv_pre.bias has shape \(5,\), but its config calls for \(24,\)",
        ),
        (
            {"conv_post.bias": np.ones(1)},
            "has conv_post.bias, which its config has no place for",
        ),
        (
            {"activation_post.upsample.filter": np.ones((1, 1, 12))},
            "is not the filter that this model has built in",
        ),
    ],
)
def test_weights_that_disagree_with_the_config(folder, state, changes, message):
    torch.save(
        {k: torch.as_tensor(v) for k, v in {**state, **changes}.items() if v is not None},
        folder / PT,
    )
    with pytest.raises(ValueError, match=message):
        bigvgan.load(folder)


def rewrite_members(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def error_in_bounded_memory(folder):
    tracemalloc.start()
    try:
        bigvgan.load(folder)
    except ValueError as error:
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20


@settings(max_examples=4 * settings.default.max_examples)
@given(
    st.sampled_from(["config.json", PT, "data.pkl", SAVED]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=9)), min_size=1),
)
def test_a_corrupt_checkpoint_loads_or_is_named(name, edits):
    def corrupt(data):
        for place, removed, inserted in edits:
            start = int(place**4 * len(data))  # most structure is near the start
            data = data[:start] + inserted + data[start + removed :]
        return data

    with tempfile.TemporaryDirectory() as temporary:
        source = ROOT / "tests/data/format_1" if name == SAVED else TINY
        folder = shutil.copytree(source, Path(temporary, "x"), copy_function=shutil.copyfile)
        if name == "data.pkl":  # with a valid checksum, so that the damage reaches the unpickler
            rewrite_members(folder / PT, lambda n, data: corrupt(data) if name in n else data)
        else:
            (folder / name).write_bytes(corrupt((folder / name).read_bytes()))
        error = error_in_bounded_memory(folder)
    assert error is None or str(folder) in error


def test_a_small_file_that_unpacks_to_a_huge_one(folder):
    def inflate(name, data):
        return bytes(100 << 20) if name.endswith("/data/0") else data

    rewrite_members(folder / PT, inflate, zipfile.ZIP_DEFLATED)
    assert "claims to unpack to" in error_in_bounded_memory(folder)


def test_a_small_storage_under_a_huge_tensor(folder, state):
    torch.save({**state, "conv_pre.bias": torch.zeros(1).expand(2**40)}, folder / PT)
    assert "is larger than" in error_in_bounded_memory(folder)


def test_a_config_nested_without_end(folder):
    (folder / "config.json").write_text("[" * 100_000)
    assert "config.json" in error_in_bounded_memory(folder)


def test_a_yaml_config_whose_aliases_multiply(tmp_path):
    lines = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 10)}]" for n in range(12)]
    (path := tmp_path / "config.yaml").write_text("\n".join(["k0: &k0 [1]", *lines]))
    with pytest.raises(ValueError, match=r"config\.yaml: the config is over the limit"):
        read_config(path)


def test_a_missing_file_is_named(folder):
    (folder / PT).unlink()
    with pytest.raises(FileNotFoundError, match=PT):
        bigvgan.load(folder)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_save_round_trips_and_gives_torch_the_published_keys(folder, state, dtype):
    generator = jax.tree.map(lambda p: 2 * p, bigvgan.load(folder, dtype=dtype))
    generator.params["conv_pre.weight"] = generator.params["conv_pre.weight"].at[3].set(0)
    bigvgan.save(generator, folder)
    loaded = bigvgan.load(folder, dtype=dtype)
    assert loaded.config == generator.config
    assert_same_bits(loaded, generator)
    saved = pytest.importorskip("safetensors.torch").load_file(folder / SAVED)
    assert {k: v.shape for k, v in saved.items()} == {k: v.shape for k, v in state.items()}
    assert_close(parameters(saved), generator.params, 1e-6)


def test_format_1_still_opens():
    """The stored folder is a generator whose parameter number n counts up from n in eighths."""
    params = bigvgan.load(ROOT / "tests/data/format_1").params
    assert len(params) == 12
    for n, name in enumerate(sorted(params)):
        assert_same_bits(params[name].ravel(), np.float32(n + np.arange(params[name].size) / 8))


def test_a_later_format_is_refused(folder):
    safetensors.numpy.save_file({}, folder / SAVED, {"jaxkern_format": "2"})
    with pytest.raises(ValueError, match="format version 2; upgrade"):
        bigvgan.load(folder)


@pytest.mark.parametrize("failing_file", [1, 2])
def test_an_interrupted_save_leaves_the_earlier_files(folder, monkeypatch, failing_file):
    generator = bigvgan.load(folder)
    bigvgan.save(generator, folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    calls = []

    def interrupt(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_file:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    changed = bigvgan.Generator(
        {**generator.config, "note": 1}, jax.tree.map(jnp.cos, generator.params)
    )
    with pytest.raises(KeyboardInterrupt):
        bigvgan.save(changed, folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_saving_parameters_that_disagree_with_the_config(tmp_path):
    generator = bigvgan.Generator(json.loads((TINY / "config.json").read_text()), {})
    with pytest.raises(ValueError, match="disagrees with its config"):
        bigvgan.save(generator, tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "dtype", "message"),
    [
        ("conv_pre.bias", np.inf, "float32", "conv_pre.bias is not finite"),
        ("ups.0.0.weight_v", np.nan, "float32", "ups.0.0.weight_v is not finite"),
        ("ups.0.0.weight_v", 0, "float32", "ups.0.0.weight_v has a row of zeros"),
        ("conv_pre.bias", 1e6, "float16", "conv_pre.bias, as float16, is not finite"),
    ],
)
def test_weights_that_are_not_finite(folder, state, key, value, dtype, message):
    state[key][0] = value
    torch.save(state, folder / PT)
    with pytest.raises(ValueError, match=message):
        bigvgan.load(folder, dtype=dtype)


def test_a_model_that_has_diverged_does_not_replace_a_saved_one(folder):
    generator = bigvgan.load(folder)
    bigvgan.save(generator, folder)
    diverged = {**generator.params, "conv_pre.bias": jnp.full(24, jnp.nan)}
    with pytest.raises(ValueError, match=r"conv_pre\.bias.* is not finite"):
        bigvgan.save(bigvgan.Generator(generator.config, diverged), folder)
    assert_same_bits(bigvgan.load(folder), generator)


def test_a_negated_view(folder, state):
    view = torch._neg_view(state["conv_pre.bias"])
    torch.save({**state, "conv_pre.bias": view}, folder / PT)
    assert_same_bits(bigvgan.load(folder).params["conv_pre.bias"], view.resolve_neg().numpy())


def test_a_shared_storage_is_read_once(tmp_path, monkeypatch):
    pool = torch.arange(4000.0)
    torch.save(list(pool.split(4)), tmp_path / PT)
    opened, original = [], zipfile.ZipFile.open

    def spy(archive, name, *options, **keywords):
        opened.append(name)
        return original(archive, name, *options, **keywords)

    monkeypatch.setattr(zipfile.ZipFile, "open", spy)
    with open_torch_file(tmp_path / PT) as tensors:
        assert_same_bits(np.concatenate(list(map(np.asarray, tensors))), pool.numpy())
    assert sum("/data/" in name for name in opened) == 1


def replace_pickle(folder, data):
    rewrite_members(folder / PT, lambda name, old: data if name.endswith("data.pkl") else old)


COLLIDING = {n * (2**61 - 1): 0 for n in range(5000)}
COSTLY_PICKLES = {
    # The key of a dict: a pair of pairs, 60 deep, whose halves are one object.
    "doubling": (b"\x80\x02}K\x00" + b"q\x00h\x00\x86" * 60 + b"Ns.", "limit of 64 MiB"),
    "duplicating": (b"\x80\x02}K\x00" + b"2\x86" * 60 + b"Ns.", "limit of 64 MiB"),
    "deep": (b"\x80\x02}K\x00" + b"\x85" * 1_000_000 + b"Ns.", "limit of 100"),
    "repeating": (pickle.dumps([list(range(10_000))] * 10_000, 2), "limit of 64 MiB"),
    "colliding": (pickle.dumps(COLLIDING, 2), "limit of 4096 keys"),
}


@pytest.mark.parametrize("name", COSTLY_PICKLES)
def test_a_small_pickle_that_would_take_long(folder, name):
    data, message = COSTLY_PICKLES[name]
    replace_pickle(folder, data)
    assert message in error_in_bounded_memory(folder)


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner).map(lambda items: [*items, *items])
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner)
    ),
    max_leaves=20,
)


@settings(max_examples=4 * settings.default.max_examples)
@given(PLAIN_DATA, st.integers(2, 5))
def test_whatever_plain_data_torch_saves_is_read_back(data, protocol):
    with tempfile.TemporaryDirectory() as temporary:
        torch.save(data, path := Path(temporary, PT), pickle_protocol=protocol)
        with open_torch_file(path) as contents:
            assert contents == data


OPCODES = [
    *(bytes([code]) for code in b"()]}0125NRQbtldaesu\x85\x86\x87\x81\x8f\x90\x91\x94"),
    *(opcode + bytes([n]) for opcode in (b"q", b"h", b"K") for n in range(3)),
    b"X\x01\0\0\0000",
    b"ccollections\nOrderedDict\n",
    b"ctorch\nFloatStorage\n",
    b"cos\nsystem\n",
    b"ctorch._utils\n_rebuild_tensor_v2\n",
]


@settings(max_examples=8 * settings.default.max_examples)
@given(st.lists(st.tuples(st.lists(st.sampled_from(OPCODES)), st.sampled_from([1, 1, 50, 3000]))))
def test_any_program_of_opcodes_is_refused_by_name(runs):
    program = b"".join(b"".join(opcodes) * count for opcodes, count in runs)[:20_000]
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(TINY, Path(temporary, "x"), copy_function=shutil.copyfile)
        replace_pickle(folder, b"\x80\x04}q\x00K\x01q\x01" + program + b".")
        assert PT in error_in_bounded_memory(folder)


def numbered(generator, n):
    """A model whose config and weights both tell `n`."""
    params = {**generator.params, "conv_pre.bias": np.full(24, n, np.float32)}
    return bigvgan.Generator({**generator.config, "number": n}, params)


def number_in(folder):
    generator = bigvgan.load(folder)
    assert generator.params["conv_pre.bias"][0] == generator.config["number"]
    return generator.config["number"]


def test_saves_and_loads_that_race(tmp_path, monkeypatch):
    generator, original = bigvgan.load(TINY), os.replace

    def slowly(*paths):
        original(*paths)
        time.sleep(random.random() / 100)

    def work(n):
        bigvgan.save(numbered(generator, n), tmp_path)
        return number_in(tmp_path)

    monkeypatch.setattr(os, "replace", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) <= set(range(24))
    assert sorted(os.listdir(tmp_path)) == [SAVED, "config.json"]


@pytest.mark.parametrize("step", range(4))
def test_a_save_that_is_killed(tmp_path, step):
    """It dies just before one of its two syncs or two renames."""
    generator = bigvgan.load(TINY)
    bigvgan.save(numbered(generator, 1), tmp_path / "model")
    bigvgan.save(numbered(generator, 2), tmp_path / "next")
    code = """
import itertools, os, sys
from jaxkern.models import bigvgan
steps = itertools.count()
def mortal(f):
    return lambda *args: os.kill(os.getpid(), 9) if next(steps) == int(sys.argv[1]) else f(*args)
os.fsync, os.replace = mortal(os.fsync), mortal(os.replace)
bigvgan.save(bigvgan.load(sys.argv[2]), sys.argv[3])
"""
    process = run_python("-c", code, str(step), tmp_path / "next", tmp_path / "model")
    assert process.returncode == -9, process.stderr
    assert number_in(tmp_path / "model") == (2 if step == 3 else 1)
    bigvgan.save(numbered(generator, 3), tmp_path / "model")
    assert number_in(tmp_path / "model") == 3
    assert sorted(os.listdir(tmp_path / "model")) == [SAVED, "config.json"]
