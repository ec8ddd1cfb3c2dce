"""Small BigVGAN generators that the tests share."""

import json

import jax
import numpy as np

from jaxkern.models import bigvgan
from support import TINY, normal

MEL = {"sampling_rate": 8000, "n_fft": 64, "win_size": 64, "hop_size": 4, "fmin": 0, "fmax": None}
SMALL = {
    **json.loads((TINY / "config.json").read_text()),
    **MEL,
    "num_mels": 8,
    "upsample_initial_channel": 16,
    "upsample_rates": [2, 2],
    "upsample_kernel_sizes": [4, 4],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[2]],
}
OTHER = {
    **{key: value for key, value in SMALL.items() if not key.startswith("use_")},
    "resblock": "2",
    "activation": "snake",
    "snake_logscale": False,
    "upsample_rates": [3, 2],
    "upsample_kernel_sizes": [6, 4],
    "resblock_kernel_sizes": [3, 5],
    "resblock_dilation_sizes": [[1, 2], [3]],
}


def random_generator(rng, config):
    generator = bigvgan.init(jax.random.key(0), config)
    return jax.tree.map(lambda p: np.asarray(p) + normal(rng, p.shape, scale=0.05), generator)
