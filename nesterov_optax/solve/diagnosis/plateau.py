"""Tells a plateau of minimizers from one where the objective only rounds to flat.

A squared hinge and a logistic loss are both level far out on separated data. They differ at the
plateau's edge. Where the loss reaches 0 at a finite point, each doubling of its slope takes a
longer distance than the last. On an exponential tail, each takes the same distance.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, largest
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.vector import Vector, where
from nesterov_optax.solve.diagnosis.site import Site

# The kinds of ray. The first two take the suspects back to where they came from, and the third
# takes every entry there. The last follows the direction of least curvature.
_TO_START, _TO_ORIGIN, _ALL_TO_ORIGIN, _LEAST_CURVED = range(4)
_SIDES = (4.0, -4.0, 10.0, -10.0)  # times the acceptable error: where a valley's sides are tried
# Each ray's kind and length, and whether its edge is measured. The others look only for a descent
# that is too gentle to have curvature, as that of x³ at 0 is.
_RAYS = (
    *((kind, length, length > 0) for kind in range(_LEAST_CURVED) for length in (-1.0, 1.0)),
    *((_LEAST_CURVED, length, abs(length) > 1) for length in (4.0, -4.0, 0.1, -0.1)),
)
_LEVELS = 4  # of the slope: the plateau's edge, and three rises
_RISES = (4, 30)  # the factor between levels, as large as the ray allows: the edge is jagged


class Rays(NamedTuple):
    has_tail: jax.Array  # whether the objective keeps falling along one
    diverging: Vector  # the entries that then run away
    falls: jax.Array  # whether one ends lower
    is_valley: jax.Array  # whether the sides of the least curved direction rise
    evaluations: jax.Array


def follow_rays(site: Site, wanted: jax.Array) -> Rays:
    x, d, doubt, eps = site.point.x, site.scale.d, site.doubt, site.problem.eps
    sides = [(_LEAST_CURVED, side * stopping.acceptable(eps), False) for side in _SIDES]
    kinds, lengths, measured = zip(*_RAYS, *sides, strict=True)
    is_low = doubt.curvature < eps**0.5

    def follow(carry: tuple[Rays, jax.Array, jax.Array]) -> tuple[Rays, jax.Array, jax.Array]:
        last, slopes, index = carry
        kind, length = jnp.asarray(kinds, jnp.int32)[index], jnp.asarray(lengths, x.dtype)[index]
        is_least = kind == _LEAST_CURVED
        moved = site.suspects | ((kind == _ALL_TO_ORIGIN) & site.has_vanished)
        ray = where(moved, choose(kind == _TO_START, doubt.start - x, -x) / d, 0)
        ray = choose(is_least, doubt.direction * site.size, ray) * length
        is_new = (abs(ray) > 0).any() & ((kind != _ALL_TO_ORIGIN) | site.has_vanished)
        # A computed direction is not quite the flat one, nor the point quite at the bottom.
        error = jnp.where(
            is_least, eps * (eps**0.5 * site.size + jnp.sqrt(jnp.abs(site.point.value))), 0
        )
        edge = _edge(site, ray, error, is_new, jnp.asarray(measured)[index] & (is_low | ~is_least))
        has_tail = edge.is_exponential(eps) | (edge.falls & ~is_least & (length < 0))
        named = choose(is_least, site.least_curved, moved & (edge.work > 0))
        found = last._replace(
            has_tail=has_tail,
            diverging=named & has_tail,
            falls=last.falls | (edge.falls & is_least & site.is_exact),
            evaluations=last.evaluations + edge.count,
        )
        return found, slopes.at[index].set(edge.top), index + 1

    no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    rays, slopes, _ = jax.lax.while_loop(
        lambda c: wanted & (c[2] < len(kinds)) & ~c[0].has_tail,
        follow,
        (Rays(no, x.filled(False, bool), no, no, zero), jnp.zeros(len(kinds), x.dtype), zero),
    )
    # At low curvature, a gradient that is only rounding could have passed for the valley's floor.
    # Both sides must then rise ever more steeply, or one in proportion to the distance.
    near, far = slopes[-len(_SIDES) :].reshape(2, 2)
    predicted = doubt.curvature * site.size * stopping.acceptable(eps)
    parabolic = (near > predicted) & (jnp.abs(far / near - _SIDES[2] / _SIDES[0]) < 0.5)
    rising = (near > predicted) & (far >= 1.5 * near)
    is_exempt = ~is_low | (doubt.curvature == 0) | (not site.is_exact)
    return rays._replace(is_valley=jnp.any(parabolic) | jnp.all(rising) | is_exempt)


class _Edge(NamedTuple):
    """A bisection for the point of a ray at which the slope reaches each level in turn."""

    count: jax.Array  # type: ignore[assignment]
    below: jax.Array  # a share of the ray, at which the slope is under the level
    above: jax.Array
    slope: jax.Array  # at `above`
    level: jax.Array
    rise: jax.Array
    top: jax.Array  # the slope at the ray's end
    found: jax.Array  # the share for each level
    falls: jax.Array  # whether the ray's end is lower than the point
    work: Vector  # positive in the entries that count in `top`

    def is_exponential(self, eps: float) -> jax.Array:
        before, first, second = jnp.diff(self.found)
        resolved = (second > 8 * eps) & (before > first * self.rise**-0.5)
        # first/second is 1 on an exponential, rise^(−1/3) on x⁴, and rise^(1/2) on 1/x.
        return resolved & (first > self.rise**-0.25 * second) & (first < self.rise * second)  # type: ignore[no-any-return]


def _edge(site: Site, ray: Vector, error: jax.Array, wanted: Any, measured: Any) -> _Edge:
    """Evaluates the end of `ray`. If the slope has risen there, finds where it meets each level."""
    eps, value = site.problem.eps, site.point.value
    bisections = 2 - round(math.log2(eps))  # a step may have gone far beyond the edge
    length = site.scale.weighted(ray).norm()
    heading, noise = ray / length, site.noise(site.size + length)
    floor = site.least_slope(heading) + error
    negligible = (value > 0) & (value * eps**-3 < jnp.abs(site.doubt.start_value))

    def bisect(edge: _Edge) -> _Edge:
        at_end, is_second = edge.count == 0, edge.count == 1
        share = jnp.where(at_end, 1, jnp.where(is_second, eps**0.5, (edge.below + edge.above) / 2))
        there, slope = site.slope_at(ray * share, heading)
        lower = (there.value < value - noise) | (negligible & (there.value <= value / 2))
        over = at_end | (slope > edge.level)
        above, steepness = jnp.where(over, share, edge.above), jnp.where(over, slope, edge.slope)
        done, index = ~at_end & (edge.count % bisections == 0), edge.count // bisections - 1
        rise = jnp.where(index == 0, jnp.clip((edge.top / steepness) ** 0.2, *_RISES), edge.rise)
        # Less than this may be what is left of cancelling terms.
        jagged = eps**0.75 * jnp.nan_to_num(slope, posinf=0)
        kept = jnp.where(at_end, jnp.maximum(edge.level, jagged), edge.level)
        work = abs(there.gradient * (there.x - site.point.x))
        return _Edge(
            count=edge.count + 1,
            below=jnp.where(over, edge.below, share),
            above=jnp.where(done, 1, above),
            slope=steepness,
            level=jnp.where(done, rise * jnp.where(index == 0, steepness, edge.level), kept),
            rise=jnp.where(done, rise, edge.rise),
            top=jnp.where(at_end, slope, edge.top),
            found=jnp.where(done, edge.found.at[index].set(above), edge.found),
            falls=edge.falls | (at_end & lower & (slope <= floor)),
            work=choose(
                at_end, where(work < eps**0.25 * largest(work), 0, work.filled(1)), edge.work
            ),
        )

    def is_open(edge: _Edge) -> jax.Array:
        has_risen = measured & (edge.top > edge.level) & (edge.count <= _LEVELS * bisections)
        has_risen &= edge.above > eps**0.5  # a slope that rises at once leaves no plateau
        return jnp.asarray(wanted & ((edge.count == 0) | has_risen))

    zero, no, count = jnp.zeros_like(length), jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    found = jnp.zeros(_LEVELS, length.dtype)
    first = _Edge(
        count, zero, zero + 1, zero, _RISES[0] * floor, zero, zero, found, no, ray.filled(0)
    )
    return jax.lax.while_loop(is_open, bisect, first)
