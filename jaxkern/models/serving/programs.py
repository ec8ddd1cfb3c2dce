"""Compiles a served model's programs, each for one shape, and launches them."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.models.model import Model
from jaxkern.models.serving.cuda_graphs import LAUNCH_LOCK, gpu_options
from jaxkern.models.serving.weights import Weights
from jaxkern.transforms.hoisting import Hoisted
from jaxkern.transforms.tracing import join_arrays, split_arrays


class Recipe(NamedTuple):
    """`f(model, state, request)` gives the new state and `[rows, ...]` results.

    A request is one array, since each transfer costs about as much as a small step.
    """

    key: Hashable
    f: Callable[[Model, Any, Array], tuple[Any, Array]]
    state: Any
    request: jax.ShapeDtypeStruct
    has_branches: bool = False  # that a CUDA graph should run side by side


class Reply(NamedTuple):
    """A launch's results, which may not have come yet. Each row of `flat` ends in a flag."""

    flat: Array
    shape: tuple[int, ...]

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The results, and for each row whether they are all finite."""
        flat = np.asarray(self.flat)
        return flat[:, :-1].reshape(self.shape), flat[:, -1] != 0


class Program(NamedTuple):
    compiled: Any
    pages: dict[int, Array]
    shape: tuple[int, ...]

    def __call__(self, state: Any, request: np.ndarray) -> tuple[Any, Reply]:
        """It does not wait for the device. The state is donated."""
        with LAUNCH_LOCK:
            state, flat = self.compiled(self.pages, state, request)
        return state, Reply(flat, self.shape)


class Programs:
    """It runs on the model's device, with a copy of the weights of its own.

    Attributes:
        model: With its weights on the host.
        seconds: Spent compiling so far.
    """

    def __init__(self, model: Model, device: Any = None) -> None:
        self._others, arrays = split_arrays(model)
        self.device = device or _device_of(arrays)
        self.on_gpu = self.device.platform == "gpu"
        # Through the host, the weights also lose any mesh that they were on.
        originals = [np.array(each) if _is_numeric(each) else each for each in arrays]
        self.model: Model = join_arrays(self._others, originals)
        self._weights = Weights(originals, self.device)
        self.compiled: dict[Hashable, Program] = {}
        self._compiling = threading.Lock()
        self.seconds = 0.0

    def compile(self, recipes: Iterable[Recipe]) -> None:
        """Those that it lacks. XLA compiles each while the next is traced."""
        if not (missing := [each for each in recipes if each.key not in self.compiled]):
            return
        with self._compiling, jax.set_mesh(None), ThreadPoolExecutor(os.cpu_count()) as pool:
            start, jobs = time.perf_counter(), {}
            for recipe in missing:
                if recipe.key not in self.compiled and recipe.key not in jobs:
                    lowered, pages, shape = self.lower(recipe)
                    options = gpu_options(recipe.has_branches) if self.on_gpu else None
                    jobs[recipe.key] = pool.submit(lowered.compile, options), pages, shape
            for key, (job, pages, shape) in jobs.items():
                self.compiled[key] = Program(job.result(), pages, shape)
            self.seconds += time.perf_counter() - start

    def lower(self, recipe: Recipe) -> tuple[Any, dict[int, Array], tuple[int, ...]]:
        """A GPU's program ends by copying to pinned memory, which NumPy then reads in place."""
        shapes = []

        def f(arrays: Sequence[Array], state: Any, request: Array) -> tuple[Any, Array]:
            state, y = recipe.f(join_arrays(self._others, list(arrays)), state, request)
            shapes.append(y.shape)
            flat = y.reshape(len(y), -1).astype(host_dtype(y.dtype))
            flag = jnp.isfinite(flat).all(1, keepdims=True).astype(flat.dtype)
            flat = jnp.concatenate(lax.optimization_barrier([flat, flag]), 1)  # or one thread sums
            return lax.optimization_barrier((state, flat))  # the copy must not cut the graph in two

        weights, arguments = self._weights, (recipe.state, recipe.request)
        hoisted = Hoisted(f, weights.types, arguments, self.device, weights.numbering)
        places = weights.places(hoisted)
        pages = {place.page: weights.pages[place.page] for place in places}

        def serve(pages: dict[int, Array], *arguments: Any) -> Any:
            return hoisted.run([place.read(pages) for place in places], *arguments)

        here = jax.sharding.make_single_device_sharding(self.device)
        host = here.with_memory_kind("pinned_host") if self.on_gpu else here
        program = jax.jit(serve, in_shardings=here, out_shardings=(here, host), donate_argnums=1)
        return program.lower(pages, *arguments), pages, shapes[0]


def host_dtype(dtype: Any) -> np.dtype:
    """Half precision is float32 on the host."""
    return arithmetic_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else np.dtype(dtype)


def _is_numeric(array: Any) -> bool:
    return not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _device_of(arrays: Sequence[Any]) -> Any:
    placed = (each for each in arrays if isinstance(each, Array))
    return next(placed, jax.device_put(np.float32(0))).addressable_shards[0].device
