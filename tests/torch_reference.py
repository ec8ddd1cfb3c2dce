"""The ops in torch, in float64. Without torch, a test is skipped once it reaches for it."""

from importlib.util import find_spec

import jax
import numpy as np
import pytest

from support import wide


class Missing:
    def __getattr__(self, name):
        if name.startswith("_"):  # pytest's own probing
            raise AttributeError(name)
        pytest.skip("needs torch and alias-free-torch")


if find_spec("torch") and find_spec("alias_free_torch"):
    import alias_free_torch
    import torch

    torch.set_default_dtype(torch.float64)  # so that the filters are designed in it too
    torch.set_num_threads(1)
else:
    torch = alias_free_torch = Missing()


def tensor(array):
    return torch.from_numpy(wide(array))


def value(f, *arrays):
    return f(*map(tensor, arrays)).numpy()


def derivatives(f, primals, tangents, cotangent):
    """As `support.derivatives`."""
    primals, tangents = tuple(map(tensor, primals)), tuple(map(tensor, tangents))
    result, tangent = torch.autograd.functional.jvp(f, primals, tangents)
    gradients = torch.autograd.functional.vjp(f, primals, tensor(cotangent))[1]
    return jax.tree.map(np.asarray, (result, tangent, gradients))


def snake(x, alpha, beta=None, *, log_scale=False, channel_axis=-1):
    beta = alpha if beta is None else beta
    if log_scale:
        alpha, beta = alpha.exp(), beta.exp()
    x = x.movedim(channel_axis, -1)
    return (x + torch.sin(alpha * x) ** 2 / (beta + 1e-9)).movedim(-1, channel_axis)


def anti_alias_snake(
    x,
    alpha,
    beta=None,
    *,
    log_scale=False,
    channel_axis=-1,
    up_ratio=2,
    down_ratio=2,
    up_filter=None,
    down_filter=None,
):
    sizes = [None if taps is None else len(taps) for taps in (up_filter, down_filter)]
    module = alias_free_torch.Activation1d(
        lambda u: snake(u, alpha, beta, log_scale=log_scale, channel_axis=1),
        up_ratio,
        down_ratio,
        *sizes,
    )
    for stage, taps in ((module.upsample, up_filter), (module.downsample.lowpass, down_filter)):
        if taps is not None:
            stage.filter = tensor(taps)[None, None]
    x = x.movedim(channel_axis, -2)
    y = module(x.reshape(-1, *x.shape[-2:]))
    return y.reshape(*x.shape[:-1], -1).movedim(-2, channel_axis)


ACTIVATIONS = {
    "sigmoid": lambda x: x.sigmoid(),
    "gelu_erf": lambda x: torch.nn.functional.gelu(x),
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": lambda x: torch.nn.functional.silu(x),
    "relu": lambda x: x.relu(),
    "squared_relu": lambda x: x.relu().square(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "leaky_relu": lambda x, slope=0.01: torch.nn.functional.leaky_relu(x, slope),
    "elu": lambda x: torch.nn.functional.elu(x),
    "tanh": lambda x: x.tanh(),
}
FAR_SLOPES = {"sigmoid": (0, 0), "tanh": (0, 0), "leaky_relu": (0.01, 1)}  # unless they are ReLU's


def activate(x, activation):
    """None, a name, a name with its parameter, or a `jaxkern.Snake` of tensors."""
    if hasattr(activation, "alpha"):
        f = anti_alias_snake if activation.anti_alias else snake
        return f(x, activation.alpha, activation.beta, log_scale=activation.log_scale)
    name, *parameters = activation if isinstance(activation, tuple) else [activation]
    return ACTIVATIONS[name](x, *parameters) if name else x


def glu(x, gate=None, *, activation, axis=-1, gate_first=False, limit=None, value_offset=0):
    value, gate = x.chunk(2, axis)[:: -1 if gate_first else 1] if gate is None else (x, gate)
    if limit:
        value, gate = value.clamp(-limit, limit), gate.clamp(max=limit)
    return (value + value_offset) * activate(gate, activation)


def take(x, indices, axis, mode):
    length = x.shape[axis]
    indices = torch.from_numpy(np.where(indices < 0, indices + length, indices)).long()
    picks = torch.take_along_dim(x, indices.clamp(0, length - 1), axis)
    return picks if mode == "clip" else picks * ((indices >= 0) & (indices < length))


def conv1d(
    x,
    kernel,
    *,
    input_activation=None,
    bias=None,
    activation=None,
    residual=0,
    scale=1,
    stride=1,
    dilation=1,
    padding="SAME",
    groups=1,
    segment_ids=None,
):
    x = activate(x, input_activation)
    span = (len(kernel) - 1) * dilation + 1
    if padding in ("SAME", "VALID"):
        (padding,) = jax.lax.padtype_to_pads([x.shape[1]], [span], [stride], padding)
    elif padding == "CAUSAL":
        padding = span - 1, 0
    weight = kernel.permute(2, 1, 0).contiguous()

    def convolve(x):
        edges, pad = np.broadcast_to(padding, 2), torch.nn.functional.pad
        padded = pad(pad(x.mT, edges.clip(min=0).tolist()), edges.clip(max=0).tolist())
        return torch.conv1d(padded, weight, bias, stride, 0, dilation, groups).mT

    def segments_alone(clip, ids):
        """Those of one length are a batch, since each call in float64 loops over the groups."""
        starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
        lengths = np.diff(starts, append=len(ids))
        batches = [starts[lengths == n, None] + np.arange(n) for n in np.unique(lengths)]
        results = torch.cat([convolve(clip[steps]).flatten(0, 1) for steps in batches])
        return results[np.concatenate(batches, None).argsort()]

    z = convolve(x) if segment_ids is None else torch.stack([*map(segments_alone, x, segment_ids)])
    return scale * sum(
        residual if isinstance(residual, tuple) else [residual], activate(z, activation)
    )


def conv_transpose1d(
    x, kernel, *, stride, bias, padding=0, groups=1, input_activation=None, activation=None
):
    x = activate(x, input_activation)
    whole = torch.conv_transpose1d(
        x.mT, kernel.permute(1, 2, 0).contiguous(), None, stride, groups=groups
    )
    trimmed = torch.nn.functional.pad(whole, (-np.broadcast_to(padding, 2)).tolist())
    return activate(trimmed.mT + bias, activation)
