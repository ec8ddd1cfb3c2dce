"""Mimi's trained weights on a recording of speech, against transformers."""

import jax
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import models
from support import ROOT

pytestmark = [pytest.mark.weights, pytest.mark.xdist_group("weights")]
torch = reference.torch

NAME, SPEECH = "kyutai/mimi", ROOT / "tests/data/speech/arctic_a0007.wav"


def test_the_same_codes_and_the_same_audio_whole_and_streamed():
    transformers, audio = map(pytest.importorskip, ("transformers", "jaxkern.vocode.audio"))
    try:
        vocoder = models.Vocoder(models.load(NAME))
    except FileNotFoundError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    theirs = transformers.MimiModel.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    # Three times over, it is longer than the attention's window.
    wave = np.tile(audio.decode(SPEECH, 24000), 3)[:-1000]
    codes = theirs.encode(torch.from_numpy(wave)[None, None]).audio_codes
    expected = theirs.decode(codes).audio_values[0, 0].numpy()

    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(vocoder.encode(wave), codes[0].T)
        assert abs(vocoder(codes[0].T) - expected).max() < 1e-4
        streamed = np.concatenate(list(vocoder.stream(codes[0].T.split(2))))
    assert abs(streamed - expected).max() < 1e-4
    assert np.corrcoef(wave, streamed[: len(wave)])[0, 1] > 0.9
