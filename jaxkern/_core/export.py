"""What `jax.export` must be told about our custom calls."""

import jax

from jaxkern._core.library import TARGET_NAMES


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` for `jax.export`, which refuses custom calls that it does not know.

    The exported program runs wherever this or a later version of jaxkern has been imported. The
    checks also cover each `extend.Library` that is loaded, which that process must load too.

    >>> import jax.numpy as jnp, jaxkern
    >>> x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), jnp.float32)
    >>> exported = jax.export.export(jax.jit(jaxkern.geglu), disabled_checks=export_checks())(x)
    >>> exported.call(jnp.ones((3, 8))).shape
    (3, 4)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(TARGET_NAMES)]
