"""Two processes on loopback take a data-parallel BigVGAN training step, as one process would."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxkern.models import bigvgan
from support import assert_close, kernels_in, normal, run_function

CONFIG = {
    "resblock": "2",
    "upsample_rates": [4, 2],
    "upsample_kernel_sizes": [8, 4],
    "upsample_initial_channel": 8,
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1]],
    "activation": "snakebeta",
    "snake_logscale": True,
    "num_mels": 6,
}


def inputs():
    rng = np.random.default_rng(0)
    generator = jax.device_get(bigvgan.init(jax.random.key(0), CONFIG))
    return generator, (normal(rng, (4, 5, 6)), np.int32([5, 2, 4, 5]), normal(rng, (4, 40)))


@jax.jit
def step(generator, batch):
    def loss(generator):
        mel, lengths, wave = batch
        return ((generator(mel, lengths=lengths) - wave) ** 2).mean()

    value, gradient = jax.value_and_grad(loss)(generator)
    return value, gradient, jax.tree.map(lambda p, g: p - 0.1 * g, generator, gradient)


def run_host(index, path):
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    generator, batch = inputs()
    own = [array[2 * index : 2 * index + 2] for array in batch]
    arguments = (
        jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P()), generator),
        jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("batch")), own),
    )
    compiled = step.lower(*arguments).compile()
    assert kernels_in(compiled) == {"anti_alias_snake", "anti_alias_snake_cotangent"}
    assert "all-gather" not in compiled.as_text() and "all-reduce" in compiled.as_text()
    np.savez(path, *jax.tree.leaves(compiled(*arguments)))
    jax.distributed.shutdown()


@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CPU collectives need Linux")
def test_two_hosts_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    paths = [tmp_path / f"{index}.npz" for index in range(2)]

    def start(index):
        arguments = f"{address!r}, 2, {index}, coordinator_bind_address={address!r}"
        return run_function(
            run_host,
            index,
            str(paths[index]),
            prelude=f"jax.distributed.initialize({arguments})",
            JAX_PLATFORMS="cpu",
            JAX_NUM_CPU_DEVICES="2",
            no_proxy="127.0.0.1",
        )

    with ThreadPoolExecutor(2) as pool:
        for process in pool.map(start, range(2)):
            assert process.returncode == 0, process.stderr[-3000:]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = step(*inputs())
    for path in paths:
        with np.load(path) as arrays:
            assert_close(list(arrays.values()), jax.tree.leaves(expected))
