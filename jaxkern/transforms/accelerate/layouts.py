"""Puts all the layers' weights in the kernels' layouts, in a few launches.

Checkpoints store weights with their taps last. XLA would take a launch to transpose each, and
another for any copy that its kernel wants.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.ops.conv.kernels.anti_alias import can_pack, pack_together
from jaxkern.ops.conv.kernels.layout import BOX
from jaxkern.ops.conv.taps_first import taps_first
from jaxkern.transforms.accelerate.convolution import Convolution
from jaxkern.transforms.accelerate.layer import has_unusual_type
from jaxkern.transforms.accelerate.parameters import prepared_layers
from jaxkern.transforms.accelerate.views import View
from jaxkern.transforms.graph import Graph, Node, Value, rewrite

TAPS, INPUTS = -3, -2  # a kernel's axes


@dataclass(frozen=True)
class _Rearranged:
    inputs: Sequence[Value]
    f: Callable[[Sequence[Array]], Sequence[Array]]

    def __call__(self, arrays: Sequence[Any], node: Node) -> Sequence[Array]:
        return self.f(arrays)


def join_kernel_layouts(graph: Graph) -> None:
    layers: dict[Node, Any] = {node: node.op for node in prepared_layers(graph, _stored_weights)}
    stored = {node: layer.kernel.before() for node, layer in layers.items()}

    def rearrange(nodes: Sequence[Node], f: Any) -> Any:
        op = _Rearranged([stored[node].value for node in nodes], f)
        types = jax.make_jaxpr(f)([value.aval for value in op.inputs]).out_avals
        return zip(nodes, graph.insert(op, types, like=nodes[0]), strict=True)

    def add_copies(nodes: Sequence[Node], f: Any) -> None:
        for node, value in rearrange(nodes, f):
            layers[node] = replace(layers[node], rest=layers[node].rest._replace(packed=value))

    kinds, shapes = defaultdict(list), defaultdict(list)
    for node, layer in layers.items():
        kinds[_is_packed(layer), layer.kernel.value.dtype].append(node)
        if _is_packed(layer) and stored[node].axes[1] == INPUTS:
            shapes[stored[node].value.aval].append(node)
    for (is_packed, dtype), nodes in kinds.items():
        swaps = [stored[node].axes[1] == INPUTS for node in nodes]
        for node, value in rearrange(nodes, partial(taps_first, swaps=swaps)):
            layers[node] = replace(layers[node], kernel=View.of(value))
        if dtype == jnp.float32 and not is_packed:  # tensor cores read TF32 only along the sum
            add_copies(nodes, partial(taps_first, swaps=[not swap for swap in swaps]))
    for nodes in shapes.values():
        add_copies(nodes, pack_together)
    for node, layer in layers.items():
        rewrite(node, layer)
    if layers:
        graph.sort()


def _stored_weights(layer: Any) -> list[Value]:
    """If they have their taps last, and its kernel takes them as this pass leaves them. Any other
    layer rearranges its weights again, which XLA can fuse with the transpose."""
    if not (isinstance(layer, Convolution) and layer.has_dense_kernel and not layer.rest.packed):
        return []
    (value, axes), (_, *channels) = layer.kernel.before(), layer.kernel.shape(3)
    is_wide = all(count % BOX == 0 and count > BOX for count in channels)
    is_upsampled_tf32 = layer.window.upsampling > 1 and value.dtype == jnp.float32
    is_taken = (
        len(axes) == 3
        and axes[2] == TAPS
        and (_is_packed(layer) or (is_wide and not is_upsampled_tf32))
        and layer.implementation != "xla"
        and value.aval.sharding.mesh.empty
        and not has_unusual_type(value)
    )
    return [value] if is_taken else []


def _is_packed(layer: Convolution) -> bool:
    """Whether it is narrow enough to run in one kernel with its anti-aliased Snake."""
    is_anti_aliased = getattr(layer.prologue, "anti_alias", False)
    return is_anti_aliased and can_pack(layer.kernel.shape(3), layer.kernel.value.dtype)
