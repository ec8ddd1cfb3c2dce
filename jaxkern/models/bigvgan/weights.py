"""A checkpoint's parameters, in the layouts that the convolutions take."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from jaxkern.models.bigvgan.config import Architecture, Convolution
from jaxkern.ops.conv.kernels.anti_alias import PackedKernel, pack_together


def arrange(model: Architecture, params: Mapping[str, Array]) -> dict[str, Array]:
    """Each convolution's `weight` becomes a `kernel` of `[taps, in, out]`.

    One that is narrow enough to fuse with its Snake gains a `packed` copy. `conv1d` would make that
    itself, but with a launch for each layer on every call.
    """
    weights = dict(params)
    for layer in model.layers():
        if isinstance(layer, Convolution):
            weight = weights.pop(f"{layer.name}.weight")
            weights[f"{layer.name}.kernel"] = weight.transpose(2, 0, 1) if layer.rate else weight.T
    groups = [
        [layer.name for branch in block for _, layer in branch]
        for _, blocks in model.stages
        for block in blocks
    ]
    for names in [*groups, [model.last.name]]:
        copies = zip(names, pack_together([params[f"{n}.weight"] for n in names]), strict=True)
        weights |= {f"{name}.packed": copy for name, copy in copies if copy is not None}
    return weights


def kernel_of(weights: Mapping[str, Array], layer: Convolution) -> Any:
    kernel, packed = weights[f"{layer.name}.kernel"], weights.get(f"{layer.name}.packed")
    return kernel if packed is None else PackedKernel(kernel, packed)
