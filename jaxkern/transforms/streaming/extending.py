"""The rule for concatenation along time, by which `jnp.pad` repeats or reflects a clip's ends."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.ops.conv.window import Window
from jaxkern.transforms.accelerate.padding import repeated_step
from jaxkern.transforms.accelerate.views import sliced_steps
from jaxkern.transforms.graph import Node, Value
from jaxkern.transforms.streaming.pointwise import each_step
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Signal, Span, Stage, along
from jaxkern.transforms.streaming.timeline import Unstreamable, time_axis

# What lies beyond an end: one of `jnp.pad`'s modes, an array of its own, or nothing.
End = str | Array | None


@dataclass(frozen=True)
class _Extension:
    """A stage's `run`, for x with `before` more steps on its left and some on its right."""

    x: Signal
    before: int
    left: End
    right: End

    def __call__(self, chunk: Chunk, array: Array) -> list[Array]:
        (begin, end), axis = chunk.bounds(), self.x.axis
        first = chunk.source.lag - chunk.span.lag - self.before
        step = jnp.arange(first, first + chunk.steps, dtype=jnp.int32) - begin
        length, index = end - begin, step
        ends = (
            (self.left, step < 0, step + self.before),
            (self.right, step >= length, step - length),
        )
        for mode, is_beyond, _ in ends:
            if isinstance(mode, str):
                index = jnp.where(is_beyond, _fold(step, length, mode), index)
        y = jnp.take(array, index + begin, axis, mode="clip")
        for steps, is_beyond, place in ends:
            if not isinstance(steps, str | None):
                own = jnp.take(steps, place, axis, mode="clip")
                y = jnp.where(along(is_beyond, axis, y.ndim), own, y)
        return [y]


def _fold(step: Array, length: Array, mode: str) -> Array:
    """The step of the clip that one outside it copies. A short clip is reflected repeatedly."""
    if mode == "edge":
        return step.clip(0, length - 1)
    repeats_end = mode == "symmetric"
    period = jnp.maximum(2 * length - 2 * (not repeats_end), 1)
    return jnp.minimum(step % period, period - repeats_end - step % period)


def _depth(end: End, count: int) -> int:
    """The steps of x that so many beyond that end copy from."""
    if not isinstance(end, str) or count == 0:
        return 0
    return {"edge": 1, "symmetric": count, "reflect": count + 1}[end]


def extended(x: Signal, before: int, left: End, right: End, size: Any) -> Signal:
    """x between those ends, which give it that size."""
    timing = x.timing.after(Window(1, before=before), size)
    after = int((timing.lengths - x.timing.lengths).max()) - before
    ahead, behind = _depth(left, before), _depth(right, after)
    if ahead:
        wait = x.timing.frames_for(x.timing.delay + ahead) - timing.timeline.period
        timing = replace(timing, warm_up=max(timing.warm_up, wait))

    def needs(span: Span) -> Span:
        lag = span.lag + before + (after + behind - 1 if behind else 0)
        delay = span.delay + (1 - ahead if ahead else before)
        return Span(lag, max(delay, x.timing.delay))

    stage = Stage([x], _Extension(x, before, left, right), needs)
    return stage.results(timing, x.aval.update(shape=x.shape(size)))[0]


def concatenate(node: Node, *operands: Any) -> list[Signal]:
    """An operand that could not be streamed on its own may be an end of another."""
    axis, failures = node.params["dimension"], [x for x in operands if isinstance(x, Exception)]
    places = [n for n, x in enumerate(operands) if isinstance(x, Signal)]
    if not places or axis != time_axis(node.output.shape):
        if failures:
            raise failures[0]
        return each_step(node, *operands)
    if len(places) > 1:
        raise Unstreamable("it puts one whole signal after another")
    (place,), size = places, node.output.shape[axis]

    def end(parts: slice, is_left: bool) -> End:
        values, arrays = node.inputs[parts], operands[parts]
        if not (failed := [each for each in arrays if isinstance(each, Exception)]):
            return jnp.concatenate(arrays, axis) if arrays else None
        if len(values) > 1 or not (mode := _mode(values[0], node.inputs[place], axis, is_left)):
            raise failed[0]
        return mode

    x, left, right = operands[place], end(slice(place), True), end(slice(place + 1, None), False)
    before = sum(value.shape[axis] for value in node.inputs[:place])
    if jax.export.is_symbolic_dim(before):
        raise Unstreamable("what it puts at the clip's start depends on the clip's length")
    # `jnp.pad` reflects one end after the other, but a short clip must be reflected as a whole.
    inner = x.stage and x.stage.run
    is_right_end = left is None and isinstance(right, str)
    if (
        is_right_end
        and isinstance(inner, _Extension)
        and inner.right is None
        and isinstance(inner.left, str)
    ):
        x, before, left = inner.x, inner.before, inner.left
    return [extended(x, before, left, right, size)]


def _mode(part: Value, x: Value, axis: int, is_left: bool) -> str | None:
    steps = x.shape[axis]
    flip = part.made_by("rev")
    is_flipped = bool(flip and tuple(flip.params["dimensions"]) == (axis,))
    part = flip.inputs[0] if flip and is_flipped else part
    if repeated_step(part, axis) == (x, 0 if is_left else steps - 1):
        return "edge"
    if not (part.node and (ends := sliced_steps(part.node, axis)) and part.node.inputs[0] is x):
        return None
    skipped = ends[0] if is_left else steps - ends[1]
    is_mirror = is_flipped or part.shape[axis] == 1
    return {0: "symmetric", 1: "reflect"}.get(skipped) if is_mirror else None
