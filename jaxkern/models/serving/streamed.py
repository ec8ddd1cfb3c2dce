"""A `Vocoder`'s own streams: whole clips of a model with no finite context, and `stream`."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from jax.typing import ArrayLike

from jaxkern.models.serving.frames import Clips, why_not_finite
from jaxkern.models.serving.pieces import MOST_CLIPS
from jaxkern.models.serving.results import Results
from jaxkern.models.serving.stepper import Pool, Stepper

MAX_SPARE_POOLS = 8  # kept for later calls, however many threads have called at once


class Streamed:
    """Each call borrows a small pool, so several threads may call at once."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        # A model with a context runs its lists as overlapping pieces, and needs only one row here.
        self._rows = MOST_CLIPS if stepper.programs.model.context is None else 1
        self._spare_pools: list[Pool] = []
        self._lock = threading.Lock()

    def run(self, clips: Clips) -> tuple[list[np.ndarray], list[int]]:
        """Their samples, and the indices of any that overflow. Clips of about one length share
        their steps."""
        order, arrays = np.argsort(clips.lengths).tolist(), clips.split()
        waves: dict[int, np.ndarray] = {}
        overflowed = []
        for start in range(0, len(order), self._rows):
            members = order[start : start + self._rows]
            with self.borrow_pool() as pool:
                own = Clips.of([arrays[index] for index in members])
                results = pool.advance(range(len(members)), own, ends=True)
            waves.update(zip(members, results.wait(), strict=True))
            overflowed += [members[row] for row in results.overflowed]
        return [waves[index] for index in range(len(order))], sorted(overflowed)

    def stream(self, chunks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """As `Vocoder.stream`."""
        stepper = self.stepper

        def with_samples(held: np.ndarray, name: str, results: Results) -> np.ndarray:
            (samples,) = results.wait()
            if results.overflowed:
                raise ValueError(why_not_finite(name, stepper.frames.model_dtype))
            return np.concatenate([held, samples])

        with self.borrow_pool() as pool:
            held = stepper.empty  # the first samples of a frame whose last are not ready
            for name, chunk in ((f"chunk {n}", chunk) for n, chunk in enumerate(chunks)):
                frames = stepper.frames.checked([chunk], [name].__getitem__)
                held = with_samples(held, name, pool.advance([0], frames))
                ready, held = np.split(held, [len(held) - len(held) % stepper.rate])
                if len(ready):
                    yield ready
            rest = pool.advance([0], stepper.frames.none, ends=True)
            if len(held := with_samples(held, "the last chunk", rest)):
                yield held

    @contextmanager
    def borrow_pool(self) -> Iterator[Pool]:
        """One that no other call is using. An error may cost its state, so it is then dropped."""
        with self._lock:
            pool = self._spare_pools.pop() if self._spare_pools else Pool(self.stepper, self._rows)
        for row in range(self._rows):
            pool.restart(row)
        yield pool
        with self._lock:
            self._spare_pools = [*self._spare_pools, pool][-MAX_SPARE_POOLS:]
