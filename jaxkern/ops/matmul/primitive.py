"""The products' primitives: types, `vmap`, derivatives, and where they run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import ascii_letters
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxkern._core.broadcasting import broadcast_to, with_size
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.derivatives import drop_unused_saves, unless_zero
from jaxkern._core.explicit_mesh import explicit_mesh, lower_per_shard
from jaxkern._core.origins import before_swapping
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Formula, Implementation, KernelPrimitive
from jaxkern._core.remat import StandIn, checkpoint_as
from jaxkern._core.sharding import mesh_of, result_type, spec_of
from jaxkern.ops.matmul.call import call_kernel
from jaxkern.ops.matmul.choice import cublas_fuses, kernel_pays
from jaxkern.ops.matmul.epilogue import epilogue_tangent
from jaxkern.ops.matmul.product import Product, activate, exact_formula, formula


def _results(*operands: ShapedArray, product: Product) -> list[ShapedArray]:
    sizes = product.sizes(operands)
    shape = [sizes[label] for label in product.out]
    z = result_type(operands, shape, product.dtype, [None] * len(shape))
    if product.sharding:
        z = z.update(sharding=product.sharding)
    y = z.update(shape=with_size(shape, -1, shape[-1] // 2)) if product.is_packed else z
    return [y, *([z] * product.sides if product.save else [])]


class _ProductPrimitive(KernelPrimitive):
    def __init__(self, name: str) -> None:
        super().__init__(name, formula=formula, results=_results, platforms=CUDA_ALONE)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        drop_unused_saves(self, "product")
        checkpoint_as(self, _as_dot_general)

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        """The mapped axis is a new label on the operands that have it. Weights are not copied."""
        product: Product = params.pop("product")
        label = next(c for c in ascii_letters if c not in product.a + product.b)
        a_dim, weight_dims, bias_dims = product.split(dims)
        in_b, in_bias = (
            any(dim is not None for dim in group) for group in (weight_dims, bias_dims)
        )
        in_a = a_dim is not None or not in_b
        mapped = [in_a, *[in_b] * len(weight_dims), *[in_bias] * len(bias_dims)]
        mapped += [True] * product.residual
        operands = [
            batching.bdim_at_front(operand, dim, vmap.size, mesh_axis=vmap.explicit_mesh_axis)
            if flag
            else operand
            for operand, dim, flag in zip(operands, dims, mapped, strict=True)
        ]
        mesh = mesh_of([jax.typeof(operand) for operand in operands])
        spec = product.sharding.spec if product.sharding else [None] * len(product.out)
        product = replace(
            product,
            a=label * in_a + product.a,
            b=label * in_b + product.b,
            out=label + product.out,
            bias=product.bias and label * in_bias + product.bias,
            sharding=jax.NamedSharding(mesh, jax.P(vmap.explicit_mesh_axis, *spec))
            if mesh.explicit_axes
            else None,
        )
        return self.bind(*operands, product=product, **params)

    def _jvp(
        self,
        primals: Sequence[Array],
        tangents: Sequence[Any],
        *,
        product: Product,
        implementation: Implementation,
    ) -> tuple[Any, Any]:
        """The forward kernel also writes the pre-activations z, so it runs only once."""
        bind = partial(self.bind, implementation=implementation)
        y, *zs = bind(*primals, product=replace(product, save=product.activation is not None))
        a, weights, _ = product.split(primals)
        da, d_weights, d_biases = product.split(list(map(unless_zero, tangents)))
        d_residual = unless_zero(tangents[-1]) if product.residual else None

        def z_tangent(side: int, *addends: Array | None) -> Array:
            z, pairs = (zs or [y])[side], [(da, weights[side]), (a, d_weights[side])]
            pairs = [pair for pair in pairs if all(v is not None for v in pair)]
            # Several terms are summed in float32. Transposed, XLA cancels the conversions.
            others = jax.tree.leaves(addends)
            dtype = product.dtype if len(pairs) == 1 and not others else jnp.dtype(jnp.float32)
            bare = Product(
                product.a, product.b, product.out, dtype, product.precision, product.sharding
            )
            terms = [bind(*pair, product=bare)[0] for pair in pairs]
            terms += [broadcast_to(other.astype(dtype), jax.typeof(z)) for other in others]
            return sum(terms[1:], terms[0]).astype(z.dtype) if terms else jnp.zeros_like(z)

        if not zs:
            return [y], [z_tangent(0, *jax.tree.map(product.align_bias, d_biases), d_residual)]
        dzs = [z_tangent(side) for side in range(product.sides)]
        d_biases = [ad.instantiate_zeros(t) for t in product.split(tangents)[2]]
        dy = epilogue_tangent(product, zs, dzs, d_biases, implementation)
        dy = dy if d_residual is None else dy + d_residual
        if not product.save:
            return [y], [dy]
        for side, d_bias in enumerate(d_biases):
            aligned = broadcast_to(product.align_bias(d_bias), jax.typeof(zs[side]))
            dzs[side] += aligned.astype(product.dtype)
        return [y, *zs], [dy, *dzs]

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, product: Product, **params: Any
    ) -> list[Any]:
        """The transpose of a bare product in one operand multiplies by the other."""
        if not product.is_bare or all(map(ad.is_undefined_primal, operands)):
            return self.transpose_formula(cotangents, *operands, product=product, **params)
        (g,), (a, b) = cotangents, operands
        if type(g) is ad.Zero:
            return [None, None]
        of_a = ad.is_undefined_primal(a)
        wanted, out, other, labels = (
            (a.aval, product.a, b, product.b) if of_a else (b.aval, product.b, a, product.a)
        )
        factors = [(g.astype(other.dtype), product.out), (other, labels)]
        (left, left_labels), (right, right_labels) = factors[:: 1 if out[-1] in labels else -1]
        sharding = wanted.sharding if wanted.sharding.mesh.explicit_axes else None
        if product.sharding and not sharding:
            sharding = product.sharding.update(spec=jax.P(*spec_of(wanted)))
        transposed = replace(
            product, a=left_labels, b=right_labels, out=out, dtype=wanted.dtype, sharding=sharding
        )
        (result,) = self.bind(left, right, product=transposed, **params)
        return [result, None] if of_a else [None, result]

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        if self.name == "matmul_shared":
            return True
        return hardware.is_hopper and kernel_pays(params["product"], avals)

    def rival(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> Formula:
        """On Hopper, a product that cuBLAS cannot fuse loses only if it has very few rows. Rounding
        once then costs no more."""
        is_few_rows = hardware.is_hopper and not cublas_fuses(params["product"], avals)
        return exact_formula if is_few_rows else formula

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        sm90 = self.name == "matmul" and hardware.is_hopper
        return call_kernel(*operands, target=self.target_name, sm90=sm90, **params)

    def lower_local(
        self, hardware: Hardware, ctx: Any, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        operands, avals, product = _absorb_transposes(operands, ctx.avals_in, params["product"])
        return super().lower_local(hardware, ctx.replace(avals_in=avals), operands, product=product)

    def lower_sharded(
        self, hardware: Hardware, ctx: Any, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        product, implementation = params["product"], params["implementation"]
        explicit_mesh(ctx)
        axes = dict(zip(product.out, spec_of(ctx.avals_out[0]), strict=True))
        of_a, of_b = (
            dict(zip(labels, spec_of(aval), strict=True))
            for labels, aval in zip((product.a, product.b), ctx.avals_in, strict=False)
        )
        summed = {k: of_a[k] for k in product.a if k not in axes and of_a[k] and of_a[k] == of_b[k]}
        across = tuple(jax.tree.leaves(list(summed.values())))
        if across and (
            not product.is_bare or set(across) & set(jax.tree.leaves(list(axes.values())))
        ):
            raise Uncovered("for this sum across shards")
        if product.is_packed and axes[product.out[-1]]:
            raise Uncovered("for packed weights that are sharded by columns; pass w_gate=")

        def shard(*arrays: Array) -> Sequence[Array]:
            local = replace(
                product, sharding=None, dtype=jnp.dtype(jnp.float32) if across else product.dtype
            )
            results = self.bind(*arrays, product=local, implementation=implementation)
            return [lax.psum(results[0], across).astype(product.dtype)] if across else results

        axes |= summed
        inputs = [[axes.get(label) for label in labels] for labels in product.labels]
        return lower_per_shard(ctx, shard, operands, inputs, list(map(spec_of, ctx.avals_out)))


def _as_dot_general(*, product: Product, implementation: Implementation) -> StandIn:
    """As in plain JAX, a policy that saves products keeps z, and the activation is run again."""

    def axes(labels: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(map(side.index, labels)) for side in (product.a, product.b))

    def restore(*kept: Array) -> list[Array]:
        return [activate(kept, **product.unit, implementation=None), *kept]

    shared = [label for label in product.a if label in product.b]
    summed, batch = ([c for c in shared if (c in product.out) == flag] for flag in (False, True))
    params = {
        "dimension_numbers": (axes(summed), axes(batch)),
        "precision": product.precision,
        "preferred_element_type": product.dtype,
        "out_sharding": product.sharding,
    }
    if product.save and not product.residual:
        return StandIn(lax.dot_general_p, params, product.sides, restore)
    return StandIn(lax.dot_general_p, params, 1 + product.save, lambda *kept: kept)


def _absorb_transposes(
    operands: Sequence[Any], avals: Sequence[ShapedArray], product: Product
) -> tuple[list[Any], list[ShapedArray], Product]:
    """Reads `x` in place where an operand is `x.mT`, which XLA would otherwise write out."""
    operands, avals = list(operands), list(avals)
    for name, indices in (("a", [0]), ("b", range(1, 1 + product.sides))):
        if all(before_swapping(operands[i]) is not None for i in indices):
            labels = getattr(product, name)
            product = replace(product, **{name: labels[:-2] + labels[-1] + labels[-2]})
            for i in indices:
                *leading, rows, columns = avals[i].shape
                operands[i] = before_swapping(operands[i])
                avals[i] = ShapedArray((*leading, columns, rows), avals[i].dtype)
    return operands, avals, product


PRIMITIVES = {name: _ProductPrimitive(name) for name in ("matmul", "matmul_shared")}
