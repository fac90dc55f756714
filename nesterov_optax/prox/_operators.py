"""The mathematics of the proximal operators. `prox` checks their arguments and names them.

Each is written with `where`, so that its derivative is finite at zeros and bounds, and so that a
NaN stays a NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import root

Axis: TypeAlias = int | tuple[int, ...] | None


def squared(x: jax.Array) -> jax.Array:
    return (x * jnp.conj(x)).real


def group_norms(x: jax.Array, axis: Axis) -> jax.Array:
    return root(jnp.sum(squared(x), axis, keepdims=True))


def _with_length(x: jax.Array, length: jax.Array, wanted: jax.Array) -> jax.Array:
    """Rescales `x` from `length` to `wanted`."""
    return x / jnp.where(length == 0, 1, length).astype(x.dtype) * wanted.astype(x.dtype)


def _shrink(x: jax.Array, length: jax.Array, threshold: jax.Array) -> jax.Array:
    shrunk = x - _with_length(x, length, threshold)
    return jnp.where(length < threshold, 0, shrunk)


def soft_threshold(x: jax.Array, threshold: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _shrink(x, jnp.abs(x), threshold)
    return jnp.where(jnp.abs(x) < threshold, 0, x - jnp.sign(x) * threshold)


def group_threshold(x: jax.Array, threshold: jax.Array, axis: Axis) -> jax.Array:
    return _shrink(x, group_norms(x, axis), threshold)


def clip(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    clipped = jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))
    return jnp.where(lower <= upper, clipped, jnp.nan)


@jax.custom_jvp
def singular_value_threshold(matrix: jax.Array, threshold: jax.Array) -> jax.Array:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return _product(left * jnp.maximum(values - threshold, 0).astype(left.dtype), right)


@singular_value_threshold.defjvp
def _singular_value_threshold_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """By divided differences. The SVD's own derivative is NaN where singular values repeat."""
    (matrix, threshold), (change, threshold_change) = primals, tangents
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    kept = (values >= threshold).astype(values.dtype)
    shrunk = jnp.maximum(values - threshold, 0)

    def slope(rise: jax.Array, run: jax.Array, fallback: jax.Array) -> jax.Array:
        ratio = jnp.where(run == 0, fallback, rise / jnp.where(run == 0, 1, run))
        return ratio.astype(matrix.dtype)

    # Two kept values differ by as much after the shift as before it, whatever the rounding.
    gaps = jnp.where(kept[:, None] == kept, 0, values[:, None] - values)
    stretch = slope(shrunk[:, None] - shrunk, gaps, kept)
    rotation = slope(shrunk[:, None] + shrunk, values[:, None] + values, kept)
    outward = slope(shrunk, values, kept)

    by_left, by_right = _product(left.conj().T, change), _product(change, right.conj().T)
    core = _product(by_left, right.conj().T)
    inside = (stretch * (core + core.conj().T) + rotation * (core - core.conj().T)) / 2
    inside -= jnp.diag(kept * threshold_change).astype(matrix.dtype)
    tangent = (
        _product(left, _product(inside, right))
        + _product((by_right - _product(left, core)) * outward, right)
        + _product(left * outward, by_left - _product(core, right))
    )
    return singular_value_threshold(matrix, threshold), tangent


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # An accelerator's default precision would leave a projection 10⁻³ off.
    return jnp.matmul(a, b, precision="highest")


def _over_leaves(
    reduce: Callable[..., jax.Array], combine: Callable[..., jax.Array], tree: Tree, axis: Axis
) -> jax.Array:
    """Reduces all leaves to a scalar, or the only leaf along `axis`."""
    parts = [reduce(leaf, axis, keepdims=axis is not None) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(combine, parts)


_total = functools.partial(_over_leaves, jnp.sum, jnp.add)
_largest = functools.partial(
    _over_leaves, functools.partial(jnp.max, initial=-jnp.inf), jnp.maximum
)


@functools.partial(jax.jit, static_argnums=2)  # so that eager calls reuse the compiled loop
def project_simplex(tree: Tree, total: jax.Array, axis: Axis) -> Tree:
    """Michelot's algorithm: unlike a sort, it takes a few linear passes and keeps the sharding."""
    # Shifting by the maximum changes nothing, but keeps a large input from drowning `total`.
    top = jax.lax.stop_gradient(_largest(tree, axis))
    shifted = jax.tree.map(lambda x: x - top, tree)

    def level_above(floor: jax.Array, entries: Tree, total: jax.Array) -> jax.Array:
        """The level that leaves `total` above it, if the entries below `floor` are dropped."""
        mass = _total(jax.tree.map(lambda x: jnp.where(x < floor, 0, x), entries), axis)
        count = _total(jax.tree.map(lambda x: (x >= floor).astype(x.dtype), entries), axis)
        return (mass - total) / count

    fixed, fixed_total = jax.lax.stop_gradient((shifted, total))

    def rise(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        level = jnp.maximum(carry[0], level_above(carry[0], fixed, fixed_total))
        return level, jnp.any(level > carry[0])

    start = (jnp.zeros_like(top) - fixed_total, ~jnp.all(jnp.isnan(top)))
    floor, _ = jax.lax.while_loop(lambda carry: carry[1], rise, start)
    level = level_above(floor, shifted, total)
    return jax.tree.map(lambda x: jnp.where((x < floor) | (x < level), 0, x - level), shifted)


def project_l1_ball(tree: Tree, radius: jax.Array, axis: Axis) -> Tree:
    sizes = jax.tree.map(jnp.abs, tree)
    inside = _total(sizes, axis) <= radius
    return jax.tree.map(
        lambda x, size, wanted: jnp.where(inside, x, _with_length(x, size, wanted)),
        tree,
        sizes,
        project_simplex(sizes, radius, axis),
    )


def project_l2_ball(tree: Tree, radius: jax.Array, axis: Axis) -> Tree:
    # In units of the largest entry, so that no square overflows or underflows.
    top = jax.lax.stop_gradient(_largest(jax.tree.map(jnp.abs, tree), axis))
    unit = jnp.where(top > 0, top, 1)
    squares = jax.tree.map(lambda x: squared(x / unit.astype(x.dtype)), tree)
    length = unit * root(_total(squares, axis))
    inside = (length <= radius) & (radius > 0)
    return jax.tree.map(lambda x: jnp.where(inside, x, _with_length(x, length, radius)), tree)
