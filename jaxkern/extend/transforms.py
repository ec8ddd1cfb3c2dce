"""The programs on which `check_op` compares an op with its formula.

Each takes a `Subject` and returns a `Program`. None needs more than a few times the op's memory.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType

from jaxkern._core.derivatives import is_inexact, restrict
from jaxkern._core.export import export_checks

Function = Callable[..., Any]


class Program(NamedTuple):
    """`run(op, *arrays)` returns a dict, whose keys name its parts in a report. On a mesh, it must
    give what the `unsharded` program does."""

    run: Function
    arrays: Sequence[Any]
    mesh: jax.sharding.Mesh | None = None
    unsharded: "Program | None" = None


class Subject:
    """An op's arguments, with random directions to differentiate in.

    Attributes:
        floats: The arrays that have derivatives.
        tangents: One for each of those.
        cotangents: One for each floating-point result.
    """

    def __init__(self, formula: Function, arrays: Sequence[Any], weights: Collection[int]) -> None:
        self.arrays, self.weights = list(map(np.asarray, arrays)), weights
        self.is_float = tuple(map(is_inexact, self.arrays))
        self.floats = list(compress(self.arrays, self.is_float))
        # With the caller's seed a tangent would equal its array, along which a norm is flat.
        self.rng = np.random.default_rng(list(b"check_op's directions"))
        self.tangents = self.random_like(self.floats)
        self.cotangents = self.random_like(_floats_of(jax.eval_shape(formula, *self.arrays)))

    def random_like(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(self.rng.standard_normal(a.shape)).astype(a.dtype) for a in arrays]

    def on_floats(self, op: Function, arrays: Sequence[Any]) -> tuple[Function, list[Any]]:
        """`op` from a list of its floating-point arrays to one of such results; and its input."""
        restricted = restrict(op, arrays, self.is_float)
        return lambda floats: _floats_of(restricted(*floats)), list(compress(arrays, self.is_float))

    def loss(self, f: Function) -> Function:
        """It is not linear, so that even a linear op has second derivatives to check."""

        def total(floats: Any) -> Array:
            pairs = zip(f(floats), self.cotangents, strict=True)
            return sum((jnp.sum(_wide(y) ** 2 * _wide(c)) for y, c in pairs), jnp.zeros(())) / 2

        return total

    def value_and_gradient(self, op: Function, *arrays: Any) -> dict[str, Any]:
        f, floats = self.on_floats(op, arrays)
        return {"result": op(*arrays), "gradient": jax.grad(self.loss(f))(floats)}

    def doubled(self, index: int, axis: int) -> np.ndarray:
        """That array and another of the same values, along a new axis."""
        return np.stack([self.arrays[index], np.roll(self.arrays[index], 1)], axis)

    def over_rows(self) -> tuple[tuple[int | None, ...], list[np.ndarray]]:
        """`in_axes` and arrays for a `vmap` of all but the weights."""
        axes = tuple(None if n in self.weights else 0 for n in range(len(self.arrays)))
        return axes, [
            a if n in self.weights else self.doubled(n, 0) for n, a in enumerate(self.arrays)
        ]

    def sharded(self, axis_type: AxisType) -> tuple[jax.sharding.Mesh, list[Array], list[jax.P]]:
        """Along the first axis, on up to four of the default platform's devices."""
        devices = jax.local_devices(backend=_default_device().client)[:4]
        count = max(n for n in range(1, len(devices) + 1) if len(self.arrays[0]) % n == 0)
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ["batch"], (axis_type,))
        shared = [n in self.weights or len(a) == 1 for n, a in enumerate(self.arrays)]
        specs = [
            jax.P() if is_shared and n else jax.P("batch") for n, is_shared in enumerate(shared)
        ]
        shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
        return mesh, jax.device_put(self.arrays, shardings), specs


def _floats_of(results: Any) -> list[Any]:
    return list(filter(is_inexact, jax.tree.leaves(results)))


def _wide(array: Any) -> Array:
    return jnp.real(array).astype(jnp.zeros(()).dtype)


def _differentiating(transform: Function) -> Callable[[Subject], Program]:
    """`transform(subject, f, floats)` sees only what has derivatives."""
    return lambda s: Program(lambda op, *arrays: transform(s, *s.on_floats(op, arrays)), s.arrays)


def _forward(s: Subject) -> Program:
    return Program(lambda op, *arrays: {"result": op(*arrays)}, s.arrays)


def _jvp(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    return dict(zip(["result", "tangent"], jax.jvp(f, [floats], [s.tangents]), strict=True))


def _grad(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    return {"gradient": jax.grad(s.loss(f))(floats)}


def _one_array_at_a_time(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    """A derivative's kernel then gets, or gives, only that array's."""
    parts: dict[str, Any] = {"result": f(floats), "tangent": [], "gradient": []}
    for n, (primal, tangent) in enumerate(zip(floats, s.tangents, strict=True)):

        def one(value: Array, n: int = n) -> Any:
            return f([*floats[:n], value, *floats[n + 1 :]])

        parts["tangent"].append(jax.jvp(one, [primal], [tangent])[1])
        parts["gradient"] += jax.vjp(one, primal)[1](s.cotangents)
    return parts


def _linearize(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    result, push = jax.linearize(f, floats)
    pull = jax.linear_transpose(push, floats)
    push_again = jax.linear_transpose(pull, s.cotangents)
    return {"result": result, "gradient": pull(s.cotangents), "tangent": push_again((s.tangents,))}


def _grad_of_jvp(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    return {"curvature": jax.grad(lambda x: jax.jvp(s.loss(f), [x], [s.tangents])[1])(floats)}


def _grad_of_grad(s: Subject, f: Function, floats: Any) -> dict[str, Any]:
    gradient, pull = jax.vjp(jax.grad(s.loss(f)), floats)
    return {"gradient": gradient, "curvature": pull(s.tangents)}


def _vmap(s: Subject) -> Program:
    """Over the rows of all arrays, then over each array alone, on a new last axis."""
    axes, rows = s.over_rows()
    count = len(s.arrays)

    def run(op: Function, *arrays: Array) -> dict[str, Any]:
        plain, rows, doubled = (arrays[n : n + count] for n in range(0, 3 * count, count))
        alone = [
            jax.vmap(lambda a, n=n: op(*plain[:n], a, *plain[n + 1 :]), -1)(doubled[n])
            for n in range(count)
        ]
        return {"result": jax.vmap(op, axes)(*rows), "result with one array mapped": alone}

    return Program(run, [*s.arrays, *rows, *(s.doubled(n, -1) for n in range(count))])


def _vmap_of_grad(s: Subject) -> Program:
    axes, rows = s.over_rows()
    return Program(lambda op, *a: jax.vmap(partial(s.value_and_gradient, op), axes)(*a), rows)


def _scanned(s: Subject, op: Function, *arrays: Array) -> list[Array]:
    f, floats = s.on_floats(op, arrays)

    def step(totals: Any, scale: Array) -> tuple[Any, None]:
        terms = f([scale.astype(value.dtype) * value for value in floats])
        return jax.tree.map(jnp.add, totals, terms), None

    return jax.lax.scan(step, f(floats), jnp.array([0.9, 1.0]))[0]


def _scan(s: Subject) -> Program:
    return Program(lambda op, *a: s.value_and_gradient(partial(_scanned, s, op), *a), s.arrays)


def _checkpoint(s: Subject) -> Program:
    return Program(lambda op, *arrays: s.value_and_gradient(jax.checkpoint(op), *arrays), s.arrays)


def _default_device() -> jax.Device:
    """It follows `jax.default_device`, which the default backend and `jax.export` ignore."""
    (device,) = jnp.zeros(()).devices()
    return device


def _export(s: Subject) -> Program:
    platforms = ["cpu"] if _default_device().platform == "cpu" else None

    def run(op: Function, *arrays: Array) -> dict[str, Any]:
        exporter = jax.export.export(
            jax.jit(op), platforms=platforms, disabled_checks=export_checks()
        )
        return s.value_and_gradient(exporter(*s.arrays).call, *arrays)

    return Program(run, s.arrays)


def _on_mesh(axis_type: AxisType, s: Subject) -> Program:
    mesh, arrays, _ = s.sharded(axis_type)
    return Program(s.value_and_gradient, arrays, mesh, Program(s.value_and_gradient, s.arrays))


def _shard_map(check_vma: bool, s: Subject) -> Program:
    """With a loop inside, whose carry must keep its type."""
    mesh, arrays, specs = s.sharded(AxisType.Auto)
    per_shard = partial(
        jax.shard_map, in_specs=tuple(specs), out_specs=jax.P("batch"), check_vma=check_vma
    )

    def run(op: Function, *arrays: Array) -> dict[str, Any]:
        return s.value_and_gradient(per_shard(partial(_scanned, s, op)), *arrays)

    return Program(run, arrays, mesh, _scan(s))


PROGRAMS: dict[str, Callable[[Subject], Program]] = {
    "jit": _forward,
    "jvp": _differentiating(_jvp),
    "grad": _differentiating(_grad),
    "one array at a time": _differentiating(_one_array_at_a_time),
    "linearize": _differentiating(_linearize),
    "grad of jvp": _differentiating(_grad_of_jvp),
    "grad of grad": _differentiating(_grad_of_grad),
    "vmap": _vmap,
    "vmap of grad": _vmap_of_grad,
    "scan": _scan,
    "checkpoint": _checkpoint,
    "export": _export,
    "Auto mesh": partial(_on_mesh, AxisType.Auto),
    "Explicit mesh": partial(_on_mesh, AxisType.Explicit),
    "shard_map": partial(_shard_map, True),
    "shard_map without check_vma": partial(_shard_map, False),
}
