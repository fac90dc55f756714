"""Projections onto the simplex and onto balls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers
from nesterov_optax._core.trees import (
    Tree,
    scalar_dtype,
    working_dtype,
)
from nesterov_optax._core.vectors import root
from nesterov_optax.prox.base import (
    Axis,
    Prox,
    Sequences,
    fitted,
    largest_of,
    refuse_complex,
    sequences,
    squared,
    static,
    total_of,
    with_length,
)
from nesterov_optax.prox.secular import secular_root


def simplex(total: ArrayLike = 1.0, axis: Axis = None) -> Prox:
    """The constraint x ≥ 0, Σx = `total`: on all leaves jointly, or on each slice along `axis`."""
    return Simplex(numbers("total", total, NONNEGATIVE), axis, sequences(total=total))


def l1_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₁ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L1Ball(numbers("radius", radius, NONNEGATIVE), axis, sequences(radius=radius))


def l2_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₂ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L2Ball(numbers("radius", radius, NONNEGATIVE), axis, sequences(radius=radius))


class Simplex(Prox):
    total: Any
    axis: Axis = static()
    sequences: Sequences = static(default=())

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        refuse_complex(u, "`prox.simplex`")
        return _project(_onto_simplex, u, scale, "total", self.total, self.axis)

    def is_polyhedral(self) -> bool:
        return True

    def ignores_layout(self) -> bool:
        return self.axis is None


class L1Ball(Prox):
    radius: Any
    axis: Axis = static()
    sequences: Sequences = static(default=())

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return _project(_onto_l1_ball, u, scale, "radius", self.radius, self.axis)

    def is_polyhedral(self) -> bool:
        return True

    def ignores_layout(self) -> bool:
        return self.axis is None


class L2Ball(Prox):
    radius: Any
    axis: Axis = static()
    sequences: Sequences = static(default=())

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return _project(_onto_l2_ball, u, scale, "radius", self.radius, self.axis)

    def ignores_layout(self) -> bool:
        return self.axis is None


def _project(
    onto: Callable[..., Tree], u: Tree, scale: Tree, name: str, size: Any, axis: Axis
) -> Tree:
    """Calls `onto` with weights of at most 1, and the set's size in the unit of the largest."""

    def in_one_dtype(u: Tree, scale: Tree, size: jax.Array) -> Tree:
        u = jax.tree.map(lambda x: x.astype(working_dtype(x.dtype, size.dtype)), u)
        if all(isinstance(d, float) for d in jax.tree.leaves(scale)):
            return onto(u, jax.tree.map(lambda _: np.ones((), size.dtype), u), size, axis)
        scale = jax.tree.map(lambda d: d.astype(size.dtype), scale)
        unit = largest_of(scale, axis)
        return onto(u, jax.tree.map(lambda d: d / unit, scale), size / unit, axis)

    if axis is not None:
        return jax.tree.map(lambda x, d: in_one_dtype(x, d, fitted(name, size, x, axis)), u, scale)
    if np.ndim(size):
        raise ValueError(f"`{name}` must be a scalar unless `axis` is given, got {np.shape(size)}.")
    moved = in_one_dtype(u, scale, jnp.asarray(size).astype(scalar_dtype(u)))
    return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, u)


@functools.partial(jax.jit, static_argnums=3)  # so that eager calls reuse the compiled loop
def _onto_simplex(tree: Tree, weights: Tree, total: jax.Array, axis: Axis) -> Tree:
    """Projects onto u ≥ 0, Σ w·u = total. The answer is w·max(u/w − level, 0), for one level.

    Michelot's algorithm finds it. Unlike a sort, it takes a few passes and keeps the sharding.
    """
    masses = jax.tree.map(jnp.square, weights)

    def lowest_level(heights: Tree) -> jax.Array:
        """Any lower, and one entry alone would exceed `total`."""
        alone = jax.tree.map(lambda x, mass: x - total / mass, heights, masses)
        return jax.lax.stop_gradient(largest_of(alone, axis))

    # A shift changes nothing, but keeps a large input from drowning `total`.
    heights = jax.tree.map(jnp.divide, tree, weights)
    shift = lowest_level(heights)
    heights = jax.tree.map(lambda x: x - shift, heights)

    def level_above(floor: jax.Array, heights: Tree, total: jax.Array) -> jax.Array:
        """The level that leaves `total` above it, if the entries below `floor` are dropped."""
        kept = jax.tree.map(lambda x, mass: jnp.where(x < floor, 0, mass), heights, masses)
        above = jax.tree.map(lambda x, mass: jnp.where(x < floor, 0, mass * x), heights, masses)
        return (total_of(above, axis) - total) / total_of(kept, axis)

    fixed, fixed_total = jax.lax.stop_gradient((heights, total))

    def rise(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        level = jnp.maximum(carry[0], level_above(carry[0], fixed, fixed_total))
        return level, jnp.any(level > carry[0])

    start = (lowest_level(heights), ~jnp.all(jnp.isnan(shift)))
    floor, _ = jax.lax.while_loop(lambda carry: carry[1], rise, start)
    level = level_above(floor, heights, total)
    return jax.tree.map(
        lambda x, w: jnp.where((x < floor) | (x < level), 0, w * (x - level)), heights, weights
    )


def _onto_l1_ball(tree: Tree, weights: Tree, radius: jax.Array, axis: Axis) -> Tree:
    sizes = jax.tree.map(jnp.abs, tree)
    inside = total_of(jax.tree.map(jnp.multiply, weights, sizes), axis) <= radius
    return jax.tree.map(
        lambda x, size, wanted: jnp.where(inside, x, with_length(x, size, wanted)),
        tree,
        sizes,
        _onto_simplex(sizes, weights, radius, axis),
    )


def _onto_l2_ball(tree: Tree, weights: Tree, radius: jax.Array, axis: Axis) -> Tree:
    if any(isinstance(w, jax.Array) for w in jax.tree.leaves(weights)):
        return _onto_ellipsoid(tree, weights, radius, axis)
    # In units of the largest entry, so that no square overflows or underflows.
    top = jax.lax.stop_gradient(largest_of(jax.tree.map(jnp.abs, tree), axis))
    unit = jnp.where(top > 0, top, 1)
    squares = jax.tree.map(lambda x: squared(x / unit.astype(x.dtype)), tree)
    length = unit * root(total_of(squares, axis))
    inside = (length <= radius) & (radius > 0)
    return jax.tree.map(lambda x: jnp.where(inside, x, with_length(x, length, radius)), tree)


def _onto_ellipsoid(tree: Tree, weights: Tree, radius: jax.Array, axis: Axis) -> Tree:
    """Projects onto ‖w·u‖ ≤ radius. The answer is u/(1 + μw²), for one multiplier μ."""
    reach = jnp.where(radius == 0, 1, radius)
    sizes = jax.tree.map(lambda x, w: jnp.abs(x) / reach / w, tree, weights)
    multiplier = secular_root(sizes, jax.tree.map(lambda w: 1 / w / w, weights), axis)

    def shrunk(x: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.where(radius == 0, 0, x / (1 + multiplier * w * w).astype(x.dtype))

    return jax.tree.map(shrunk, tree, weights)
