"""A generator made ready to serve: any length, lists of clips, and streams."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.models.bigvgan.config import Architecture
from jaxkern.models.bigvgan.generator import Generator, check_route
from jaxkern.models.bigvgan.network import generate
from jaxkern.models.bigvgan.weights import arrange
from jaxkern.models.bundle import Bundle
from jaxkern.models.cuda_graphs import LAUNCH_LOCK, RUNS_TO_CAPTURE, gpu_options
from jaxkern.models.pieces import Piece, Planner

_IN_FLIGHT = 2  # batches: the device runs one while the host copies another


class _Clip(NamedTuple):
    """`name` is for error messages. `wanted` are the frames to give the samples of."""

    name: str
    frames: np.ndarray
    wanted: range


class Vocoder:
    """Turns mel frames of any length into samples, with a few compiled programs.

    It keeps a copy of the weights, on the generator's device. Several threads may call it at once.

    Args:
        generator: From `load` or `init`. Its dtype is that of the arithmetic.
        implementation: As for the generator's call.

    Attributes:
        compile_seconds: The time that its calls have spent compiling so far.
    """

    def __init__(self, generator: Generator, *, implementation: Implementation = None) -> None:
        if not isinstance(generator, Generator):
            raise TypeError(
                f"generator must be what load or init returns, got {type(generator).__name__}"
            )
        self._model, self._implementation = Architecture(generator.config), implementation
        self._model.check(generator.params)
        self._planner = Planner(self._model.context)
        first = jnp.asarray(generator.params["conv_pre.weight"])
        self._dtype, self._wide_dtype = first.dtype, arithmetic_dtype(first.dtype)
        check_route(implementation, self._dtype)
        self._device = first.addressable_shards[0].device
        self._on_gpu = self._device.platform == "gpu"
        with jax.set_mesh(None):  # a type loses its mesh only by way of the host
            params = jax.device_put(jax.device_get(generator.params), self._device)
            self._weights = Bundle.of(jax.jit(self._prepare)(params), self._device)
        self._programs: dict[tuple[int, int], Any] = {}
        self._compiling = threading.Lock()
        self.compile_seconds = 0.0

    @overload
    def __call__(self, mel: ArrayLike) -> np.ndarray: ...
    @overload
    def __call__(self, mel: Sequence[ArrayLike]) -> list[np.ndarray]: ...
    def __call__(self, mel: Any) -> Any:
        """`[frames, mels]` to `[samples]`, or a list of those to a list.

        Args:
            mel: Log-mel frames, in NumPy or JAX. A list's clips may differ in length.

        Returns:
            NumPy samples, as float32 unless the generator is float64. Several channels are a
            second axis.
        """
        if not isinstance(mel, list | tuple):
            return self._vocode([self._whole("mel", mel)])[0]
        return self._vocode([self._whole(f"mel[{n}]", clip) for n, clip in enumerate(mel)])

    def stream(self, chunks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """Yields each frame's samples once `Generator.context` more frames have come.

        Joined, they are the samples of the whole clip. It takes the next chunk only when it has
        nothing left to yield.

        Args:
            chunks: The clip's frames in order, as `[frames, mels]` of any sizes, empty too.
        """
        context = self._planner.context
        frames, done = np.empty((0, self._model.first.inputs), self._wide_dtype), 0
        for number, chunk in enumerate(chunks):
            frames = np.concatenate([frames, self._checked(f"chunk {number}", chunk)])
            if (ready := len(frames) - context) > done:
                yield self._vocode([_Clip(f"chunk {number}", frames, range(done, ready))])[0]
                done = min(ready, context)
                frames = frames[ready - done :]
        if done < len(frames):
            yield self._vocode([_Clip("the last chunk", frames, range(done, len(frames)))])[0]

    def warm_up(self, max_frames: int) -> None:
        """Compiles every program that clips, lists or chunks of up to that length need.

        On a GPU it leaves each captured as a CUDA graph. Call it after the process has compiled
        its other programs, since XLA drops all graphs whenever it compiles one.
        """
        most = as_count("max_frames", max_frames) + 2 * self._planner.context
        for shape in self._planner.shapes(most):
            self._compile(shape)
        for shape in list(self._programs):  # the earlier ones too, whose graphs are now gone
            for _ in range(RUNS_TO_CAPTURE if self._on_gpu else 1):
                self._launch(shape, []).block_until_ready()

    def _whole(self, name: str, mel: ArrayLike) -> _Clip:
        frames = self._checked(name, mel)
        return _Clip(name, frames, range(len(frames)))

    def _checked(self, name: str, mel: ArrayLike) -> np.ndarray:
        frames, mels = np.asarray(mel), self._model.first.inputs
        if frames.dtype.kind not in "iuf" and not jnp.issubdtype(frames.dtype, jnp.floating):
            raise TypeError(f"{name} must be an array of real numbers, got dtype {frames.dtype}")
        if frames.ndim != 2 or frames.shape[1] != mels:
            hint = "; transpose it" if frames.ndim == 2 and frames.shape[0] == mels else ""
            hint = "; pass a batch as a list" if frames.ndim == 3 else hint
            raise ValueError(f"{name} must be [frames, {mels}], got shape {frames.shape}{hint}")
        with np.errstate(over="ignore"):
            frames = frames.astype(self._wide_dtype, copy=False)
        limit = float(jnp.finfo(self._dtype).max)
        if not -limit <= frames.min(initial=0) <= frames.max(initial=0) <= limit:
            frame = np.argmin((abs(frames) <= limit).all(1))
            raise ValueError(f"frame {frame} of {name} is not finite in {self._dtype}")
        return frames

    def _vocode(self, clips: Sequence[_Clip]) -> list[np.ndarray]:
        waves, inputs, outputs = [], [], []
        for name, mel, wanted in clips:
            whole = self._samples(Piece(range(len(mel)), wanted), len(mel))
            shape = whole.stop - whole.start, *self._model.sample_shape
            waves.append(np.empty(shape, self._wide_dtype))
            for piece in self._planner.split(wanted, len(mel)):
                start = (piece.kept.start - wanted.start) * self._model.hop
                inputs.append(mel[piece.read.start : piece.read.stop])
                outputs.append((name, waves[-1][start:], self._samples(piece, len(mel))))

        def collect(members: list[int], result: Array) -> None:
            for index, row in zip(members, np.asarray(result), strict=False):
                name, destination, kept = outputs[index]
                if not np.isfinite(row[kept]).all():
                    raise ValueError(self._why_not_finite(name))
                destination[: kept.stop - kept.start] = row[kept]

        running: deque[tuple[list[int], Array]] = deque()
        for bucket, members in self._planner.batches(map(len, inputs)):
            running.append((members, self._launch(bucket, [inputs[index] for index in members])))
            if len(running) == _IN_FLIGHT:
                collect(*running.popleft())
        for batch in running:
            collect(*batch)
        return waves

    def _why_not_finite(self, name: str) -> str:
        if self._dtype == jnp.float16:
            fix = "Load it as bfloat16 or float32, whose range is far wider"
        else:
            fix = "Check its weights, and that the frames are natural logarithms"
        return f"the samples of {name} are not finite: the model overflows {self._dtype}. {fix}"

    def _samples(self, piece: Piece, frames: int) -> slice:
        """Where the kept frames' samples are in a piece's result."""
        read, kept = piece
        tail = self._model.tail if kept and kept.stop == frames else 0
        start, stop = ((frame - read.start) * self._model.hop for frame in (kept.start, kept.stop))
        return slice(start, stop + tail)

    def _launch(self, shape: tuple[int, int], clips: Sequence[np.ndarray]) -> Array:
        """The padding is NaN, which tells the program the lengths without a second transfer."""
        mel = np.full((*shape, self._model.first.inputs), np.nan, self._wide_dtype)
        for row, clip in zip(mel, clips, strict=False):
            row[: len(clip)] = clip
        if shape not in self._programs:
            self._compile(shape)
        with LAUNCH_LOCK:
            return self._programs[shape](self._weights, mel)

    def _compile(self, shape: tuple[int, int]) -> None:
        """A GPU's program ends by copying to pinned memory, which NumPy then reads in place."""
        with self._compiling, jax.set_mesh(None):
            if shape not in self._programs:
                start = time.perf_counter()
                place = self._weights.arrays[self._dtype.name].sharding
                place = place.with_memory_kind("pinned_host") if self._on_gpu else place
                program = jax.jit(self._run, out_shardings=place)
                mel = jax.ShapeDtypeStruct((*shape, self._model.first.inputs), self._wide_dtype)
                options = gpu_options() if self._on_gpu else None
                self._programs[shape] = program.lower(self._weights, mel).compile(options)
                self.compile_seconds += time.perf_counter() - start

    def _prepare(self, params: dict[str, Array]) -> dict[str, Array]:
        return self._transpose(arrange(self._model, params, copies_wide=False))

    def _run(self, bundle: Bundle, mel: Array) -> Array:
        weights, lengths = self._transpose(bundle.weights()), jnp.isfinite(mel[..., 0]).sum(1)
        waves = generate(
            self._model, weights, mel.astype(self._dtype), lengths, self._implementation,
            in_cuda_graph=self._on_gpu,
        )  # fmt: skip
        return waves.astype(self._wide_dtype)

    def _transpose(self, weights: dict[str, Array]) -> dict[str, Array]:
        """Tensor cores read float32 kernels with their inputs last, so they are stored that way.
        XLA cancels the transpose back against the one in the op."""
        if not (self._on_gpu and self._dtype == jnp.float32):
            return weights
        return {name: w.mT if name.endswith(".kernel") else w for name, w in weights.items()}
