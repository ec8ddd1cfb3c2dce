"""The recipe for DAC's decoder, against transformers with the same random weights."""

import inspect
from functools import partial

import jax
import numpy as np
import pytest

import torch_reference as reference
from jaxkern.bench import dac
from support import PLATFORM, ROOT, TF32, assert_close, kernels_in, normal

STRIDES = [5, 2]


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_the_recipe_matches_transformers(rng, every_kernel, implementation):
    transformers, torch = pytest.importorskip("transformers"), reference.torch
    channels, frames = (768, 301) if PLATFORM == "cuda" else (32, 7)
    config = transformers.DacConfig(
        encoder_hidden_size=2, downsampling_ratios=STRIDES[::-1], decoder_hidden_size=channels
    )
    decoder = transformers.models.dac.modeling_dac.DacDecoder(config)
    state = {name: value.numpy() for name, value in decoder.state_dict().items()}
    for name, value in state.items():  # which share the decoder's memory
        scale = 0.5 * value[0].size ** -0.5 if name.endswith("weight") else 0.1
        value[:] = normal(rng, value.shape, scale=scale) + name.endswith("alpha")
    x = normal(rng, (2, frames, config.hidden_size), scale=0.5)
    with torch.no_grad():
        expected = decoder(reference.tensor(x).mT)[:, 0].numpy()

    params = dac.convert(state, "float32")
    assert jax.tree.map(np.shape, params) == dict(dac.shapes(x.shape[2], channels, STRIDES))
    f = partial(dac.decode, strides=STRIDES, implementation=implementation)
    compiled = jax.jit(f).lower(params, x).compile()
    assert ("snake_conv1d" in kernels_in(compiled)) == (implementation == "ffi")
    assert_close(compiled(params, x), expected, TF32 if PLATFORM == "cuda" else 1e-5)


def test_the_page_shows_the_code_that_is_tested():
    page = (ROOT / "docs/dac.md").read_text()
    assert inspect.getsource(dac.convert) in page and inspect.getsource(dac.decode) in page
