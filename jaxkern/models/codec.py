"""The base of the families whose frames are codes."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxkern import accelerate
from jaxkern._core.arguments import as_array, as_integers, check_implementation
from jaxkern._core.dispatch import INLINE
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.models.config import Config, as_builtin
from jaxkern.models.family import Family, Parameter
from jaxkern.models.layers.module import Module
from jaxkern.models.layers.quantizer import ABSENT


class Codec(Family):
    """A subclass is its `settings` and its networks. Running those shows which parameters it has.

    Attributes:
        unused: Matches the keys of a checkpoint that its networks do not need.
        takes_fewer: Whether it was trained to decode from its first codebooks alone.
    """

    unused: ClassVar[str] = "(?!)"
    takes_fewer: ClassVar[bool] = False
    encoder: ClassVar[Any] = None  # like `decoder`, from `[B, samples]` to codes

    @staticmethod
    def settings(config: Config) -> Any:
        """Besides its own, they have `codebooks`, `codebook_size` and `sampling_rate`."""
        raise NotImplementedError

    @staticmethod
    def decoder(m: Module, c: Any, codes: Array) -> Array:
        """`[B, frames, codebooks]` to `[B, samples]`, with the settings `c`."""
        raise NotImplementedError

    def __call__(
        self,
        codes: ArrayLike,
        /,
        *,
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """`dtype` is that of the arithmetic, by default the weights'."""
        check_implementation(implementation)
        codes, (most,) = as_integers("codes", codes), self.frame.shape
        least = self.least_codebooks or most
        if codes.ndim != 3 or not least <= codes.shape[2] <= most:
            books = most if least == most else f"{least} to {most}"
            raise ValueError(f"codes must be [B, frames, {books}], got shape {codes.shape}")
        dtype = Parameter(()).dtype(self.dtype if dtype is None else dtype)
        return _decode(self._with_arrays(), codes, dtype, implementation)

    def encode(self, wave: ArrayLike) -> Array:
        if not self.encoder:
            return super().encode(wave)
        wave = as_array("wave", wave)
        if not jnp.issubdtype(wave.dtype, jnp.floating):
            raise TypeError(f"wave must be floats, got {wave.dtype}; divide 16 bits by 32768")
        if wave.ndim != 2:
            raise ValueError(f"wave must be [B, samples], got shape {wave.shape}")
        if wave.shape[1] == 0:
            return jnp.zeros((len(wave), 0, *self.frame.shape), jnp.int32)
        return _encode(self._with_arrays(), wave.astype(arithmetic_dtype(self.dtype)))

    @property
    def frame(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.settings(self.config).codebooks,), jnp.int32)

    @property
    def sample_rate(self) -> int:
        return self.settings(self.config).sampling_rate

    @property
    def codebook_size(self) -> int:
        return self.settings(self.config).codebook_size

    @property
    def least_codebooks(self) -> int | None:
        return 1 if self.takes_fewer else None

    @classmethod
    def parameters(cls, config: Config) -> Mapping[str, Parameter]:
        family: Any = cls
        return _find_parameters(family, json.dumps(config, sort_keys=True, default=as_builtin))

    @classmethod
    def uses(cls, key: str) -> bool:
        return not re.search(cls.unused, key)

    def _with_arrays(self) -> "Codec":
        self.check()
        return type(self)(self.config, {name: jnp.asarray(p) for name, p in self.params.items()})


@partial(jax.jit, static_argnums=(2, 3), inline=INLINE)
def _decode(model: Codec, codes: Array, dtype: Any, implementation: Implementation) -> Array:
    c = model.settings(model.config)
    codes = jnp.pad(
        codes, [(0, 0), (0, 0), (0, c.codebooks - codes.shape[2])], constant_values=ABSENT
    )
    network = model.decoder if implementation == "xla" else accelerate(model.decoder)
    return network(Module(lambda name, _: model.params[name], dtype, implementation), c, codes)


@partial(jax.jit, inline=INLINE)
def _encode(model: Codec, wave: Array) -> Array:
    """Codes near a boundary flip with any rounding, so this takes no shortcut in precision."""
    m = Module(lambda name, _: model.params[name], wave.dtype, is_wide=True)
    with jax.default_matmul_precision("highest"):
        return model.encoder(m, model.settings(model.config), wave)


@lru_cache(16)
def _find_parameters(family: Any, config: str) -> dict[str, Parameter]:
    c, found = family.settings(json.loads(config)), {}

    def take(name: str, parameter: Parameter) -> Array:
        if name not in found or parameter.is_wide:
            found[name] = parameter
        return jnp.zeros(parameter.shape, jnp.float32)

    def run() -> None:
        module = partial(Module, take, jnp.dtype(jnp.float32))
        wave = family.decoder(module(), c, jnp.zeros((1, 4, c.codebooks), jnp.int32))
        if family.encoder:
            family.encoder(module(is_wide=True), c, wave)

    jax.eval_shape(run)
    return found
