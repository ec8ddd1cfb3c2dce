"""Feed-forward blocks of real language models, on activations from real text, against transformers.

The blocks are kept in pytest's cache, so only the first run needs the Hugging Face Hub.
"""

import json
from functools import cache

import jax
import numpy as np
import pytest

import jaxkern
import torch_reference as reference
from support import PLATFORM, assert_close, kernels_in, normal

pytestmark = [pytest.mark.weights, pytest.mark.xdist_group("weights")]
torch = reference.torch

T5, SMOL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
# The names of the value's, the gate's and the output's weights, and the gate's activation.
FORMS = {
    T5: (["wi_1", "wi_0", "wo"], "gelu_tanh"),
    SMOL: (["up_proj", "gate_proj", "down_proj"], "silu"),
}
BLOCKS = [
    *((T5, f"encoder.block.{i}.layer.1.DenseReluDense") for i in range(8)),
    *((T5, f"decoder.block.{i}.layer.2.DenseReluDense") for i in range(8)),
    (SMOL, "layers.15.mlp"),
]
TEXT = (
    "A vocoder turns a spectrogram back into sound. Its activations add harmonics, and those above "
    "half the sampling rate fold back as noise, unless the signal is upsampled first."
)


@cache
def run_model(name):
    """The model, and the input of each of its modules on the text."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(
            TEXT, return_tensors="pt"
        ).input_ids
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    inputs = {}
    for path in (path for owner, path in BLOCKS if owner == name):
        model.get_submodule(path).register_forward_pre_hook(
            lambda _, arguments, path=path: inputs.update({path: arguments[0]})
        )
    with torch.no_grad():
        model(tokens, **({"decoder_input_ids": tokens} if name == T5 else {}))
    return model, inputs


def load_block(folder, name, path):
    """transformers' module in float64, and its input."""
    file = folder / f"{name.replace('/', '-')}-{path}.npz"
    if not file.exists():
        model, inputs = run_model(name)
        state = {key: v.numpy() for key, v in model.get_submodule(path).state_dict().items()}
        config = model.config.to_json_string()
        np.savez(draft := file.with_suffix(".draft.npz"), x=inputs[path], config=config, **state)
        draft.replace(file)

    models = pytest.importorskip("transformers").models
    with np.load(file) as stored:
        arrays = dict(stored)
    config, x = json.loads(str(arrays.pop("config"))), arrays.pop("x")
    if name == T5:
        module = models.t5.modeling_t5.T5DenseGatedActDense(models.t5.T5Config(**config))
    else:
        module = models.llama.modeling_llama.LlamaMLP(models.llama.LlamaConfig(**config))
    module.double().eval().load_state_dict({key: reference.tensor(v) for key, v in arrays.items()})
    return module, x


@pytest.mark.parametrize("fusion", ["glu", "linear_glu"])
@pytest.mark.parametrize(("name", "path"), BLOCKS)
def test_values_and_gradients(pytestconfig, rng, name, path, fusion):
    module, x = load_block(pytestconfig.cache.mkdir("weights"), name, path)
    names, activation = FORMS[name]
    weights = [module.get_submodule(n).weight for n in names]
    cotangent = normal(rng, x.shape)
    y = module(input := reference.tensor(x).requires_grad_())
    gradients = torch.autograd.grad(y, [input, *weights], reference.tensor(cotangent))

    options = {"precision": "highest", "implementation": "ffi" if PLATFORM == "cuda" else None}

    def block(x, up, gate, down):
        if fusion == "glu":
            value, gate = (jaxkern.matmul(x, w.T, **options) for w in (up, gate))
            hidden = jaxkern.glu(value, gate=gate, activation=activation, implementation="ffi")
        else:
            hidden = jaxkern.linear_glu(x, up.T, w_gate=gate.T, activation=activation, **options)
        return jaxkern.matmul(hidden, down.T, **options)

    def run(*arrays):
        y, pull = jax.vjp(block, *arrays)
        return y, *pull(cotangent)

    arrays = [x, *(w.detach().float().numpy() for w in weights)]
    compiled = jax.jit(run).lower(*arrays).compile()
    assert "glu_cotangent" in kernels_in(compiled)
    assert_close(compiled(*arrays), [t.detach().numpy() for t in (y, *gradients)])
