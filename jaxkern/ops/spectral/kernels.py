"""What the kernels of ffi_src/ops/spectral take, and their calls. Operands are the primitives'."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.custom_call import Uncovered, call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.conv.folding import pad_axis
from jaxkern.ops.spectral import formula
from jaxkern.ops.spectral.spec import Framing, Magnitudes, find_bands

# As in spectral.h.
SIZES = (16, 20, 32, 64, 128, 256, 400, 512, 960, 1024, 1280, 1920, 2048, 4096)
MAX_SPAN, MAX_FILTERS = 2**30, 512


def unless_covered(
    first: Array, _: Array, *rest: Array, framing: Framing, magnitudes: Magnitudes | None = None
) -> str | None:
    """Names what they cannot take, for `uncovered=`."""
    if first.dtype not in (np.float32, np.complex64):
        return str(first.dtype)
    if framing.n_fft not in SIZES:
        return f"n_fft={framing.n_fft}"
    if magnitudes and magnitudes.has_filters:
        filters = rest[0].shape[1]
        if not (isinstance(filters, int) and 0 < filters <= min(2 * framing.n_fft, MAX_FILTERS)):
            return f"{filters} filters at n_fft={framing.n_fft}"
    return None


def stft(x: Array, *rest: Array, framing: Framing) -> Array:
    result = formula.stft_type(jax.typeof(x), framing=framing)
    operands = _as_clips(x, 1), rest[0], *map(jnp.ravel, rest[1:])
    return _call("stft", result, 2, operands, framing, is_inverse=framing.is_inverse)


def stft_transpose(z: Array, *rest: Array, framing: Framing) -> Array:
    result = formula.wave_type(jax.typeof(z), framing=framing)
    operands = _as_clips(z, 2), rest[0], *map(jnp.ravel, rest[1:])
    return _call("stft_transpose", result, 1, operands, framing, is_inverse=framing.is_inverse)


def spectrogram(x: Array, *rest: Array, framing: Framing, magnitudes: Magnitudes) -> Array:
    result = formula.spectrogram_type(jax.typeof(x), *rest, framing=framing, magnitudes=magnitudes)
    operands = _as_clips(x, 1), *_arrange(rest, framing, magnitudes)
    return _call("spectrogram", result, 2, operands, framing, **_attributes(magnitudes))


def spectrogram_cotangent(
    x: Array, *rest: Array, framing: Framing, magnitudes: Magnitudes
) -> Array:
    y = [] if magnitudes.log_floor is None else [_as_clips(rest[-2], 2)]
    operands = _as_clips(x, 1), _as_clips(rest[-1], 2), *_arrange(rest, framing, magnitudes), *y
    return _call("spectrogram_cotangent", x, 1, operands, framing, **_attributes(magnitudes))


def spectrogram_tangent(
    x: Array, windows: Array, *rest: Array, framing: Framing, magnitudes: Magnitudes
) -> Array:
    """Only forward mode runs it. Its transforms are the kernel's, and the rest is XLA's."""
    filters, lengths = formula.sort_operands(rest, framing, magnitudes)
    z, dz = (stft(wave, windows, *lengths, framing=framing) for wave in (x, rest[-1]))
    return jax.jvp(
        lambda z: formula.from_spectra(z, filters, lengths, framing, magnitudes), [z], [dz]
    )[1]


def _arrange(rest: Sequence[Array], framing: Framing, magnitudes: Magnitudes) -> list[Any]:
    """The windows, any lengths, and any filters with their bands."""
    filters, lengths = formula.sort_operands(rest[1:], framing, magnitudes)
    operands = [rest[0], *map(jnp.ravel, lengths)]
    if filters is None:
        return operands
    if magnitudes.bands:
        bands = np.frombuffer(magnitudes.bands, np.int32).reshape(-1, 2)
    else:  # If XLA learnt that they are constants after all, it would take seconds to fold this.
        bands = find_bands(lax.optimization_barrier(filters))
    return [*operands, pad_axis(filters.T, 1, 0, -framing.bins % 4), bands]


def _attributes(m: Magnitudes) -> dict[str, Any]:
    numbers = {"power": m.power, "epsilon": m.epsilon, "log_floor": m.log_floor or 0.0}
    return {**numbers, "has_filters": m.has_filters}


def _clips_shape(shape: Sequence[Any], core_rank: int) -> tuple[Any, ...]:
    return math.prod(shape[:-core_rank]), *shape[-core_rank:]


def _as_clips(array: Array, core_rank: int) -> Array:
    return array.reshape(_clips_shape(array.shape, core_rank))


def _call(
    name: str, result: Any, core_rank: int, operands: Sequence[Any], f: Framing, **attributes: Any
) -> Array:
    shape = _clips_shape(result.shape, core_rank)
    margin = f.n_fft + 4 * f.hop
    counts = f.samples + 2 * f.padding + margin, f.frames * f.hop + margin, shape[0] * f.frames
    if any(isinstance(count, int) and count > MAX_SPAN for count in counts):
        raise Uncovered(f"for over {MAX_SPAN} samples in a clip, or frames in all")
    (flat,) = call_target(
        Target(name).full_name(), [jax.ShapeDtypeStruct(shape, result.dtype)], *operands,
        n_fft=f.n_fft, hop=f.hop, padding=f.padding, has_lengths=f.has_lengths, **attributes,
    )  # fmt: skip
    return flat.reshape(result.shape)
