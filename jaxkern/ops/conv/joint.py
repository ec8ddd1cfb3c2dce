"""Primitives for several layers that a Hopper runs in one launch. `accelerate` finds them.

Anywhere else, and under derivatives, each is just its layers.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.core_axes import Weights
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.derivatives import jvp_through
from jaxkern._core.members import run_together
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Context, Formula, Implementation, lower_function
from jaxkern.ops.conv.fusion import call_layer
from jaxkern.ops.conv.kernels import anti_alias, dense, residual_unit
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.primitive import ClipPrimitive, apply_layer, layer_p
from jaxkern.ops.snake.primitives import ANTI_ALIAS

Members = Sequence[tuple[Operands, Layer]]

TAKE_MEMBERS = dense.TARGET, dense.SNAKE_TARGET, anti_alias.TARGET, ANTI_ALIAS.full_name()


class JointPrimitive(ClipPrimitive):
    """Its parameters are the `layers`, and the `tree` that gives each one's `Operands`."""

    def __init__(self, name: str) -> None:
        def results(*avals: ShapedArray, **params: Any) -> Sequence[ShapedArray]:
            return self.results(members_of(avals, **params))

        super().__init__(name, formula=self._apart, results=results, platforms=CUDA_ALONE)
        ad.primitive_jvps[self] = partial(jvp_through, self._apart)

    def apply(self, members: Members, implementation: Implementation) -> Sequence[Array]:
        operands, layers = zip(*members, strict=True)
        flat, tree = jax.tree.flatten(operands)
        return self(*flat, layers=layers, tree=tree, implementation=implementation)

    def results(self, members: Members) -> Sequence[ShapedArray]:
        raise NotImplementedError

    def apart(self, members: Members, implementation: Implementation) -> Sequence[Array]:
        raise NotImplementedError

    def joins(self, hardware: Hardware, members: Members, may_choose: bool) -> bool:
        """From the operands' types: whether one launch can take the layers. If it `may_choose`, it
        must also be faster."""
        raise NotImplementedError

    def weights(self, **params: Any) -> Weights:
        positions: Any = Operands.positions(params["tree"])
        return Weights([index for each in positions for index in each.weights])

    def substitute(
        self, hardware: Hardware, /, *avals: ShapedArray, implementation: Any, **params: Any
    ) -> Formula | None:
        members = members_of(avals, **params)
        if hardware.is_hopper and self.joins(hardware, members, implementation is None):
            return None
        return partial(self._apart, implementation=implementation, **params)

    def lower(self, platform: str, ctx: Context, operands: Sequence[Any], /, **params: Any) -> Any:
        """Layers that run apart each choose their own route, and raise their own errors."""
        avals: Any = ctx.avals_in
        try:
            hardware = self._find_hardware(platform, ctx, warn=False)
            apart = self.substitute(hardware, *avals, **params)
        except Uncovered:
            apart = partial(self._apart, **params)
        if apart:
            return lower_function(ctx, apart, operands)
        return super().lower(platform, ctx, operands, **params)

    def _apart(
        self, *flat: Array, implementation: Implementation = None, **params: Any
    ) -> Sequence[Array]:
        return self.apart(members_of(flat, **params), implementation)


class _ResidualUnit(JointPrimitive):
    """Two layers. The second has no x among its operands, since that is the first one's y."""

    def results(self, members: Members) -> Sequence[ShapedArray]:
        (first, first_layer), (second, second_layer) = members
        return [second_layer.result(first_layer.result(first.x, first.kernel), second.kernel)]

    def apart(self, members: Members, implementation: Implementation) -> Sequence[Array]:
        first, (second, layer) = members
        (middle,) = apply_layer(*first, implementation)
        return apply_layer(second._replace(x=middle), layer, implementation)

    def joins(self, hardware: Hardware, members: Members, may_choose: bool) -> bool:
        takes = residual_unit.takes(*members)
        return takes and (not may_choose or residual_unit.pays(hardware, *members))

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        return residual_unit.call(*members_of(operands, **params))


class _Branches(JointPrimitive):
    """Independent layers, whose signals have one type. They are the members of one call."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.target = layer_p.target

    def results(self, members: Members) -> Sequence[ShapedArray]:
        return [layer.result(operands.x, operands.kernel) for operands, layer in members]

    def apart(self, members: Members, implementation: Implementation) -> Sequence[Array]:
        return [y for member in members for y in apply_layer(*member, implementation)]

    def joins(self, hardware: Hardware, members: Members, may_choose: bool) -> bool:
        return not may_choose or all(
            layer_p.pays(hardware, operands.x, operands.kernel, layer=layer)
            for operands, layer in members
        )

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        calls = [
            partial(call_layer, hardware, *member) for member in members_of(operands, **params)
        ]
        return run_together(calls, TAKE_MEMBERS)


def members_of(flat: Sequence[Any], layers: Sequence[Layer], tree: Any) -> Members:
    return list(zip(tree.unflatten(flat), layers, strict=True))


residual_unit_p, branches_p = _ResidualUnit("residual_unit"), _Branches("conv1d_branches")
