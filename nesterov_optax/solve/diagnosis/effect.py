"""Finds out, from random points, whether entries of a non-convex f have lost their effect."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.problem import Point
from nesterov_optax.solve.core.vector import Vector, each, where
from nesterov_optax.solve.diagnosis.site import Site

_DRAWS = 24  # for each question
_OCTAVES = 12  # the most by which a draw changes a suspect
_NEARBY = 2  # octaves: more would also saturate the redundant logits of a softmax


def has_lost_effect(site: Site, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether f is not convex in the suspects, so that their plateau says nothing, and the tries.

    A convex f lies above its tangents, and has one gradient wherever it touches the same tangent.
    """
    point, x, eps = site.point, site.point.x, site.problem.eps
    is_held = ~(abs(site.free(x.random(-1))) > 0)
    here = where(abs(x) > 0, x, site.scale.own * site.size)
    began = where(abs(site.doubt.start) > 0, site.doubt.start, here)

    def draw(count: jax.Array) -> Vector:
        sign = where(x.random(2 * count + 1) > -0.9, 1, x.filled(-1))
        octaves = _OCTAVES * (count.astype(x.dtype) / _DRAWS) ** 2
        far = choose(count % 2 == 0, began, here) * sign * _factors(x, count, octaves)
        return where(site.suspects, far, x)

    def shows(there: Point) -> jax.Array:
        first, last = dots((point.gradient, there.x - x), (there.gradient, there.x - x))
        rise = there.smooth - point.smooth
        slack = site.noise(site.size) + eps**0.25 * (jnp.abs(rise) + jnp.abs(first) + jnp.abs(last))
        slack += eps * (abs(there.gradient) @ abs(there.x)) * stopping.ROUNDING
        slack += eps**0.75 * jnp.abs(site.doubt.start_value - point.value)
        is_concave = (rise < first - slack) | (rise > last + slack)
        # An entry that h holds may have switched them off, as a weight of 0 does in a mixture.
        turned = is_held & (abs(there.gradient - point.gradient) > abs(point.gradient) * eps**0.125)
        return jnp.logical_or(is_concave, (rise == 0) & turned.any())

    return _any_draw(site, wanted & site.suspects.any(), draw, shows)


def is_in_crevice(site: Site, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the least curved entries have no effect at a higher point nearby, and the tries.

    A peak that has shrunk onto a data point lies in a level valley, as a product of two parameters
    does. But only the first is a crevice in a plateau.
    """
    x, loose = site.point.x, site.least_curved

    def draw(count: jax.Array) -> Vector:
        return where(loose, x * _factors(x, count, _NEARBY), x)

    def shows(there: Point) -> jax.Array:
        rise = there.smooth - site.point.smooth - site.noise(site.size)
        return abs(there.gradient) @ abs(there.x - x) < site.problem.eps * rise

    return _any_draw(site, wanted, draw, shows)


def _factors(like: Vector, count: jax.Array, octaves: Any) -> Vector:
    """Random ones, which are at most that far from 1."""
    uniform = each(lambda r: r - jnp.sign(r) / 2, like.random(2 * count))
    return each(jnp.exp2, uniform * octaves)


def _any_draw(
    site: Site,
    wanted: jax.Array,
    draw: Callable[[jax.Array], Vector],
    shows: Callable[[Point], jax.Array],
) -> tuple[jax.Array, jax.Array]:
    problem, d = site.problem, site.scale.d

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        there = problem.evaluate(problem.prox(draw(carry[1] + 1) / d, 0.0, d) * d)
        return (there.value < jnp.inf) & shows(there), carry[1] + 1

    start = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    return jax.lax.while_loop(lambda c: wanted & ~c[0] & (c[1] < _DRAWS), attempt, start)
