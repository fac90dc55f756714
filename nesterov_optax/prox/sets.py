"""Projections onto the simplex and onto balls."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, Range, is_traced, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    epsilon,
    scalar_dtype,
    working_dtype,
)
from nesterov_optax._core.vectors import ratio, root, squared
from nesterov_optax.prox.base import (
    Axis,
    Prox,
    Sequences,
    fitted,
    largest_of,
    refuse_complex,
    sequences,
    static,
    total_of,
    with_length,
)
from nesterov_optax.prox.secular import along, secular_root

_CAP = Range(lambda x: x >= 0, "at least 0")
_SHORTFALL = 8  # eps: bounds such as ten of 0.1 may miss their total by rounding


def simplex(total: ArrayLike = 1.0, axis: Axis = None, *, upper: ArrayLike | None = None) -> Prox:
    """The constraint x ≥ 0, Σx = `total`: on all leaves jointly, or on each slice along `axis`.

    With `upper`, also x ≤ `upper`, which broadcasts against each leaf.

    Examples:
        >>> print(nag.prox.simplex(upper=0.5).apply(jnp.array([3.0, 1.0, 1.0, 0.0]), 1.0))
        [0.5  0.25 0.25 0.  ]
    """
    size, noted = numbers("total", total, NONNEGATIVE), sequences(total=total, upper=upper)
    if upper is None:
        return Simplex(size, axis, noted)
    return CappedSimplex(size, axis, noted, numbers("upper", upper, _CAP))


def l1_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₁ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L1Ball(numbers("radius", radius, NONNEGATIVE), axis, sequences(radius=radius))


def l2_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₂ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L2Ball(numbers("radius", radius, NONNEGATIVE), axis, sequences(radius=radius))


class _Set(Prox):
    """A set that binds all leaves jointly, or each slice along `axis`."""

    size: Any
    axis: Axis = static()
    sequences: Sequences = static()
    size_name: ClassVar[str] = "radius"

    def _onto(self, tree: Tree, weights: Tree, size: jax.Array, unit: Scalar) -> Tree:
        """Projects in u = x/(unit·weights). The weights are at most 1, and `size` is in `unit`."""
        raise NotImplementedError

    def _check(self, params: Tree) -> None:
        if self.axis is None and np.ndim(self.size):
            raise ValueError(
                f"`{self.size_name}` must be a scalar unless `axis` is given, got"
                f" {np.shape(self.size)}."
            )

    def resolved(self, params: Tree) -> Prox:
        self._check(params)  # now, while the numbers are concrete
        return self

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        self._check(u)
        name, size, axis = self.size_name, self.size, self.axis

        def in_one_dtype(u: Tree, scale: Tree, size: jax.Array) -> Tree:
            u = jax.tree.map(lambda x: x.astype(working_dtype(x.dtype, size.dtype)), u)
            if all(isinstance(d, float) for d in jax.tree.leaves(scale)):
                return self._onto(u, jax.tree.map(lambda _: np.ones((), size.dtype), u), size, 1.0)
            scale = jax.tree.map(lambda d: d.astype(size.dtype), scale)
            unit = largest_of(scale, axis)
            return self._onto(u, jax.tree.map(lambda d: d / unit, scale), size / unit, unit)

        if axis is not None:
            return jax.tree.map(
                lambda x, d: in_one_dtype(x, d, fitted(name, size, x, axis)), u, scale
            )
        moved = in_one_dtype(u, scale, jnp.asarray(size).astype(scalar_dtype(u)))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, u)

    def is_polyhedral(self) -> bool:
        return True

    def ignores_layout(self) -> bool:
        return self.axis is None


class Simplex(_Set):
    size_name: ClassVar[str] = "total"

    def _onto(self, tree: Tree, weights: Tree, size: jax.Array, unit: Scalar) -> Tree:
        return _onto_simplex(tree, weights, size, self.axis)

    def _check(self, params: Tree) -> None:
        refuse_complex(params, "`prox.simplex`")
        super()._check(params)


class CappedSimplex(Simplex):
    upper: Any

    def _onto(self, tree: Tree, weights: Tree, size: jax.Array, unit: Scalar) -> Tree:
        caps = jax.tree.map(lambda x: fitted("upper", self.upper, x) / unit, tree)
        return _onto_capped_simplex(tree, weights, size, caps, self.axis)

    def _check(self, params: Tree) -> None:
        """Refuses an empty set, which shows only once the number of entries is known."""
        super()._check(params)
        if is_traced(self.size) or is_traced(self.upper):
            return
        rooms = []
        for x in jax.tree.leaves(params):
            fitted("upper", self.upper, x)
            fitted("total", self.size, x, self.axis)
            caps = np.broadcast_to(np.asarray(self.upper, float), x.shape)
            rooms.append(np.sum(caps, self.axis, keepdims=self.axis is not None))
        least = np.asarray(self.size) * (1 - _SHORTFALL * epsilon(scalar_dtype(params)))
        for room in [sum(rooms)] if self.axis is None else rooms:
            if np.any(room < least):
                raise ValueError(
                    "No point meets `prox.simplex`: the bounds in `upper` add up to"
                    f" {np.min(room):g}, which is less than `total`={self.size}."
                )

    def ignores_layout(self) -> bool:
        return super().ignores_layout() and np.ndim(self.upper) == 0


class L1Ball(_Set):
    def _onto(self, tree: Tree, weights: Tree, size: jax.Array, unit: Scalar) -> Tree:
        return _onto_l1_ball(tree, weights, size, self.axis)


class L2Ball(_Set):
    def _onto(self, tree: Tree, weights: Tree, size: jax.Array, unit: Scalar) -> Tree:
        return _onto_l2_ball(tree, weights, size, self.axis)

    def is_polyhedral(self) -> bool:
        return False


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

    # A shift changes nothing, but keeps a large input from swamping `total`.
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


@functools.partial(jax.jit, static_argnums=4)
def _onto_capped_simplex(
    tree: Tree, weights: Tree, total: jax.Array, caps: Tree, axis: Axis
) -> Tree:
    """Projects onto 0 ≤ w·u ≤ cap, Σ w·u = total. There w·u = clip(w²·(u/w − level), 0, cap).

    A search finds the lowest entry above the level. Measured from there every term is positive, so
    a large input cannot swamp the caps. Michelot's algorithm then lowers the level the rest.
    """
    each = jax.tree.map
    masses, heights = each(jnp.square, weights), each(jnp.divide, tree, weights)
    caps = each(lambda cap, x: jnp.broadcast_to(cap, x.shape), caps, tree)
    lowest = _lowest_positive(*jax.lax.stop_gradient((heights, masses, total, caps)), axis)
    heights = each(lambda x: x - lowest, heights)

    def capped_at(depth: jax.Array, heights: Tree, caps: Tree) -> Tree:
        return each(lambda x, m, cap: (x >= 0) & (m * (x + depth) > cap), heights, masses, caps)

    def next_depth(depth: jax.Array, heights: Tree, total: jax.Array, caps: Tree) -> jax.Array:
        """The depth that fills `total`, if no more entries reach their caps than at `depth`."""
        capped = capped_at(depth, heights, caps)
        free = each(lambda x, m, full: jnp.where(full | (x < 0), 0, m), heights, masses, capped)
        held = each(
            lambda x, m, cap, full: jnp.where(full, cap, m * x), heights, free, caps, capped
        )
        return ratio(total - total_of(held, axis), total_of(free, axis), depth)

    fixed = jax.lax.stop_gradient((heights, total, caps))

    def sink(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        depth = jnp.maximum(carry[0], next_depth(carry[0], *fixed))
        return depth, jnp.any(depth > carry[0])

    start = (jnp.zeros_like(lowest), ~jnp.all(jnp.isnan(lowest)))
    found, _ = jax.lax.while_loop(lambda carry: carry[1], sink, start)
    depth = next_depth(found, heights, total, caps)
    roomy = total_of(caps, axis) >= total * (1 - 2 * _SHORTFALL * epsilon(total.dtype))

    def answer(x: jax.Array, w: jax.Array, cap: jax.Array, full: jax.Array) -> jax.Array:
        free = jnp.where((x < 0) | (x + depth < 0), 0, w * (x + depth))
        bounded = jnp.where(full | (w * free > cap), cap / w, free)
        return jnp.where(roomy & ~jnp.isnan(found), bounded, jnp.nan)

    return each(answer, heights, weights, caps, capped_at(found, heights, caps))


def _lowest_positive(
    heights: Tree, masses: Tree, total: jax.Array, caps: Tree, axis: Axis
) -> jax.Array:
    """The least height with less than `total` above it, by bisection among the heights."""

    def nearest(sign: int, keep: Callable[[jax.Array], Any]) -> jax.Array:
        kept = jax.tree.map(lambda x: jnp.where(keep(x), sign * x, -jnp.inf), heights)
        return sign * largest_of(kept, axis)

    def halve(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = low / 2 + high / 2
        middle = jnp.where((low < middle) & (middle < high), middle, low)
        level, beyond = nearest(1, lambda x: x <= middle), nearest(-1, lambda x: x > middle)
        above = jax.tree.map(lambda x, m, c: jnp.clip(m * (x - level), 0, c), heights, masses, caps)
        short = (total_of(above, axis) < total) | ~(low < high)
        return jnp.where(short, low, beyond), jnp.where(short, level, high)

    ends = nearest(-1, lambda x: True), nearest(1, lambda x: True)
    return jax.lax.while_loop(lambda bracket: jnp.any(bracket[0] < bracket[1]), halve, ends)[1]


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
    multiplier = secular_root(sizes, jax.tree.map(lambda w: 1 / w / w, weights), along(axis))

    def shrunk(x: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.where(radius == 0, 0, x / (1 + multiplier * w * w).astype(x.dtype))

    return jax.tree.map(shrunk, tree, weights)
