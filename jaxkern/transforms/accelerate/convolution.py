"""The rules for 1-D convolutions: lax's, their weights' gradients, and our own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.precision import resolve_precision
from jaxkern.ops.conv.apply import convolve, is_allowed, prepare_layer, uncovered
from jaxkern.ops.conv.kernels import dense, depthwise
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.conv.window import Window
from jaxkern.transforms.accelerate.layer import FusedLayer, has_unusual_type, type_name
from jaxkern.transforms.accelerate.padding import zero_padding
from jaxkern.transforms.accelerate.prologues import Named, OurSnake, Prologue, prologue_before
from jaxkern.transforms.accelerate.views import TIME, Read, View, slice_along
from jaxkern.transforms.graph import Node, Value, rewrite

T = TypeVar("T")

LAX = ("conv_general_dilated", "guarded_conv_general_dilated")
OURS = ("conv1d", "depthwise_conv1d")


@dataclass(frozen=True, kw_only=True)
class Convolution(FusedLayer):
    """`rest` has the packed kernel, lengths and segments that a call of ours may have come with."""

    kernel: View
    window: Window
    groups: int
    prologue: Prologue | None = None
    rest: Operands = Operands(None, None)  # noqa: RUF009

    def weights(self) -> Iterator[Value | None]:
        yield self.kernel.value
        yield from self.prologue.inputs if self.prologue else ()
        yield from jax.tree.leaves(self.rest)

    @property
    def has_our_derivative(self) -> bool:
        return super().has_our_derivative and (
            not self.prologue or self.prologue.has_our_derivative
        )

    @property
    def is_plain(self) -> bool:
        """Whether its steps may be renumbered, which lengths and segments forbid."""
        return not (self.rest.has_lengths or self.rest.segment_ids)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.kernel.shape(3)[1] == 1

    @property
    def has_dense_kernel(self) -> bool:
        if self.groups > 1 or not is_allowed(self.window):
            return False
        return not uncovered(*self.types())

    def types(self) -> tuple[Operands, Layer]:
        """Its bare sums, for questions about kernels. x and the kernel are only types."""
        x, kernel = (
            jax.ShapeDtypeStruct(shape, self.x.value.dtype)
            for shape in (self.x.shape(self.rank), self.kernel.shape(3))
        )
        length, precision = self.y.shape(self.rank)[TIME], resolve_precision(self.precision)
        return self.rest._replace(x=x, kernel=kernel), Layer(
            self.window, length, precision, self.groups
        )

    def apply(self, read: Read, *, apart: bool, **epilogue: Any) -> Array:
        return self._pass_to(convolve, read, apart, epilogue)

    def member(self, read: Read) -> tuple[Operands, Layer]:
        """As a primitive of several layers takes it."""
        return self._pass_to(prepare_layer, read, False, self.epilogue(read))

    def _pass_to(self, f: Callable[..., T], read: Read, apart: bool, epilogue: dict[str, Any]) -> T:
        prologue: Any = self.prologue
        if apart and prologue and not prologue.has_our_derivative:
            x, prologue = prologue.apart(self.x, self.rank, read), None
        else:
            x = self.x.to_ours(read(self.x.value), self.rank)
        operands = jax.tree.map(read, self.rest)._replace(
            x=x,
            kernel=self.kernel.to_ours(read(self.kernel.value), 3),
            bias=epilogue["bias"],
            residuals=epilogue["residuals"],
        )
        return f(
            operands, self.window, self.y.shape(self.rank)[TIME], groups=self.groups,
            input_activation=prologue and prologue.argument(read),
            activation=epilogue["activation"], scale=self.scale, precision=self.precision,
            implementation=self.implementation,
        )  # fmt: skip

    def describe(self) -> str:
        return _describe("convolution", self.x, self.rank, self.kernel, self.window, self.groups)

    def parts(self) -> Iterator[str]:
        yield from [f"{self.prologue.name} before"] if self.prologue else []
        yield from super().parts()

    def takes(self, part: str) -> bool:
        if self.rest.has_lengths:  # its result is masked, and what follows is not
            return False
        # Upsampling kernels have the epilogues of `conv_transpose1d`, and of a signal's gradient.
        is_first_addend = part == "residual" and not (self.activation or self.residuals)
        return self.window.upsampling == 1 or part in ("bias", "activation") or is_first_addend

    def trimmed(self, node: Node) -> "Convolution | None":
        ends = slice_along(node, self.y.axis(TIME))
        if not (ends and self.is_plain and node.output.aval.size != 0):
            return None
        window = replace(self.window, before=self.window.before - ends[0] * self.window.stride)
        return replace(self, window=window, y=self.y.at(node.output))


@dataclass(frozen=True)
class KernelGradient:
    """lax writes it as a convolution too, whose "kernel" is the cotangent `g`."""

    x: View
    g: View
    kernel: View
    window: Window
    groups: int
    precision: Any

    @property
    def inputs(self) -> list[Value]:
        return [self.x.value, self.g.value]

    def __call__(self, arrays: Sequence[Any], node: Node) -> list[Array]:
        rank = len(node.output.shape)
        x, g = self.x.to_ours(arrays[0], rank), self.g.to_ours(arrays[1], rank)

        def layer(kernel: Array) -> Array:
            return convolve(
                Operands(x, kernel), self.window, g.shape[TIME], groups=self.groups,
                precision=self.precision, implementation=None,
            )  # fmt: skip

        zeros = jnp.zeros_like(arrays[0], shape=self.kernel.shape(3))
        y, pull_back = jax.vjp(layer, zeros)
        return [self.kernel.from_ours(pull_back(broadcast_to(g, jax.typeof(y)))[0])]

    def describe(self) -> str:
        rank = len(self.kernel.axes)
        return _describe("weights' gradient", self.x, rank, self.kernel, self.window, self.groups)


def recognise(node: Node) -> None:
    if node.name in LAX and not obstacle(node):
        rewrite(
            node, _read_gradient(node) if _is_gradient(node) else _with_padding(_read_lax(node))
        )
    elif node.name in OURS:
        layer = node.params["layer"]
        if not (layer.transposed or layer.slope or layer.save):  # as only derivatives are
            rewrite(node, _with_padding(_read_ours(node)))


def fuse_prologue(node: Node) -> None:
    if not isinstance(layer := node.op, Convolution) or layer.prologue or not layer.is_plain:
        return
    if (found := prologue_before(layer.x, node)) and _is_faster_inside(found[1], layer):
        rewrite(node, replace(layer, x=found[0], prologue=found[1]))


def fuse_epilogue(node: Node) -> None:
    if isinstance(node.op, Convolution) and (
        last := (layer := node.op.with_epilogue()).y.value.node
    ):
        rewrite(last, layer)


def obstacle(node: Node) -> str | None:
    """Why one of lax's convolutions must stay as it is."""
    p, values = node.params, [*node.inputs, node.output]
    if _find_time(node) is None:
        return "it is not 1-D"
    if node.output.dtype not in KERNEL_FLOATS or len({value.dtype for value in values}) > 1:
        return f"there is no kernel from {node.inputs[0].dtype} to {node.output.dtype}"
    if any(value.aval.size == 0 for value in values):
        return "it is empty"
    if has_unusual_type(*values):
        return "its arrays are unreduced, reduced or in host memory"
    if p["feature_group_count" if _is_gradient(node) else "batch_group_count"] > 1:
        return "it has batch groups"
    if _is_one_long_filter(node):
        return "it is one long filter, which leaves tensor cores idle"
    return None


def _is_one_long_filter(node: Node) -> bool:
    """As in `jnp.convolve`."""
    kernel, axes = _find_kernel(node)
    is_short = isinstance(taps := kernel.aval.size, int) and taps <= depthwise.MAX_TAPS
    return kernel.shape[axes[0]] == kernel.shape[axes[1]] == 1 and not is_short


def _find_kernel(node: Node) -> tuple[Value, Sequence[int]]:
    """The weights or their gradient, with lax's order of its axes."""
    _, of_rhs, of_result = node.params["dimension_numbers"]
    return (node.output, of_result) if _is_gradient(node) else (node.inputs[1], of_rhs)


def _is_gradient(node: Node) -> bool:
    """There the sum runs over x's first axis, which was its batch."""
    return node.params["dimension_numbers"].lhs_spec[1] == 0


def _find_time(node: Node) -> int | None:
    """The one spatial axis along which it does anything."""
    p, (kernel, axes) = node.params, _find_kernel(node)
    busy = [
        n
        for n, axis in enumerate(axes[2:])
        if kernel.shape[axis] != 1
        or tuple(p["padding"][n]) != (0, 0)
        or {p[name][n] for name in ("window_strides", "lhs_dilation", "rhs_dilation")} != {1}
    ]
    return 0 if len(axes) == 3 else busy[0] if len(busy) == 1 else None


def _signal_view(
    value: Value, batch: int, channels: int, spatial: Sequence[int], time: int
) -> View:
    return View.of(value, [batch, *spatial[:time], *spatial[time + 1 :], spatial[time], channels])


def _kernel_view(
    value: Value, inputs: int, outputs: int, spatial: Sequence[int], time: int
) -> View:
    return View.of(value, [*spatial[:time], *spatial[time + 1 :], spatial[time], inputs, outputs])


def _read_window(node: Node, taps: Any, stride: str, dilation: str) -> Window:
    p, time = node.params, _find_time(node)
    before = p["padding"][time][0]
    step, upsampling, spacing = (int(p[name][time]) for name in (stride, "lhs_dilation", dilation))
    before = int(before) if isinstance(before, np.integer) else before
    return Window(taps, step, upsampling, spacing, before)


def _read_lax(node: Node) -> Convolution:
    (lhs, rhs, out), time = node.params["dimension_numbers"], _find_time(node) or 0
    kernel = _kernel_view(node.inputs[1], rhs[1], rhs[0], rhs[2:], time).before()
    window = _read_window(node, kernel.shape(3)[0], "window_strides", "rhs_dilation")
    if (rev := kernel.value.made_by("rev")) and tuple(rev.params["dimensions"]) == (
        kernel.axis(-3),
    ):
        kernel, window = kernel.at(rev.inputs[0]), replace(window, flipped=True)
    return Convolution(
        x=_signal_view(node.inputs[0], lhs[0], lhs[1], lhs[2:], time).before(),
        y=_signal_view(node.output, out[0], out[1], out[2:], time),
        rank=len(lhs), origin=node, kernel=kernel, window=window,
        groups=int(node.params["feature_group_count"]),
        precision=node.params["precision"] or lax.Precision.DEFAULT,
    )  # fmt: skip


def _read_gradient(node: Node) -> KernelGradient:
    (lhs, rhs, out), time = node.params["dimension_numbers"], _find_time(node) or 0
    kernel = _kernel_view(node.output, out[0], out[1], out[2:], time)
    return KernelGradient(
        _signal_view(node.inputs[0], lhs[1], lhs[0], lhs[2:], time).before(),
        _signal_view(node.inputs[1], rhs[1], rhs[0], rhs[2:], time).before(),
        kernel,
        _read_window(node, kernel.shape(3)[0], "rhs_dilation", "window_strides"),
        int(node.params["batch_group_count"]),
        node.params["precision"] or lax.Precision.DEFAULT,
    )


def _read_ours(node: Node) -> Convolution:
    layer: Layer = node.params["layer"]
    operands: Operands = node.params["tree"].unflatten(node.inputs)
    prologue: Prologue | None = None
    if form := layer.snake:
        snake = Snake(
            operands.alpha, operands.beta, log_scale=form.log_scale, anti_alias=form.anti_alias
        )
        prologue = OurSnake(snake)
    elif named := layer.named_input_activation:
        prologue = Named(named)
    return Convolution(
        x=View.of(operands.x).before(), y=View.of(node.output), rank=len(operands.x.shape),
        origin=node, kernel=View.of(operands.kernel), window=layer.window, groups=layer.groups,
        precision=layer.precision, implementation=node.params["implementation"],
        prologue=prologue, bias=operands.bias, activation=layer.activation,
        residuals=tuple(View.of(each).before() for each in operands.residuals), scale=layer.scale,
        rest=operands._replace(x=None, kernel=None, bias=None, residuals=(), alpha=None, beta=None),
    )  # fmt: skip


def _with_padding(layer: Convolution) -> Convolution:
    """Takes the zeros that the program puts around x, or between its steps, into the window."""
    while layer.is_plain and not layer.prologue and (padding := zero_padding(layer.x)):
        (x, before, spacing), w = padding, layer.window
        if spacing > 1 and w.stride > 1:
            break
        window = replace(
            w, before=w.before + before * w.upsampling, upsampling=w.upsampling * spacing
        )
        layer = replace(layer, x=x.before(), window=window)
    return layer


def _is_faster_inside(prologue: Prologue, layer: Convolution) -> bool:
    """If not, the layer before may take it, or XLA may fuse it. A Snake has a kernel of its own."""
    if not isinstance(prologue, Named) or layer.is_depthwise:
        return True
    operands, sums = layer.types()
    return dense.takes_input_activation(
        operands, replace(sums, input_activation=prologue.activation)
    )


def _describe(kind: str, x: View, rank: int, kernel: View, window: Window, groups: int) -> str:
    options = {name: getattr(window, name) for name in ("stride", "upsampling", "dilation")}
    words = [f", {name} {n}" for name, n in {**options, "groups": groups}.items() if n != 1]
    sizes = f"{type_name(x.value.dtype, x.shape(rank))} by {type_name('', kernel.shape(3))}"
    return f"{kind} {sizes}{''.join(words)}"
