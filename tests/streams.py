"""Compares a stream with its network on whole clips."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from op_table import Operand, convolution
from support import PLATFORM, TF32, half_ulp, jit_reference, normal, wide

TOLERANCE = 2 * TF32 if PLATFORM == "cuda" else 2e-5


def stream_of(f, params=None, shape=(4,), dtype="float32"):
    return jaxkern.streaming(f, params, jax.ShapeDtypeStruct(shape, dtype))


def drain(stream, params, x, frames, step=None, *, state=None, lengths=None):
    """All that `[rows, T, ...]` gives in chunks of so many frames, without the delay."""
    step, state, pieces = step or stream.step, state or stream.init(len(x)), []
    for start in range(0, x.shape[1], frames):
        ends = {} if lengths is None else {"lengths": lengths - start}
        state, y = step(params, state, x[:, start : start + frames], **ends)
        pieces.append(y)
    return np.concatenate(pieces, 1)[:, stream.delay :]


def assert_streams(
    rng, f, params=None, shape=(4,), dtype="float32", *, lengths=None, sizes=None, **options
):
    """Each row runs clips of those `lengths` one after another, in chunks of those `sizes`.

    Before and after each clip, a row holds what must reach nothing: a stream of NaNs that is cut
    off, and NaNs past the end. The last row is all NaNs. Returns the stream.
    """
    stream = stream_of(f, params, shape, dtype)
    period, whole = stream.period, jit_reference(lambda params, x: f(params, x[None])[0])
    wait = -(-stream.delay // (stream.rate * period)) * period
    lengths = lengths or [
        int(rng.integers(1, wait + 2)),
        2 * wait + int(rng.integers(9 * period)) + 1,
    ]
    sizes = [period * n for n in sizes or [1, int(rng.integers(2, 7))]]
    is_float = jnp.issubdtype(jnp.dtype(dtype), jnp.inexact)

    def draw(frames):
        if is_float:
            return normal(rng, (frames, *shape), dtype)
        return rng.integers(8, size=(frames, *shape)).astype(dtype)

    def poison(frames):
        return np.full((frames, *shape), np.nan if is_float else 2**20, jnp.dtype(dtype))

    def row(order):
        """Yields a chunk, its reset and its length for each size that it is sent, and is then sent
        the result."""
        for length in order:
            for first in [True, False][: rng.integers(3)]:
                frames = yield
                yield poison(frames), first, frames
            clip = draw(length)
            expected, position, pieces = np.asarray(whole(params, clip)), 0, []
            while (position - period) * stream.rate <= stream.delay + len(expected):
                frames = yield
                real = clip[position : position + frames]
                chunk = np.concatenate([real, poison(frames - len(real))])
                # After its end, a row ignores the lengths too.
                count = len(real) if position <= length else rng.integers(frames + 1)
                pieces.append((yield chunk, position == 0, count))
                position += frames
            _assert_joined(np.concatenate(pieces), expected, stream.delay, length, **options)

    step, state = jax.jit(stream.step, donate_argnums=1), stream.init(3)
    rows = dict(enumerate([row(lengths), row(lengths[::-1])]))
    for each in rows.values():
        next(each)
    while rows:
        frames = sizes[rng.integers(len(sizes))]
        entries = [
            rows[n].send(frames) if n in rows else (poison(frames), False, frames) for n in range(3)
        ]
        state, y = step(params, state, *map(np.stack, zip(*entries, strict=True)))
        assert y.shape[1] == frames * stream.rate
        for n, each in list(rows.items()):
            try:
                each.send(np.asarray(y)[n])
            except StopIteration:
                del rows[n]
    _assert_delay_is_least(stream, lambda x: np.asarray(whole(params, x)), draw, max(lengths))
    return stream


def assert_pools(rng, f, params=None, shape=(4,), dtype="float32", *, frames=5, **options):
    """Three streams lie anywhere in a state of five rows. Each step has some of them, in any order
    and with any counts up to so many periods, and rows of padding. All else is NaN."""
    stream = stream_of(f, params, shape, dtype)
    period, whole = stream.period, jit_reference(lambda params, x: f(params, x[None])[0])
    length = period * (3 * frames + 2) + int(stream.delay // stream.rate)
    clips = dict(zip(rng.permutation(5), normal(rng, (3, length, *shape), dtype), strict=False))
    positions, pieces = dict.fromkeys(clips, 0), {row: [] for row in clips}
    step = jax.jit(stream.step, donate_argnums=1)
    state = {
        name: array + jnp.asarray(np.nan if array.dtype.kind in "fV" else 0, array.dtype)
        for name, array in stream.init(5).items()
    }
    while min(positions.values()) * stream.rate < stream.delay + stream.length(length):
        rows, x = (
            rng.permutation([*clips, -1, 5, 9])[:4],
            np.full((4, frames * period, *shape), np.nan),
        )
        counts = period * rng.integers(frames + 1, size=4)
        starts = np.array([positions.get(row, 0) for row in rows])
        for n in np.flatnonzero(np.isin(rows, list(clips))):
            real = clips[rows[n]][starts[n] : starts[n] + counts[n]]
            x[n, : len(real)] = real
        ends = (length - starts).clip(0)
        state, y = step(params, state, x.astype(dtype), starts == 0, ends, rows=rows, counts=counts)
        for row, count, result in zip(rows, counts, np.asarray(y), strict=True):
            given = int(count * stream.rate) if row in clips else 0
            assert not result[given:].any()
            if given:
                pieces[row].append(result[:given])
                positions[row] += count
    for row, clip in clips.items():
        expected = np.asarray(whole(params, clip))
        assert stream.length(length) == len(expected)
        _assert_joined(np.concatenate(pieces[row]), expected, stream.delay, length, **options)


def _assert_joined(actual, expected, delay, length, tolerance=TOLERANCE):
    assert (actual.dtype, actual.shape[1:]) == (expected.dtype, expected.shape[1:])
    before, within, after = np.split(actual, [delay, delay + len(expected)])
    assert not before.any() and not after.any(), f"with {length} frames"
    if jnp.iscomplexobj(expected):
        within, expected = (np.stack([z.real, z.imag]) for z in (within, expected))
    allowed = tolerance * max(abs(wide(expected)).max(initial=0), 1e-1)
    if jnp.issubdtype(expected.dtype, jnp.floating):
        allowed += half_ulp(wide(expected), expected.dtype)
    is_close = abs(wide(within) - wide(expected)) <= allowed
    assert is_close.all(), f"with {length} frames, at steps {np.unique(np.nonzero(~is_close)[0])}"


def _assert_delay_is_least(stream, whole, draw, length):
    """With one step less, a chunk would end on a step that depends on what follows the chunk."""
    if stream.delay == 0:
        return
    first = int(-(-stream.delay // (stream.rate * stream.period))) * stream.period
    clip = draw(length := max(length, first + 3 * stream.period))

    def depends(frames, others):
        index = int(frames * stream.rate) - stream.delay
        one, other = (whole(x)[index : index + 1] for x in (clip, others(clip[:frames])))
        return one.shape != other.shape or (one != other).any()

    def go_on(start, loudness=1):
        return np.concatenate([start, (loudness * draw(length - len(start))).astype(start.dtype)])

    # The last taps of several filters in a row may hide all but a very loud frame.
    futures = go_on, partial(go_on, loudness=1e9), lambda start: start
    assert any(depends(n, f) for f in futures for n in range(first, length, stream.period))


def _in_two_steps(f, **pooled):
    """A row's function. Its reference, with "xla", is the network on the whole clip."""

    def function(x, *params, implementation):
        if implementation == "xla":
            return f(params, x)
        found = stream_of(f, params, x.shape[2:])
        state, first = found.step(params, found.init(len(x)), x[:, :3], **pooled)
        return jnp.concatenate([first, found.step(params, state, x[:, 3:], **pooled)[1]], 1)

    return function


def _layers(params, x):
    x, alpha = jnp.tile(x, 17), jnp.tile(abs(params[1]), 17)  # too wide to be folded
    kernel = jnp.tile(params[0], (1, 17, 17)) / 64
    options = {"padding": "CAUSAL", "input_activation": jaxkern.Snake(alpha)}
    x = jaxkern.conv1d(x, kernel, **options)
    for _ in range(2):  # enough layers for their Snakes' parameters to be joined
        x = jaxkern.conv1d(x, kernel, residual=x, **options)
    return jaxkern.conv1d(x, jnp.tile(kernel, 4), **options)[..., :8]


def _filter(params, x):
    options = {"padding": "CAUSAL", "groups": 8, "activation": "silu"}
    return jaxkern.conv1d(x, params[0][:, :1], bias=params[1], **options)


def _attention(params, x):
    q = (x * params[1]).reshape(len(x), -1, 2, 4)
    y = jaxkern.sliding_window_attention(q, q[:, :, :1], q[:, :, 1:], window=3)
    return y.reshape(x.shape)


def _all_kinds(params, x):
    """The padding makes up for the Snake's delay."""
    x = jnp.pad(_attention(params, _filter(params, x)), ((0, 0), (5, 0), (0, 0)))
    snake = jaxkern.Snake(1 + abs(params[1]), anti_alias=True)
    return jaxkern.conv1d(
        x, params[0] / 4, input_activation=snake, bias=params[0].ravel()[8:16], padding=(2, -5)
    )


_OPERANDS = [Operand((2, 7, 8)), Operand((3, 8, 8), shared=True), Operand((8,), shared=True)]
STREAM_ROWS = [
    replace(convolution(f"stream{f.__name__}", _in_two_steps(f), _OPERANDS), tolerance=2 * TF32)
    for f in (_layers, _filter, _attention)
]
_ALL = _in_two_steps(_all_kinds, rows=np.int32([1, 0]))
STREAM_ROWS.append(replace(convolution("stream_pooled", _ALL, _OPERANDS), tolerance=2 * TF32))
