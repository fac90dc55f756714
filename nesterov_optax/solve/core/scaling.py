"""Units in which the Hessian's rows have about length 1, by Ruiz's equilibration."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.vectors import choose, ratio
from nesterov_optax.solve.core.problem import Linear, Point, Problem
from nesterov_optax.solve.core.vector import Vector, each, maximum, minimum, where

_PRODUCTS = 4  # for each pass: they give a row's length to within a factor of about 2
_PASSES = 8  # each halves the logarithm of the imbalance
_TOLERATED = 1.5  # octaves of a scale: a smaller change may be the estimate's noise


class Scale(NamedTuple):
    """Powers of two, which keep zeros and bounds exact."""

    own: Vector  # of each entry: lengths are measured in x/own
    shared: Vector | None  # that of u = x/d, where the operator ties entries together
    uncurved: Vector  # whether an entry has no curvature
    least: Vector  # the least `own` that was measured

    def renewed(self, problem: Problem, own: Vector, uncurved: Vector) -> "Scale":
        least = where(uncurved, self.least, minimum(self.least, own))
        if problem.is_curved:  # which may give an entry the curvature that f does not
            return Scale(own, problem.tie(own), uncurved.filled(False), least)
        return Scale(own, None, uncurved, least)

    @property
    def d(self) -> Vector:
        return self.own if self.shared is None else self.shared

    def weighted(self, u: Vector) -> Vector:
        """From u to x/own."""
        return u if self.shared is None else u * (self.shared / self.own)

    def unweighted(self, v: Vector) -> Vector:
        return v if self.shared is None else v * (self.own / self.shared)


def guessed(problem: Problem, units: Vector) -> Scale:
    own = each(power_of_two, units)
    shared = problem.tie(own) if problem.is_curved else None
    return Scale(own, shared, units.filled(False, bool), units.filled(jnp.inf))


def extent(size: jax.Array, value: jax.Array) -> jax.Array:
    """`size`, or at the origin a distance over which curvature 1 changes the value by itself."""
    return jnp.where(size > 0, size, jnp.where(value != 0, jnp.sqrt(jnp.abs(value)), 1))


def balanced(problem: Problem, point: Point, d: Vector, rows: Vector) -> tuple[Vector, Vector]:
    """The factors on `d` that bring `rows`, the Hessian's in u, to 1, and the rows that are 0."""
    if problem.ridge is not None:
        rows += d * (d * problem.ridge)
    rows = where(rows < jnp.inf, rows, 0)
    u, slope = abs(point.x / d), abs(point.gradient * d)
    energy = jnp.abs(point.value) + (u * (u * rows + slope)).sum()
    energy = jnp.where(energy > 0, energy, where(rows > 0, slope * (slope / rows), 0).sum())
    size = jnp.where(energy > 0, jnp.sqrt(energy), 1)
    # Where curvature is lacking, a gradient step should be no longer than the point is large.
    roots, in_view = maximum(each(jnp.sqrt, rows), slope / size), u * (u.size**0.5 / size)
    factors = where(roots > 0, each(jnp.reciprocal, roots), maximum(in_view, 1))
    # The slope of such an entry may be only rounding, so a scale that is known grows with it alone.
    is_known = ~(rows > 0) & ((u > 0) | (problem.bound is not None))
    return where(is_known, minimum(factors, maximum(in_view, 1)), factors), ~(rows > 0)


def power_of_two(d: jax.Array) -> jax.Array:
    """The nearest in the normal range, by clearing the mantissa."""
    info: Any = np.finfo(d.dtype)
    near = jnp.clip(d * 2**0.5, 4 * info.tiny, info.max / 16)
    bits = jax.lax.bitcast_convert_type(near, f"uint{info.bits}")
    return jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, d.dtype)


def row_lengths(product: Linear, weights: Vector, like: Vector, count: int) -> Vector:
    """Those of a linear map whose columns are multiplied by `weights`, from random products."""

    def add(index: jax.Array, total: Vector) -> Vector:
        return total + abs(product(weights * weights.random(index)))

    total: Vector = jax.lax.fori_loop(0, count, add, like.filled(0))
    return total / count


def equilibrate(problem: Problem, point: Point, old: Scale, wanted: Any) -> tuple[Scale, jax.Array]:
    """Returns the scale at `point` if that is `wanted`, and the evaluations spent."""

    def improve(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        d, _, passes, _ = carry
        hessian = problem.stiffest().hessian(point.x, d)
        factors, uncurved = balanced(
            problem, point, d, row_lengths(hessian, d.filled(1), d, _PRODUCTS)
        )
        octaves = each(jnp.log2, factors)
        changed = (abs(octaves) > _TOLERATED).any()
        # Entries near the common factor take it, since their differences may be noise.
        common = ratio(
            where(uncurved, 0, octaves).sum(), where(uncurved, 0, d.filled(1)).sum(), 0.0
        )
        factors = where(
            uncurved & ~(abs(point.gradient) > 0),
            where(factors > 1, maximum(factors, jnp.exp2(common)), jnp.exp2(common)),
            factors,
        )
        factors = where(uncurved | (abs(octaves - common) > 1), factors, jnp.exp2(common))
        return where(changed, each(power_of_two, d * factors), d), uncurved, passes + 1, changed

    start = old.own, old.uncurved, jnp.zeros((), jnp.int32), jnp.asarray(wanted)
    own, uncurved, passes, _ = jax.lax.while_loop(lambda c: c[3] & (c[2] < _PASSES), improve, start)
    return choose(passes > 0, old.renewed(problem, own, uncurved), old), passes * (_PRODUCTS + 1)
