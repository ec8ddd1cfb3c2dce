"""A model made ready to serve: clips of any length, lists of them, and streams."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count, check_implementation
from jaxkern._core.primitive import Implementation
from jaxkern.models.function import from_function
from jaxkern.models.model import Model
from jaxkern.models.serving.frames import Clips, Frames, why_not_finite
from jaxkern.models.serving.overlapped import Overlapped
from jaxkern.models.serving.pieces import MOST_CLIPS
from jaxkern.models.serving.programs import Programs, host_dtype
from jaxkern.models.serving.results import Results
from jaxkern.models.serving.stepper import Pool, Stepper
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
        self._set_up(Programs(generator), Frames(generator), implementation)

    def _set_up(self, programs: Programs, frames: Frames, implementation: Implementation) -> None:
        self._programs, self._frames, self._implementation = programs, frames, implementation
        self._dtype, context = programs.model.dtype, programs.model.context
        self._overlapped = None
        if context is not None:
            self._overlapped = Overlapped(programs, frames, implementation, context)
        # A model with a context needs neither of these for a whole clip, so they are made late.
        self._stepper: Stepper | None = None
        self._encoder: Vocoder | None = None
        self._making = threading.Lock()
        self._spare_pools: list[Pool] = []
        self._streams: weakref.WeakSet[Streams] = weakref.WeakSet()
        # A stream runs alone. Other models' lists run as several.
        self._rows = 1 if self._overlapped else MOST_CLIPS

    @property
    def compile_seconds(self) -> float:
        return self._programs.seconds + (self._encoder.compile_seconds if self._encoder else 0)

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
        is_list, noun = isinstance(mel, list | tuple), self._frames.noun

        def name(index: int) -> str:
            return f"{noun}[{index}]" if is_list else noun

        clips = self._frames.checked(mel if is_list else [mel], name)
        waves, overflowed = (self._overlapped.run if self._overlapped else self._as_streams)(clips)
        if overflowed:
            raise ValueError(why_not_finite(name(overflowed[0]), self._dtype))
        return waves if is_list else waves[0]

    def encode(self, wave: Any) -> Any:
        """`[samples]` in [-1, 1] to frames, or a list of those to a list. A long wave is streamed.

        It is an error if the model has no encoder.
        """
        with self._making:
            if not self._encoder:
                model = self._programs.model
                sample = jax.ShapeDtypeStruct((), host_dtype(self._dtype))
                jax.eval_shape(type(model).encode, model, sample.update(shape=(1, 2**16)))
                model = from_function(type(model).encode, model, sample)
                encoder = object.__new__(Vocoder)
                encoder._set_up(Programs(model, self._programs.device), Frames(model, "wave"), None)
                self._encoder = encoder
        for each in wave if isinstance(wave, list | tuple) else [wave]:
            if "int" in str(getattr(each, "dtype", "")):
                raise TypeError(f"wave must be floats, got {each.dtype}; divide 16 bits by 32768")
        return self._encoder(wave)

    def streams(self, capacity: int) -> Streams:
        """A pool for up to so many streams at once. It takes the memory for all of them now."""
        streams = Streams(self._get_stepper(), capacity)
        with self._making:
            self._streams.add(streams)
        return streams

    def stream(self, chunks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """Yields each frame's samples as soon as the frames that reach them have come.

        Joined, they are the samples of the whole clip. It takes the next chunk only when it has
        nothing left to yield.

        Args:
            chunks: The clip's frames in order, as `[frames, ...]` of any sizes, empty too.
        """
        stepper = self._get_stepper()

        def with_samples(held: np.ndarray, name: str, results: Results) -> np.ndarray:
            (samples,) = results.wait()
            if results.overflowed:
                raise ValueError(why_not_finite(name, self._dtype))
            return np.concatenate([held, samples])

        with self._pool() as pool:
            held = stepper.empty  # the first samples of a frame whose last are not ready
            for name, chunk in ((f"chunk {n}", chunk) for n, chunk in enumerate(chunks)):
                frames = self._frames.checked([chunk], [name].__getitem__)
                held = with_samples(held, name, pool.advance([0], frames))
                ready, held = np.split(held, [len(held) - len(held) % stepper.rate])
                if len(ready):
                    yield ready
            rest = pool.advance([0], self._frames.none, ends=True)
            if len(held := with_samples(held, "the last chunk", rest)):
                yield held

    def warm_up(self, max_frames: int) -> None:
        """Compiles every program that clips, lists or chunks of up to that length need. That
        includes those of its pools of streams, which `Streams.warm_up` can do alone.

        On a GPU it leaves each captured as a CUDA graph. Call it after the process has compiled
        its other programs, since XLA drops all graphs whenever it compiles one.
        """
        max_frames, stepper = as_count("max_frames", max_frames), self._get_stepper()
        with self._making:
            pools = list(self._streams)
        with self._pool() as own:
            drain = -(-stepper.stream.delay // stepper.rate) * stepper.stream.period
            own.compile_all(max_frames + drain)
            for streams in pools:
                streams._compile_all(max_frames)
            if self._overlapped:
                self._overlapped.compile_all(max_frames)
                self._overlapped.capture()
            for streams in pools:
                streams._capture()
            own.capture()
            own.allow_any_length()

    def _as_streams(self, clips: Clips) -> tuple[list[np.ndarray], list[int]]:
        """Clips of about one length share their steps."""
        order, arrays = np.argsort(clips.lengths).tolist(), clips.split()
        waves: dict[int, np.ndarray] = {}
        overflowed = []
        for start in range(0, len(order), self._rows):
            members = order[start : start + self._rows]
            with self._pool() as pool:
                own = Clips.of([arrays[index] for index in members])
                results = pool.advance(range(len(members)), own, ends=True)
            waves.update(zip(members, results.wait(), strict=True))
            overflowed += [members[row] for row in results.overflowed]
        return [waves[index] for index in range(len(order))], sorted(overflowed)

    def _get_stepper(self) -> Stepper:
        with self._making:
            if not self._stepper:
                self._stepper = Stepper(self._programs, self._frames, self._implementation)
            return self._stepper

    @contextmanager
    def _pool(self) -> Iterator[Pool]:
        """One that no other call is using. An error may cost its state, so it is then dropped."""
        stepper = self._get_stepper()
        with self._making:
            pool = self._spare_pools.pop() if self._spare_pools else Pool(stepper, self._rows)
        for row in range(self._rows):
            pool.restart(row)
        yield pool
        with self._making:
            self._spare_pools = [*self._spare_pools, pool][-MOST_CLIPS:]
