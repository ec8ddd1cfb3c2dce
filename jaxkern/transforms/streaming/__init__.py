"""`streaming`, which turns a network on whole clips into a step on chunks with a state."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_count, as_integers
from jaxkern._core.dispatch import INLINE, integers, operand
from jaxkern._core.sharding import mesh_of, spec_of
from jaxkern.transforms.accelerate import accelerate
from jaxkern.transforms.streaming.clock import Turn
from jaxkern.transforms.streaming.plan import Plan
from jaxkern.transforms.streaming.reader import Reader
from jaxkern.transforms.streaming.run import State, run_chunk, run_in_pool
from jaxkern.transforms.streaming.signal import Signal, Timing
from jaxkern.transforms.streaming.tracing import trace_network
from jaxkern.transforms.tracing import is_array, join_arrays, split_arrays


def streaming(f: Callable[[Any, Array], Array], params: Any, frame: Any) -> "Stream":
    """`f` as a `Stream`, which takes its input a few frames at a time and gives the same result.

    Args:
        f: `f(params, x)` maps `[B, T, ...]` to `[B, T', ...]`. If it mixes steps in a way that
            cannot be streamed exactly, a ValueError names the line.
        params: Any pytree. Only the types of its arrays matter here.
        frame: The `jax.ShapeDtypeStruct` of `x[0, 0]`.

    >>> from jaxkern import conv1d
    >>> kernel, frame = jnp.ones((3, 1, 1)), jax.ShapeDtypeStruct((1,), jnp.float32)
    >>> stream = streaming(lambda kernel, x: conv1d(x, kernel), kernel, frame)
    >>> state = stream.init(1)
    >>> for _ in range(2):
    ...     state, y = stream.step(kernel, state, jnp.ones((1, 2, 1)))
    ...     print(y.ravel())
    [0. 2.]
    [3. 3.]
    """
    if not callable(f):
        raise TypeError(f"streaming takes a function, got {type(f).__name__}")
    if not is_array(frame):
        raise TypeError(f"frame must be the jax.ShapeDtypeStruct of x[0, 0], got {frame!r}")
    return Stream(f, params, frame)


class Stream:
    """Runs many independent streams of one network, a row for each. `streaming` makes it.

    A row's results, joined, are `delay` zeros, then `f` of all its frames, then zeros.

    Attributes:
        rate: The steps of the result for each frame. It is an int, or else a `Fraction`.
        delay: In steps of the result. It is the least possible.
        period: A chunk's frames must be a multiple of this.
        result: The `jax.ShapeDtypeStruct` of one step of the result.
    """

    def __init__(self, f: Callable[[Any, Array], Array], params: Any, frame: Any) -> None:
        self._f = f
        self._frame = ShapedArray(tuple(frame.shape), jax.dtypes.canonicalize_dtype(frame.dtype))
        self._step = jax.jit(self._checked_step, static_argnums=0, inline=INLINE)

        def measure(arrays: list[Array]) -> None:
            plan = self._plan(join_arrays(others, arrays), self._frame)
            rate = plan.y.timing.rate
            self.rate: int | Fraction = int(rate) if rate.denominator == 1 else rate
            self.delay, self.period, self._state = plan.delay, plan.clock.period, plan.state
            self.result = jax.ShapeDtypeStruct(plan.y.aval.shape[2:], plan.y.aval.dtype)
            self._memories, self._lengths = list(plan.memories.values()), plan.y.timing.lengths

        others, arrays = split_arrays(params)
        jax.eval_shape(measure, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays])

    def __repr__(self) -> str:
        size = sum(each.size * each.dtype.itemsize for each in self._state.values())
        timing = f"rate {self.rate}, delay {self.delay}, period {self.period}"
        return f"<Stream of {timing}, with {size:,} bytes of state in a row>"

    def init(self, rows: int) -> State:
        """The state of that many new streams: a dict of a few arrays, each `[rows, size]`."""
        rows = as_count("rows", rows)
        return {name: jnp.zeros((rows, *t.shape), t.dtype) for name, t in self._state.items()}

    def step(
        self,
        params: Any,
        state: State,
        x: ArrayLike,
        reset: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        rows: ArrayLike | None = None,
        counts: ArrayLike | None = None,
    ) -> tuple[State, Array]:
        """The new state, and the next `n * rate` steps of each row. Under `jit`, donate the state.

        Args:
            params: As for `f`.
            state: From `init`, or from the step before.
            x: `[rows, n, ...]`, for any n that is a multiple of `period`.
            reset: A bool for each row: whether a new stream starts there with this chunk.
            lengths: The real frames in each row. Fewer than n ends its stream. Later steps then
                give what is left of the result, whatever x holds.
            rows: For each row of x, its own row of the state. The others idle, at no cost. An index
                outside the state marks a row of x as padding, which gives zeros.
            counts: For each row of x, the frames that take the place of n: a multiple of `period`
                from 0 to n. Its result has `count * rate` steps, and then zeros.
        """
        others, arrays = split_arrays(params)
        reset = None if reset is None else operand("reset", reset)
        given = {"lengths": lengths, "rows": rows, "counts": counts}
        vectors = {name: integers(name, each) for name, each in given.items() if each is not None}
        return self._step(others, arrays, state, operand("x", x), reset, vectors)

    def length(self, frames: int) -> int:
        """The steps of `f`'s result for a clip of so many frames."""
        periods = max(frames - len(self._lengths) + self.period, 0) // self.period
        skipped = periods * self.period
        return int(self._lengths[frames - skipped]) + int(skipped * self.rate)

    def _checked_step(
        self, others: Any, arrays: list[Array], state: State, x: Array, reset: Any, vectors: Any
    ) -> tuple[State, Array]:
        self._check_chunk(x := as_array("x", x))
        rows, frames = x.shape[:2]
        held = len(jax.tree.leaves(state)[0]) if "rows" in vectors and state else rows
        _check_state(state, held, self._state)
        reset = jnp.zeros(rows, bool) if reset is None else as_array("reset", reset)
        if (reset.shape, reset.dtype) != ((rows,), bool):
            raise ValueError(f"reset must be bool[{rows}], got {jax.typeof(reset).str_short()}")
        turns = _turns(reset, vectors, frames, self.period, held)
        return _on_each_shard(partial(self._run, others), arrays, (state, x, turns))

    def _check_chunk(self, x: Array) -> None:
        if x.ndim < 2 or x.shape[2:] != self._frame.shape:
            shape = ", ".join(map(str, ("rows", "n", *self._frame.shape)))
            raise ValueError(f"x must have shape [{shape}], got {x.shape}")
        if x.dtype != self._frame.dtype:
            raise TypeError(f"x must have the frame's dtype, {self._frame.dtype}; got {x.dtype}")
        if not isinstance(frames := x.shape[1], int) or frames == 0 or frames % self.period:
            raise ValueError(
                f"a chunk's frames must be a positive multiple of the period, {self.period}; got "
                f"{frames}. To end a stream on fewer, pad the chunk and give `lengths`."
            )

    def _run(self, others: Any, arrays: list[Array], of_rows: Any) -> tuple[State, Array]:
        """The network is traced again here, so that its types have this mesh and these weights."""
        x = jax.typeof(of_rows[1])
        sharding = x.sharding.update(spec=jax.P(*[None] * (x.ndim - 2)))
        frame = x.update(shape=x.shape[2:], sharding=sharding, weak_type=False)
        plan = self._plan(join_arrays(others, arrays), frame)
        if (plan.state, list(plan.memories.values())) != (self._state, self._memories):
            raise ValueError(
                "these params need another state than those that `streaming` was given. "
                "Call it again with these."
            )
        plan.check_frames(x.shape[1])
        if of_rows[2].row is not None:
            return accelerate(partial(run_in_pool, plan))(*of_rows)
        return accelerate(jax.vmap(partial(run_chunk, plan)))(*of_rows)

    def _plan(self, params: Any, frame: ShapedArray) -> Plan:
        jaxpr, timeline = trace_network(lambda x: self._f(params, x), frame)
        (aval,), reader = jaxpr.in_avals, Reader(timeline)
        x = Signal(aval, Timing.of_size(timeline, aval.shape[1]))
        y = reader.read(jaxpr, x)
        if not (isinstance(y, Signal) and y.axis == 1 and y.aval.shape[0] == 1):
            raise ValueError(
                f"f must turn [B, T, ...] into [B, T', ...], but {list(aval.shape)} became "
                f"{list(jaxpr.out_avals[0].shape)}"
            )
        return Plan(x, y, reader.rates)


def _turns(reset: Array, vectors: dict[str, Any], frames: int, period: int, held: Any) -> Turn:
    """`vectors` are those of `lengths`, `rows` and `counts` that were given."""

    def read(name: str, default: Array, least: int, most: Any) -> Array:
        vector = as_integers(name, vectors.get(name, default))
        if vector.shape != reset.shape:
            raise ValueError(f"{name} must have shape {reset.shape}, got {vector.shape}")
        return vector.clip(least, most).astype(jnp.int32)

    whole = jnp.full(reset.shape, frames, jnp.int32)
    lengths = read("lengths", whole, 0, frames)
    if vectors.keys() <= {"lengths"}:
        return Turn(reset, lengths)
    rows = read("rows", jnp.arange(reset.shape[0], dtype=jnp.int32), -1, held)
    is_held = (rows >= 0) & (rows < held)
    counts = jnp.where(is_held, read("counts", whole, 0, frames) // period * period, 0)
    return Turn(reset | ~is_held, lengths, counts, jnp.where(is_held, rows, held))


def _check_state(state: Any, rows: int, types: dict[str, Any]) -> None:
    wanted = {name: f"{t.dtype}{[rows, *t.shape]}" for name, t in sorted(types.items())}
    given = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", state)
    if given != wanted:
        raise ValueError(f"state must be like this stream's init({rows}), {wanted}; got {given}")


def _on_each_shard(f: Callable[[Any, Any], Any], weights: Any, of_rows: Any) -> Any:
    """On an Explicit mesh, each device runs its own rows, with all of the weights."""
    avals = list(map(jax.typeof, jax.tree.leaves((of_rows, weights))))
    if not (mesh := mesh_of(avals)).explicit_axes:
        return f(weights, of_rows)
    if of_rows[2].row is not None:
        raise NotImplementedError(
            "`rows` and `counts` are for one device's state. On a mesh, call `step` in shard_map."
        )
    specs = (spec_of(jax.typeof(each))[0] for each in jax.tree.leaves(of_rows))
    rows = jax.P(next(filter(None, specs), None))
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            f, in_specs=(jax.P(), rows), out_specs=rows, axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )  # fmt: skip
        return mapped(jax.reshard(weights, jax.P()), jax.reshard(of_rows, rows))
