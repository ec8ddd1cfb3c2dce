"""Traces one call of a function, whatever its arguments and results are.

The arguments are closed over, so each stays what it was: a flag, a NumPy array or a tracer.
"""

import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import jax


def trace_call(
    f: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """A jaxpr of no arguments, and what turns its results into the call's."""
    modules = _Modules((f, args, kwargs))
    leaves: list[Any] = []
    trees: list[Any] = []

    def call() -> list[Any]:
        result, updates = modules.call()
        flat, tree = jax.tree.flatten((result, updates))
        trees.append(tree)
        leaves.extend(_TRACED if _is_traced(leaf) else leaf for leaf in flat)
        return list(filter(_is_traced, flat))

    def finish(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        result, updates = trees[0].unflatten(next(remaining) if x is _TRACED else x for x in leaves)
        modules.update(updates)
        return result

    return jax.make_jaxpr(call)(), finish


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def split_arrays(params: Any) -> tuple[Any, list[Any]]:
    """What is not an array, such as a layer's activation, and the arrays."""
    leaves, tree = jax.tree.flatten(params)
    others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return (tree, others), list(filter(is_array, leaves))


def join_arrays(others: Any, arrays: list[Any]) -> Any:
    (tree, leaves), remaining = others, iter(arrays)
    return tree.unflatten(next(remaining) if leaf is None else leaf for leaf in leaves)


_TRACED = object()


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


class _Modules:
    """The Flax NNX objects of a call. They refuse to change under a trace that did not make them,
    so the call gets copies, and what changes in those is written back."""

    def __init__(self, call: tuple[Any, Any, Any]) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        f, args, kwargs = self._call = call
        self._is_method = isinstance(f, MethodType)
        self._leaves: list[Any] = []
        self._tree: Any = None
        if self._nnx:
            owner = f.__self__ if self._is_method else f
            self._leaves, self._tree = jax.tree.flatten((owner, args, kwargs), self._is_module)
        self._modules = list(filter(self._is_module, self._leaves))

    def call(self) -> tuple[Any, Any]:
        """The result, and the variables that it changed."""
        f, args, kwargs = self._call
        if not self._modules:
            return f(*args, **kwargs), None
        nnx = self._nnx
        copies = nnx.merge(*nnx.split(self._modules), copy=True)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(copies))}
        remaining = iter(copies)
        leaves = (next(remaining) if self._is_module(leaf) else leaf for leaf in self._leaves)
        owner, args, kwargs = self._tree.unflatten(leaves)
        result = (MethodType(f.__func__, owner) if self._is_method else owner)(*args, **kwargs)

        def has_changed(path: Any, variable: Any) -> bool:
            return list(map(id, before.get(path, []))) != list(map(id, jax.tree.leaves(variable)))

        after = nnx.to_flat_state(nnx.state(copies))
        return result, nnx.from_flat_state([entry for entry in after if has_changed(*entry)])

    def update(self, changed: Any) -> None:
        if changed:
            self._nnx.update(self._modules, changed)

    def _is_module(self, value: Any) -> bool:
        return isinstance(value, self._nnx.Pytree | self._nnx.Variable)
