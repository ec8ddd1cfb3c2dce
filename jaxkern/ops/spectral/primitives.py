"""The primitives of the transforms, and their derivative rules.

`stft` is linear in its wave and in its windows, and `istft` is its transpose with other windows. A
spectrogram has a tangent and a cotangent for its wave, as `_core/derivatives.py` describes. Those
of a window or of filters come from the formula.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.core_axes import Core, Weights
from jaxkern._core.derivatives import (
    cotangent_formula,
    jvp_through,
    link_derivatives,
    nonzero,
    tangent_formula,
)
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Formula
from jaxkern._core.rowwise import RowwisePrimitive
from jaxkern.ops.spectral import formula, kernels


class _SpectralPrimitive(RowwisePrimitive):
    """Its rows are clips. Its operands are their waves or spectra, the windows, any filters and any
    lengths. A spectrogram's derivatives then take its result, if that is a logarithm."""

    def __init__(
        self, name: str, call: Callable[..., Array], plain: Formula, result: Any, core_rank: int = 1
    ) -> None:
        def results(*avals: ShapedArray, live: Any = None, **params: Any) -> list[ShapedArray]:
            return [result(*avals, **params)]

        super().__init__(name, formula=plain, results=results, platforms=CUDA_ALONE)
        self._call, self._core_rank = call, core_rank

    def __call__(self, *operands: Array, implementation: Any, **params: Any) -> Sequence[Array]:
        uncovered = kernels.unless_covered(*operands, **params)
        return super().__call__(
            *operands, implementation=implementation, uncovered=uncovered, **params
        )

    def core(self, *avals: ShapedArray, **params: Any) -> Core:
        return Core.of(avals[0].ndim, -1, self._core_rank)

    def weights(self, **params: Any) -> Weights:
        has_filters = "magnitudes" in params and params["magnitudes"].has_filters
        return Weights([1, 2] if has_filters else [1])

    def call(self, hardware: Hardware, /, *operands: Array, live: Any = None, **params: Any) -> Any:
        return [self._call(*operands, **params)]


def _bilinear_jvp(
    primitive: _SpectralPrimitive, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    live, _ = nonzero(tangents)
    terms = [
        primitive.bind(*primals[:n], tangents[n], *primals[n + 1 :], **params)[0]
        for n in range(2)
        if live[n]
    ]
    return _with_tangent(primitive.bind(*primals, **params), terms)


def _bilinear_transpose(
    primitive: _SpectralPrimitive,
    transpose: _SpectralPrimitive,
    cotangents: Sequence[Any],
    first: Any,
    *rest: Any,
    **params: Any,
) -> list[Any]:
    if not nonzero(cotangents)[1]:
        return [None] * (1 + len(rest))
    if any(map(ad.is_undefined_primal, rest)):
        return primitive.transpose_formula(cotangents, first, *rest, **params)
    return [*transpose.bind(*cotangents, *rest, **params), *[None] * len(rest)]


def _spectrogram_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, implementation: Any, **params: Any
) -> tuple[Any, Any]:
    results = spectrogram_p.bind(*primals, implementation=implementation, **params)
    (x_is_live, *others), terms = nonzero(tangents)[0], []
    if x_is_live:
        known = [*primals, *results[: params["magnitudes"].log_floor is not None]]
        live = (True, *[False] * len(known[1:]))
        terms += _tangent_p.bind(
            *known, tangents[0], live=live, implementation=implementation, **params
        )
    if any(others):
        of_weights = partial(formula.spectrogram_formula, primals[0])
        terms += jvp_through(of_weights, primals[1:], tangents[1:], **params)[1]
    return _with_tangent(results, terms)


def _with_tangent(results: Sequence[Array], terms: Sequence[Array]) -> tuple[Any, Any]:
    zero = ad.Zero(jax.typeof(results[0]).to_tangent_aval())
    return results, [sum(terms[1:], terms[0]) if terms else zero]


stft_p = _SpectralPrimitive("stft", kernels.stft, formula.stft_formula, formula.stft_type)
stft_transpose_p = _SpectralPrimitive(
    "stft_transpose", kernels.stft_transpose, formula.stft_transpose_formula, formula.wave_type, 2
)
# `istft` with the window that it was given. `streaming` reads it, and nothing runs it.
istft_p = _SpectralPrimitive(
    "istft", kernels.stft_transpose, formula.stft_transpose_formula, formula.wave_type, 2
)
for one, other in (stft_p, stft_transpose_p), (stft_transpose_p, stft_p):
    ad.primitive_jvps[one] = partial(_bilinear_jvp, one)
    ad.primitive_transposes[one] = partial(_bilinear_transpose, one, other)

spectrogram_p = _SpectralPrimitive(
    "spectrogram", kernels.spectrogram, formula.spectrogram_formula, formula.spectrogram_type
)
_tangent_p = _SpectralPrimitive(
    "spectrogram_tangent",
    kernels.spectrogram_tangent,
    partial(tangent_formula, formula.spectrogram_formula),
    formula.spectrogram_type,
)
_tangent_p.target = stft_p.target
_cotangent_p = _SpectralPrimitive(
    "spectrogram_cotangent",
    kernels.spectrogram_cotangent,
    partial(cotangent_formula, formula.spectrogram_formula),
    lambda x, *_, **__: x.update(weak_type=False),
)
ad.primitive_jvps[spectrogram_p] = _spectrogram_jvp
link_derivatives(_tangent_p, _cotangent_p)
