"""A model made ready to serve: clips of any length, lists of them, and streams."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count, check_implementation
from jaxkern._core.primitive import Implementation
from jaxkern.models.function import from_function
from jaxkern.models.model import Model
from jaxkern.models.serving.frames import Frames, why_not_finite
from jaxkern.models.serving.overlapped import Overlapped
from jaxkern.models.serving.programs import Programs, host_dtype
from jaxkern.models.serving.stepper import Stepper
from jaxkern.models.serving.streamed import Streamed
from jaxkern.models.serving.streams import Streams


class Vocoder:
    """Turns frames of any length into samples, with a few compiled programs.

    It keeps a copy of the weights, on the model's device. Several threads may call it at once.

    Args:
        generator: Any `Model`. Its dtype is that of the arithmetic.
        implementation: As for the model's call.

    Attributes:
        compile_seconds: The time that its calls have spent compiling so far.
    """

    def __init__(self, generator: Model, *, implementation: Implementation = None) -> None:
        if not isinstance(generator, Model):
            raise TypeError(
                "a Vocoder takes what from_function, load or init returns, got "
                + type(generator).__name__
            )
        check_implementation(implementation)
        self._programs, self._frames = Programs(generator), Frames(generator)
        self._implementation, self._overlapped = implementation, None
        if (context := generator.context) is not None:
            self._overlapped = Overlapped(self._programs, self._frames, implementation, context)
        # Each of these traces a network, and many users need neither. So they are made late.
        self._streamed: Streamed | None = None
        self._encoder: Streamed | None = None
        self._pools: weakref.WeakSet[Streams] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def compile_seconds(self) -> float:
        encoder = self._encoder.stepper.programs.seconds if self._encoder else 0
        return self._programs.seconds + encoder

    @overload
    def __call__(self, mel: ArrayLike) -> np.ndarray: ...
    @overload
    def __call__(self, mel: Sequence[ArrayLike]) -> list[np.ndarray]: ...
    def __call__(self, mel: Any) -> Any:
        """`[frames, mels or codebooks]` to `[samples]`, or a list of those to a list.

        Args:
            mel: The frames or the codes, as NumPy's arrays, JAX's, or any that have DLPack. A
                list's clips may differ in length.

        Returns:
            NumPy samples, as float32 unless the model is float64. Several channels are a second
            axis.
        """
        return _run(self._overlapped or self._get_streamed(), self._frames, mel)

    def encode(self, wave: Any) -> Any:
        """`[samples]` in [-1, 1] to frames, or a list of those to a list. A long wave is streamed.

        It is an error if the model has no encoder.
        """
        encoder = self._get_encoder()
        for each in wave if isinstance(wave, list | tuple) else [wave]:
            if "int" in str(getattr(each, "dtype", "")):
                raise TypeError(f"wave must be floats, got {each.dtype}; divide 16 bits by 32768")
        return _run(encoder, encoder.stepper.frames, wave)

    def streams(self, capacity: int) -> Streams:
        """A pool for up to so many streams at once. It takes the memory for all of them now."""
        streams = Streams(self._get_streamed().stepper, capacity)
        with self._lock:
            self._pools.add(streams)
        return streams

    def stream(self, chunks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """Yields each frame's samples as soon as the frames that reach them have come.

        Joined, they are the samples of the whole clip. It takes the next chunk only when it has
        nothing left to yield.

        Args:
            chunks: The clip's frames in order, as `[frames, ...]` of any sizes, empty too.
        """
        return self._get_streamed().stream(chunks)

    def warm_up(self, max_frames: int) -> None:
        """Compiles every program that clips, lists or chunks of up to that length need. That
        includes those of its pools of streams, which `Streams.warm_up` can do alone.

        On a GPU it leaves each captured as a CUDA graph. Call it after the process has compiled
        its other programs, since XLA drops all graphs whenever it compiles one.
        """
        max_frames, streamed = as_count("max_frames", max_frames), self._get_streamed()
        with self._lock:
            pools = list(self._pools)
        with streamed.borrow_pool() as own:
            own.compile_all(max_frames + streamed.stepper.drain_frames)
            for streams in pools:
                streams._compile_all(max_frames)
            if self._overlapped:
                self._overlapped.compile_all(max_frames)
                self._overlapped.capture()
            for streams in pools:
                streams._capture()
            own.capture()
            own.allow_any_length()

    def _shortfall(self) -> int:
        """The samples that it leaves off a clip's last frame, as a DAC with an odd stride does."""
        stepper = self._get_streamed().stepper
        stream, periods = stepper.stream, 4  # a single one may give no samples at all
        return max(periods * stepper.rate - stream.length(periods * stream.period), 0)

    def _get_streamed(self) -> Streamed:
        with self._lock:
            if not self._streamed:
                stepper = Stepper(self._programs, self._frames, self._implementation)
                self._streamed = Streamed(stepper)
            return self._streamed

    def _get_encoder(self) -> Streamed:
        with self._lock:
            if not self._encoder:
                model = _encoder_of(self._programs.model)
                programs = Programs(model, self._programs.device)
                self._encoder = Streamed(Stepper(programs, Frames(model, "wave"), None))
            return self._encoder


def _encoder_of(model: Model) -> Model:
    """A model whose frames are single samples."""
    sample = jax.ShapeDtypeStruct((), host_dtype(model.dtype))
    # A model with no encoder says so here, in its own words.
    jax.eval_shape(type(model).encode, model, sample.update(shape=(1, 2**16)))
    return from_function(type(model).encode, model, sample)


def _run(runner: Overlapped | Streamed, frames: Frames, clips: Any) -> Any:
    """One clip to its result, or a list of clips to a list."""
    is_list = isinstance(clips, list | tuple)

    def name(index: int) -> str:
        return f"{frames.noun}[{index}]" if is_list else frames.noun

    results, overflowed = runner.run(frames.checked(clips if is_list else [clips], name))
    if overflowed:
        raise ValueError(why_not_finite(name(overflowed[0]), frames.model_dtype))
    return results if is_list else results[0]
