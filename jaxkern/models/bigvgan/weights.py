"""A checkpoint's parameters, in the layouts that the convolutions take."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern.models.bigvgan.config import Architecture, Convolution
from jaxkern.ops.conv.kernels.anti_alias import PackedKernel, can_pack, pack_together
from jaxkern.ops.conv.kernels.layout import BOX
from jaxkern.ops.conv.taps_first import taps_first


def arrange(
    model: Architecture, params: Mapping[str, Array], *, copies_wide: bool = True
) -> dict[str, Array]:
    """Each convolution's `weight` becomes a `kernel` of `[taps, in, out]`.

    Some gain a `packed` copy: those that are narrow enough to fuse with their Snakes and, if
    `copies_wide`, the wide ones in float32. `conv1d` would make that itself, but with a launch for
    each layer on every call.
    """
    weights = dict(params)
    kinds: dict[str | None, dict[Convolution, Array]] = defaultdict(dict)
    for layer in model.layers():
        if isinstance(layer, Convolution):
            weight = weights.pop(f"{layer.name}.weight")
            kinds[_kind(layer, weight)][layer] = weight

    def store(key: str, layers: Iterable[Convolution], arrays: Sequence[Array]) -> None:
        weights.update(zip((f"{layer.name}.{key}" for layer in layers), arrays, strict=True))

    # torch has a layer's outputs first, unless it upsamples.
    for layer, weight in kinds.pop(None, {}).items():
        store("kernel", [layer], [weight.transpose(2, 0, 1) if layer.rate else weight.T])
    for kind, chosen in kinds.items():
        arrays = list(chosen.values())
        store("kernel", chosen, taps_first(arrays, [not layer.rate for layer in chosen]))
        if copies_wide and kind == "wide" and arrays[0].dtype == jnp.float32:
            store("packed", chosen, taps_first(arrays, [False] * len(arrays)))

    groups = [
        [layer.name for branch in block for _, layer in branch]
        for _, blocks in model.stages
        for block in blocks
    ]
    for names in [*groups, [model.last.name]]:
        copies = zip(names, pack_together([params[f"{n}.weight"] for n in names]), strict=True)
        weights |= {f"{name}.packed": copy for name, copy in copies if copy is not None}
    return weights


def _kind(layer: Convolution, weight: Array) -> str | None:
    """A pass reads either all the kernels of a kind or none, so each kind takes one launch. The
    other layers rearrange theirs again, which XLA can fuse with the transpose."""
    if can_pack(weight.shape[::-1], weight.dtype):
        return None if layer.rate else "narrow"
    is_wide = all(count % BOX == 0 and count > BOX for count in weight.shape[:2])
    return "wide" if is_wide and not (layer.rate and weight.dtype == jnp.float32) else None


def kernel_of(weights: Mapping[str, Array], layer: Convolution) -> Any:
    kernel, packed = weights[f"{layer.name}.kernel"], weights.get(f"{layer.name}.packed")
    return kernel if packed is None else PackedKernel(kernel, packed)
