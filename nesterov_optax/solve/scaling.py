"""Units in which the Hessian's rows have about length 1.

This is Ruiz's equilibration, with each row's length estimated from products with random vectors.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.vectors import ratio
from nesterov_optax.solve.problem import Point, Problem
from nesterov_optax.solve.vector import Vector, choose, each, maximum, minimum, where

_PRODUCTS = 4  # for each pass: they give a row's length to within a factor of about 2
_PASSES = 8  # each halves the logarithm of the imbalance
_TOLERATED = 1.5  # octaves of a scale; closer than this, a restart of the method would not pay
_OVERFLOW = 2.0**-20  # the factor on the scale of a row that overflows
_OVERFLOW_PASSES = 3  # after which such a row is taken to have no second derivative
FLATTENED = 16  # times the first scale: such an entry may be diverging
_VISIBLE = 4  # a typical entry of u is at most this many times one that counts in ‖u‖


class Scale(NamedTuple):
    """Powers of two, which keep zeros and bounds exact."""

    own: Vector  # of each entry: lengths are measured in x/own
    shared: Vector | None  # that of u = x/d, where the operator ties entries together
    uncurved: Vector  # whether an entry has no curvature
    flattened: Vector  # whether it has none, or far less than at the start
    first: Vector  # `own` at the start

    @property
    def d(self) -> Vector:
        return self.own if self.shared is None else self.shared

    def weighted(self, u: Vector) -> Vector:
        """From u to x/own."""
        return u if self.shared is None else u * (self.shared / self.own)

    def unweighted(self, v: Vector) -> Vector:
        return v if self.shared is None else v * (self.own / self.shared)


def unscaled(problem: Problem, x: Vector) -> Scale:
    ones = x.filled(1)
    return Scale(
        ones,
        ones if problem.is_curved else None,
        x.filled(False, bool),
        x.filled(False, bool),
        ones,
    )


def extent(size: jax.Array, value: jax.Array) -> jax.Array:
    """`size`, or at the origin a distance over which curvature 1 changes the value by itself."""
    return jnp.where(size > 0, size, jnp.where(value != 0, jnp.sqrt(jnp.abs(value)), 1))


class _Pass(NamedTuple):
    own: Vector
    uncurved: Vector
    flattened: Vector
    passes: jax.Array
    changed: jax.Array


def equilibrate(
    problem: Problem, point: Point, old: Scale, first: jax.Array
) -> tuple[Scale, jax.Array, jax.Array]:
    """Returns the scale at `point`, whether it differs from `old`, and the evaluations spent."""
    x, slope = abs(point.x), abs(point.gradient)
    of_penalty = _penalty_curvature(problem, point, old)

    def improve(last: _Pass) -> _Pass:
        d = last.own
        rows = _row_lengths(problem, point, d)
        if of_penalty is not None:
            rows += d * of_penalty * (d * of_penalty)
        # At the start, a row may be all that is left of cancelling terms of size gradient/x.
        noise = where((x > 0) & first, slope * d * (d / x) * (16 * problem.eps), 0)
        known = (rows > noise) & (rows < jnp.inf)
        octaves = where(known, each(jnp.log2, rows) * -0.5, 0)
        common = ratio(octaves.sum(), where(known, d.filled(1), 0).sum(), 0.0)
        balanced = d * each(jnp.exp2, octaves)
        size = where(known, x / balanced, 0).sum() / x.size
        size = extent(size, jnp.abs(point.value) + x @ slope)
        in_view = x * (_VISIBLE / size)

        # An entry whose curvature vanishes must stay in ‖u‖, or it could diverge unnoticed.
        least = functools.reduce(jnp.minimum, map(jnp.min, where(known, octaves, jnp.inf).blocks))
        limit = maximum(maximum(in_view, old.first * FLATTENED), d * jnp.exp2(least))
        limit = where((x > 0) & ~first, limit, jnp.inf)
        # With no curvature, a gradient step should be about as long as u.
        guess = maximum(in_view, where(slope > 0, each(jnp.divide, size, slope), 0))
        overflowing = ~(rows < jnp.inf) & (last.passes < _OVERFLOW_PASSES)
        guess = where(overflowing, d * _OVERFLOW, where(guess > 0, guess, d))
        wanted = where(known, minimum(balanced, limit), guess)

        # Entries near the common factor take it, since their differences may be noise.
        octaves = each(jnp.log2, wanted) - each(jnp.log2, d)
        octaves = where(abs(octaves) < jnp.inf, octaves, 0)
        changed = (abs(octaves) > _TOLERATED).any()
        octaves = where(abs(octaves - common) > 1, octaves, common)
        new = where(changed, each(times_power_of_two, d, octaves), d)
        flattened = ~known | ((balanced > old.first * FLATTENED) & ~first)
        return _Pass(new, ~known, flattened, last.passes + 1, changed)

    start = _Pass(
        old.own, old.uncurved, old.flattened, jnp.zeros((), jnp.int32), jnp.ones((), bool)
    )
    own, uncurved, flattened, passes, _ = jax.lax.while_loop(
        lambda last: last.changed & (last.passes < _PASSES), improve, start
    )
    scale = Scale(
        own,
        problem.tie(own) if problem.is_curved else None,
        uncurved,
        flattened,
        choose(first, own, old.first),
    )
    return scale, passes > 1, passes * (_PRODUCTS + 1)


def times_power_of_two(d: jax.Array, octaves: jax.Array) -> jax.Array:
    """Rounds to a power of two in the normal range, by clearing the mantissa."""
    info: Any = np.finfo(d.dtype)
    near = jnp.clip(d * jnp.exp2(octaves + 0.5), 4 * info.tiny, info.max / 16)
    bits = jax.lax.bitcast_convert_type(near, f"uint{info.bits}")
    return jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, d.dtype)


def _row_lengths(problem: Problem, point: Point, d: Vector) -> Vector:
    """Exact for a diagonal Hessian."""
    hessian = problem.hessian(point.x, d)

    def add(index: jax.Array, sums: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        v = d.random(index)
        return sums[0] + abs(hessian(v)), sums[1] + abs(v)

    images, inputs = jax.lax.fori_loop(0, _PRODUCTS, add, (d.filled(0), d.filled(0)))
    return images / inputs  # type: ignore[no-any-return]


def _penalty_curvature(problem: Problem, point: Point, scale: Scale) -> Vector | None:
    """The root of h's curvature in each entry, in the user's units, unless h has none."""
    if not problem.is_curved:
        return None if problem.ridge is None else each(jnp.sqrt, problem.ridge)
    # Where the prox's Jacobian is δ, that curvature is (1 − δ)/δ.
    d = scale.d
    free = problem.prox_jacobian(point.x / d - point.gradient * d, d)

    def add(index: jax.Array, sums: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        once = free(d.random(index))
        twice = free(once)
        return sums[0] + abs(once - twice), sums[1] + abs(twice)

    lost, kept = jax.lax.fori_loop(0, _PRODUCTS, add, (d.filled(0), d.filled(0)))
    curved = (kept > 0) & (lost > kept * (16 * problem.eps))
    return where(curved, each(jnp.sqrt, lost / kept) / d, 0)
