"""What a benchmark case is, and how it becomes a function of its inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxkern._core.primitive import Implementation

Mode = Literal["forward", "forward + gradient", "gradient", "jvp"]
Resize = Callable[[int], int]
TRAINING: tuple[Mode, ...] = ("forward", "forward + gradient")


@dataclass(frozen=True)
class Input:
    """Random integers in `[low, high)`, or normal floats with deviation `scale`."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    scale: float = 1
    low: int = 0
    high: int | None = None
    is_sorted: bool = False  # along the last axis

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def sample(self, seed: int) -> Array:
        flat = _sample(seed, math.prod(self.shape), self.dtype, self.scale, self.low, self.high)
        array = flat.reshape(self.shape)
        return array.sort() if self.is_sorted else array


@partial(jax.jit, static_argnums=(1, 2, 4, 5))
def _sample(
    seed: int, size: int, dtype: DTypeLike, scale: float, low: int, high: int | None
) -> Array:
    key = jax.random.key(seed, impl="rbg")
    if high is not None:
        return jax.random.randint(key, (size,), low, high, dtype)
    drawn = dtype if jnp.issubdtype(dtype, jnp.complexfloating) else float
    return (scale * jax.random.normal(key, (size,), drawn)).astype(dtype)


@dataclass(frozen=True)
class Case:
    """One row of a table.

    Attributes:
        function: Takes the inputs and `implementation=`.
        traffic: The bytes that must move through memory, which set the floor.
        copy_dtype: That of the jitted `-x` whose rate gives the floor. float32 is the fastest.
        audio_seconds: What a whole model generates. Such a case is timed by the wall clock.
        baseline: What XLA is timed on, if it has a faster form than the op's own formula.
        implementation: Ours. A CPU runs None instead unless it `has_cpu_kernel`.
        gain: What the default buys in this row, which excuses it for being slower.
        tolerance: For the difference from the formula's result, if it is more than a last rounding.
        resized: Gives the same case at other sizes, by a function from each size to its new one.
    """

    label: str
    function: Callable[..., Array]
    inputs: Sequence[Input]
    mode: Mode = "forward"
    traffic: float | None = None
    copy_dtype: DTypeLike = jnp.float32
    baseline: Callable[..., Array] | None = None
    audio_seconds: float | None = None
    implementation: Implementation = "ffi"
    tolerance: float = 0
    has_cpu_kernel: bool = True
    gain: str | None = None
    resized: Callable[[Resize], "Case"] | None = None

    @property
    def dtype(self) -> str:
        """That of its first input or, if that holds codes, of its narrowest weights."""
        first, *rest = (np.dtype(each.dtype) for each in self.inputs)
        has_codes = self.inputs[0].high is not None and rest
        return (min(rest, key=lambda dtype: dtype.itemsize) if has_codes else first).name

    def arguments(self) -> list[Input]:
        """The inputs, then their tangents or the result's cotangent."""
        if self.mode == "forward":
            return list(self.inputs)
        if self.mode == "jvp":
            return [*self.inputs, *(i for i in self.inputs if i.high is None)]
        formula = partial(self.function, implementation="xla")
        result = jax.eval_shape(formula, *(i.struct for i in self.inputs))
        return [*self.inputs, Input(result.shape, result.dtype)]

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        return [argument.struct for argument in self.arguments()]

    def baseline_program(self) -> jax.stages.Wrapped:
        """What XLA is timed on."""
        if not (plain := self.baseline):
            return self.program("xla")
        return replace(self, function=lambda *inputs, implementation: plain(*inputs)).program(None)

    def program(self, implementation: str | None) -> jax.stages.Wrapped:
        """A jitted function of `arguments()`, differentiated in all floating-point inputs."""

        def run(*arguments: Array) -> Any:
            inputs, derivatives = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
            floats = {n: v for n, v in enumerate(inputs) if jnp.issubdtype(v.dtype, jnp.inexact)}

            def f(floats: dict[int, Array]) -> Array:
                merged = (floats.get(n, v) for n, v in enumerate(inputs))
                return self.function(*merged, implementation=implementation)

            if self.mode == "forward":
                return f(floats)
            if self.mode == "jvp":
                return jax.jvp(f, (floats,), (dict(zip(floats, derivatives, strict=True)),))
            result, pull_back = jax.vjp(f, floats)
            return (
                pull_back(*derivatives)
                if self.mode == "gradient"
                else (result, pull_back(*derivatives))
            )

        return jax.jit(run)
