"""Fused CUDA kernels for JAX that work under `jit`, `grad`, `jvp`, `vmap` and sharding."""

from jaxkern.ops.snake import anti_alias_snake

__all__ = ["anti_alias_snake"]
