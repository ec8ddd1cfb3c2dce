"""A generator made ready to serve: any length, lists of clips, and streams."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.models.bigvgan.config import Architecture
from jaxkern.models.bigvgan.generator import Generator
from jaxkern.models.bigvgan.network import arrange, generate
from jaxkern.models.bundle import Bundle
from jaxkern.models.pieces import Piece, Planner

_GPU_OPTIONS: dict[str, Any] = {
    # One CUDA graph in place of some 180 launches, in which a stage's blocks run side by side.
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,
    # A kernel reads its weights in the bundle, and not a copy.
    "xla_gpu_enable_dynamic_slice_fusion": True,
}
_IN_FLIGHT = 2  # batches: the device runs one while the host copies another


class Vocoder:
    """Turns mel frames of any length into samples, with a few compiled programs.

    It keeps a copy of the weights, on the generator's device. Several threads may call it at once.

    Args:
        generator: From `load` or `init`. Its dtype is that of the arithmetic.

    Attributes:
        compile_seconds: The time that its calls have spent compiling so far.
    """

    def __init__(self, generator: Generator) -> None:
        if not isinstance(generator, Generator):
            raise TypeError(
                f"generator must be what load or init returns, got {type(generator).__name__}"
            )
        self._model = Architecture(generator.config)
        self._model.check(generator.params)
        self._planner = Planner(self._model.context)
        first = jnp.asarray(generator.params["conv_pre.weight"])
        self._dtype, self._wide_dtype = first.dtype, arithmetic_dtype(first.dtype)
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
            NumPy samples in [-1, 1], as float32 unless the generator is float64.
        """
        if not isinstance(mel, list | tuple):
            clip = self._checked("mel", mel)
            return self._vocode([(clip, range(len(clip)))])[0]
        clips = [self._checked(f"mel[{n}]", clip) for n, clip in enumerate(mel)]
        return self._vocode([(clip, range(len(clip))) for clip in clips])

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
                yield self._vocode([(frames, range(done, ready))])[0]
                done = min(ready, context)
                frames = frames[ready - done :]
        if done < len(frames):
            yield self._vocode([(frames, range(done, len(frames)))])[0]

    def warm_up(self, max_frames: int) -> None:
        """Compiles and runs every program that clips, lists or chunks of up to that length need."""
        most = as_count("max_frames", max_frames) + 2 * self._planner.context
        for rows, frames in self._planner.shapes(most):
            self._launch((rows, frames), []).block_until_ready()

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

    def _vocode(self, clips: Sequence[tuple[np.ndarray, range]]) -> list[np.ndarray]:
        """The samples of each clip's range of frames."""
        waves, inputs, outputs = [], [], []
        for mel, wanted in clips:
            whole = self._samples(Piece(range(len(mel)), wanted), len(mel))
            waves.append(np.empty(whole.stop - whole.start, self._wide_dtype))
            for piece in self._planner.split(wanted, len(mel)):
                start = (piece.kept.start - wanted.start) * self._model.hop
                inputs.append(mel[piece.read.start : piece.read.stop])
                outputs.append((waves[-1][start:], self._samples(piece, len(mel))))

        def collect(members: list[int], result: Array) -> None:
            for index, row in zip(members, np.asarray(result), strict=False):
                destination, kept = outputs[index]
                destination[: kept.stop - kept.start] = row[kept]

        running: deque[tuple[list[int], Array]] = deque()
        for shape, members in self._planner.batches(map(len, inputs)):
            running.append((members, self._launch(shape, [inputs[index] for index in members])))
            if len(running) == _IN_FLIGHT:
                collect(*running.popleft())
        for batch in running:
            collect(*batch)
        return waves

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
            self._compile(shape, mel)
        return self._programs[shape](self._weights, mel)

    def _compile(self, shape: tuple[int, int], mel: np.ndarray) -> None:
        """A GPU's program ends by copying to pinned memory, which NumPy then reads in place."""
        with self._compiling, jax.set_mesh(None):
            if shape not in self._programs:
                start = time.perf_counter()
                place = self._weights.arrays[self._dtype.name].sharding
                place = place.with_memory_kind("pinned_host") if self._on_gpu else place
                program = jax.jit(self._run, out_shardings=place)
                options = _GPU_OPTIONS if self._on_gpu else None
                self._programs[shape] = program.lower(self._weights, mel).compile(options)
                self.compile_seconds += time.perf_counter() - start

    def _prepare(self, params: dict[str, Array]) -> dict[str, Array]:
        return self._transpose(arrange(self._model, params))

    def _run(self, bundle: Bundle, mel: Array) -> Array:
        weights, lengths = self._transpose(bundle.weights()), jnp.isfinite(mel[..., 0]).sum(1)
        waves = generate(self._model, weights, mel.astype(self._dtype), lengths, None)
        return waves.astype(self._wide_dtype)

    def _transpose(self, weights: dict[str, Array]) -> dict[str, Array]:
        """Tensor cores read float32 kernels with their inputs last, so they are stored that way.
        XLA cancels the transpose back against the one in the op."""
        if not (self._on_gpu and self._dtype == jnp.float32):
            return weights
        return {name: w.mT if name.endswith(".kernel") else w for name, w in weights.items()}
