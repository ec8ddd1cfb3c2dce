"""Checkpoints as people have them, each written by torch, load to the same weights."""

import argparse
import collections
import enum
import importlib
import json
import random
import shutil
import sys
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import torch_reference as reference
from jaxkern.models import bigvgan
from support import TINY, assert_same_bits

torch = reference.torch
save_file = pytest.importorskip("safetensors.torch").save_file
PT = "bigvgan_generator.pt"
CONFIG = json.loads((TINY / "config.json").read_text())
STATE = torch.load(TINY / PT, weights_only=True)["generator"]


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "größe [音]").mkdir()
    shutil.copyfile(TINY / "config.json", path / "config.json")
    return path


def prefixed(prefix, factor=1):
    return {prefix + key: factor * value for key, value in STATE.items()}


def assert_loads(source, **options):
    generator = bigvgan.load(source, **options)
    assert generator.config == CONFIG
    assert_same_bits(generator, bigvgan.load(TINY))


def write_training_folder(folder):
    for steps in (50_000, 100_000_000, 99_950_000):
        torch.save({"generator": STATE if steps == 10**8 else {}}, folder / f"g_{steps:08d}")
        torch.save({"mpd": {"weight": torch.ones(3)}, "steps": steps}, folder / f"do_{steps:08d}")
    for name in ("g_200000000.tmp", "._g_200000000", "do_200000000"):
        (folder / name).write_text("no weights")
    (folder / "logs").mkdir()


def test_the_folder_that_training_writes(folder):
    write_training_folder(folder)
    assert_loads(folder)
    with pytest.raises(ValueError, match=r"do_00050000 has no generator.*\['mpd', 'steps'\]"):
        bigvgan.load(folder / "do_00050000")


@pytest.mark.parametrize("name", ["g_00050000", "best.PTH", "a b.ckpt", "x.zip", "x.safetensors"])
@pytest.mark.parametrize("write", [torch.save, save_file], ids=["torch", "safetensors"])
def test_a_weights_file_with_any_suffix(folder, monkeypatch, name, write):
    torch.save({}, folder / PT)
    write(prefixed(""), folder / name)
    assert_loads(folder / name)
    monkeypatch.chdir(folder)
    assert_loads(name)


def test_a_folder_s_only_weights_file(folder):
    for name in ("model.safetensors", "._model.safetensors", "bigvgan_discriminator_optimizer.pt"):
        save_file(prefixed(""), folder / name)
    assert_loads(folder)
    save_file({}, folder / "other.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors and other\.safetensors; pass the"):
        bigvgan.load(folder)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
def test_keys_from_data_parallel_and_compiled_models(folder, prefix):
    torch.save({"generator": prefixed(prefix)}, folder / PT)
    assert_loads(folder)


def test_two_models_whose_keys_differ_only_by_a_wrapper(folder):
    torch.save({**STATE, **prefixed("module.", 2)}, folder / PT)
    with pytest.raises(ValueError, match=r"twice, once as module\."):
        bigvgan.load(folder)


def training_state():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    dtypes = ["uint8", "int8", "int16", "uint16", "complex64", "complex128", "float8_e4m3fn"]
    return {
        "steps": 5,
        "best": np.float64(0.5),
        "rng": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        "sampler": np.random.default_rng(0),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "tensors": [torch.ones(3).to(getattr(torch, dtype)) for dtype in dtypes],
        "others": [torch.ones(2, device="meta"), torch.zeros(0), torch.tensor(1)],
        "args": argparse.Namespace(out=Path("x"), device=torch.device("cpu"), dtype=torch.half),
        "seen": [{1}, b"x", torch.Size([2]), collections.defaultdict(list, a=[1])],
        "model": {"name": "settings, which are no weights"},
    }


@pytest.mark.parametrize(
    "keys",
    ["generator", "model", "state_dict", "generator model", "model_state_dict", "net_g", "G ema"],
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_state_dict_beside_the_rest_of_training(folder, keys, protocol):
    contents = STATE
    for key in keys.split():
        contents = {**training_state(), key: contents}
    torch.save(contents, folder / PT, pickle_protocol=protocol)
    assert_loads(folder)


@pytest.mark.parametrize("dtype", ["complex64", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("write", [torch.save, save_file], ids=["torch", "safetensors"])
def test_a_weight_of_another_type_is_named(folder, dtype, write):
    write({**prefixed(""), "conv_pre.bias": torch.ones(24).to(getattr(torch, dtype))}, folder / PT)
    with pytest.raises(ValueError, match=r"conv_pre\.bias is not a dense tensor of"):
        bigvgan.load(folder)


def test_a_zip_without_checksums(folder):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, folder / PT)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads(folder)


def test_a_zip_with_a_wrong_checksum(folder):
    weights = STATE["conv_pre.bias"].numpy().tobytes()
    (folder / PT).write_bytes((TINY / PT).read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(ValueError, match="Bad CRC"):
        bigvgan.load(folder)


@pytest.mark.parametrize("write", [torch.save, save_file], ids=["torch", "safetensors"])
def test_a_vocoder_inside_a_larger_model(folder, write):
    others = {**prefixed("tts.vocoder_ema.", 2), "lm.w": torch.ones(4).to(torch.float8_e4m3fn)}
    write({**others, **prefixed("tts.vocoder._orig_mod.")}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "tts"}')
    for prefix in ("tts.vocoder.", "tts.vocoder", "tts.vocoder._orig_mod."):
        assert_loads(folder, config=CONFIG, prefix=prefix)
    with pytest.raises(ValueError, match=r"has no 'resblock'.*pass another as `config`"):
        bigvgan.load(folder, prefix="tts.vocoder.")
    (folder / "config.json").unlink()
    for prefix in (None, "vocoder."):
        with pytest.raises(ValueError, match=r"pass prefix='tts\.vocoder\.' or prefix='tts\."):
            bigvgan.load(folder / "model.safetensors", config=CONFIG, prefix=prefix)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: torch.save(STATE, p, _use_new_zipfile_serialization=False), "save it in torch"),
        (lambda p: torch.save(torch.nn.Linear(1, 1), p), r"save the model's `state_dict\(\)`"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_text("<!doctype html>"), "neither safetensors nor"),
    ],
)
def test_other_files_get_the_cause_and_the_fix(folder, write, message):
    write(folder / PT)
    with pytest.raises(ValueError, match=message):
        bigvgan.load(folder)


def test_a_missing_config_and_wrong_arguments(tmp_path):
    torch.save(STATE, tmp_path / PT)
    with pytest.raises(FileNotFoundError, match=r"config\.json; .* pass it as `config`"):
        bigvgan.load(tmp_path / PT)
    with pytest.raises(TypeError, match="config must be the dict"):
        bigvgan.load(tmp_path, config="config.json")
    with pytest.raises(TypeError, match="prefix must be a string"):
        bigvgan.load(TINY, prefix=1)


def test_a_folder_that_was_fine_tuned_from_the_published_weights(folder):
    torch.save({"generator": {**STATE, "conv_pre.bias": torch.ones(24)}}, folder / PT)
    write_training_folder(folder)
    assert_loads(folder)
    bigvgan.save(saved := bigvgan.load(folder / PT), folder)
    assert_same_bits(bigvgan.load(folder), saved)


def write_shards(folder, name, state):
    """As transformers does, with each key in turn going to the next of three files."""
    (stem, suffix), keys = name.split("."), list(state)
    files = {key: f"{stem}-{n % 3 + 1:05d}-of-00003.{suffix}" for n, key in enumerate(keys)}
    files |= {key: f"lm.{suffix}" for key in keys if key.startswith("lm.")}
    for file in set(files.values()):
        write = save_file if suffix == "safetensors" else torch.save
        write({key: state[key] for key in keys if files[key] == file}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_what_a_trainer_leaves(folder):
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
        torch.save(argparse.Namespace(), folder / name)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "vocoder.safetensors"])
def test_shards(folder, name):
    write_shards(folder, name, prefixed(""))
    write_what_a_trainer_leaves(folder)
    assert_loads(folder)
    assert_loads(folder / f"{name}.index.json")
    next(folder.glob("*00002-of*")).unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00003"):
        bigvgan.load(folder)


def test_only_the_shards_under_the_prefix_are_opened(folder):
    write_shards(folder, "model.safetensors", {**prefixed("vocoder."), "lm.w": torch.ones(2)})
    (folder / "lm.safetensors").unlink()
    assert_loads(folder, prefix="vocoder.")
    with pytest.raises(ValueError, match=r"pass prefix='vocoder\.'"):
        bigvgan.load(folder, prefix="codec.")


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": 1}', '{"weight_map": {"a": "../b"}}'])
def test_a_damaged_index_is_named(folder, text):
    (folder / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ValueError, match=r"index\.json is damaged"):
        bigvgan.load(folder)


def test_a_folder_from_transformers_with_both_formats(folder):
    save_file(prefixed(""), folder / "model.safetensors")
    torch.save({}, folder / "pytorch_model.bin")
    write_what_a_trainer_leaves(folder)
    assert_loads(folder)


def test_two_generators_under_keys_of_their_own(folder):
    torch.save({"net": prefixed("", 2), "ema": STATE, "mpd": {"w": torch.ones(1)}}, folder / PT)
    with pytest.raises(ValueError, match=r"2 generators; pass prefix='ema\.' or prefix='net\.'"):
        bigvgan.load(folder)
    assert_loads(folder, prefix="ema.")


class Settings(dict):
    class Level(enum.Enum):
        HIGH = 1

    def method(self):
        pass


@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_of_any_class_are_skipped_and_never_imported(folder, monkeypatch, protocol):
    (folder / "planted.py").write_text("class Planted(list):\n    pass\n")
    monkeypatch.syspath_prepend(folder)
    planted = importlib.import_module("planted").Planted([1, 2])
    planted.note = "with attributes"
    others = [range(9), partial(max, 1, key=abs), planted, Settings(a=1), Settings.Level.HIGH]
    others += [Settings().method, Settings.Level, {Settings: 1}, collections.deque([1])]
    others.append(pytest.importorskip("omegaconf").OmegaConf.create(CONFIG))
    torch.save({"others": others, "generator": STATE}, folder / PT, pickle_protocol=protocol)
    del sys.modules["planted"]
    assert_loads(folder)
    assert "planted" not in sys.modules


def test_an_omegaconf_object_as_the_config():
    config = pytest.importorskip("omegaconf").OmegaConf.create(CONFIG)
    assert_loads(TINY, config=config)
    assert bigvgan.init(jax.random.key(0), config).config == CONFIG
    generator = bigvgan.Generator(config, bigvgan.load(TINY).params)
    assert jax.eval_shape(lambda g: g(np.ones((1, 2, 20))), generator).shape == (1, 32)


@pytest.fixture
def hub(monkeypatch, folder, tmp_path):
    """Serves `folder` as "some/model", and its subfolders as revisions. Returns the cache."""
    client, cache = pytest.importorskip("huggingface_hub"), tmp_path / "cache"
    cache.mkdir()

    def list_repo_files(name, revision):
        if name != "some/model" or not folder.exists():
            raise OSError("404\nRepository Not Found")
        return [path.name for path in (folder / (revision or "")).iterdir() if path.is_file()]

    def snapshot_download(name, revision, allow_patterns):
        (snapshot := cache / (revision or "")).mkdir(exist_ok=True)
        for file in list_repo_files(name, revision) if folder.exists() else []:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                shutil.copyfile(folder / (revision or "") / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(client, "list_repo_files", list_repo_files)
    monkeypatch.setattr(client, "snapshot_download", snapshot_download)
    return cache


@pytest.mark.parametrize("cached", [None, "README.md", "g_00010000", PT])
def test_a_hub_id_downloads_one_weights_file_whatever_is_cached(hub, folder, cached):
    write_training_folder(folder)
    for name in ("README.md", "g_00010000", PT):
        torch.save(prefixed("", 2), folder / name)
    if cached:
        shutil.copy(folder / cached, hub)
    assert_loads("some/model")
    assert {path.name for path in hub.iterdir()} - {cached} == {"config.json", "g_100000000"}


def test_a_hub_id_with_the_file_from_save_beside_the_published_one(hub, folder):
    torch.save(prefixed("", 2), folder / PT)
    bigvgan.save(bigvgan.load(TINY), folder)
    assert_loads("some/model")
    assert not (hub / PT).exists()


def test_a_hub_id_in_shards(hub, folder):
    write_shards(folder, "model.safetensors", {**prefixed("vocoder."), "lm.w": torch.ones(2)})
    assert_loads("some/model", prefix="vocoder.")
    assert not (hub / "lm.safetensors").exists()


def test_a_hub_id_offline(hub, folder):
    write_training_folder(folder)
    assert_loads("some/model")
    shutil.rmtree(folder)
    assert_loads("some/model")


def test_a_revision_pins_a_hub_id(hub, folder):
    shutil.copytree(TINY, folder / "v1")
    torch.save(prefixed("", 2), folder / PT)
    assert_loads("some/model", revision="v1")
    with pytest.raises(ValueError, match="revision='v1' is for a Hub id"):
        bigvgan.load(folder, revision="v1")


def test_a_name_that_is_neither_here_nor_on_the_hub(hub, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no file or folder some/typo, .* Not Found"):
        bigvgan.load("some/typo")
    for path in (Path("some/model"), "./some/model", "some/model.pt", "some/g_00050000"):
        with pytest.raises(FileNotFoundError, match=r"^there is no file or folder [\w/.]+$"):
            bigvgan.load(path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="install huggingface_hub"):
        bigvgan.load("some/model")


@pytest.mark.weights
def test_a_model_on_the_real_hub_that_is_no_vocoder():
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download("openai/whisper-tiny", "config.json")
    except OSError as error:
        pytest.skip(f"cannot reach the Hub: {error}")
    with pytest.raises(ValueError, match=r"model\.safetensors has no generator"):
        bigvgan.load("openai/whisper-tiny", config=CONFIG)
