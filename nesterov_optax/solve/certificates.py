"""Signs that a problem with terms has no answer: no feasible point, or no lowest one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.envelope import true_value
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.smoothing import First, Map
from nesterov_optax.solve.stopping import relative
from nesterov_optax.solve.terms import Term
from nesterov_optax.solve.vector import Vector, where

_FAR_OUT = 1e3  # times what the objective seemed to have to lose: a fall that calls for a look
_CANCELLED = 0.01  # of the pulls on an entry: the most that their sum may be
_MARGIN = 4  # over an estimate of rounding


class Outside(NamedTuple):
    """How far a term is from its domain, with p the nearest point of that."""

    squared: jax.Array  # ‖v − p‖²/μ
    pull: Vector  # the gradient of half of that
    parts: Vector  # the size of what each of its entries is summed from
    noise: Vector  # their rounding


def is_infeasible(problem: Problem, outsides: list[Outside], x: Vector, units: Vector) -> jax.Array:
    """Farkas's lemma: any feasible point is at least `squared`/‖`pull`‖ away."""
    d = problem.tie(units)
    squared, pull, parts, noise = jax.tree.map(lambda *each: sum(each), *outsides)
    u, pull = x / d, pull * d
    # No answer is nearer than the constraints themselves.
    reach = u.norm() + relative(squared, jnp.maximum(pull.norm(), jnp.sqrt(squared)))
    # A step that long shows which entries the domain of `prox` holds.
    step = relative(reach, pull.norm())
    free = where(step < jnp.inf, (u - problem.prox(u - pull * step, 0.0, d)) / step, 0)
    distance = relative(squared, free.norm() * reach)
    is_rounding = free.norm() <= _MARGIN * (noise * d).norm()
    # A norm depends on the units, so the pulls must also cancel in each entry.
    held = (parts * _CANCELLED + noise * _MARGIN) * d + abs(u) * (_MARGIN * problem.eps / step)
    cancelled = ~(abs(free) > held).any()
    return jnp.logical_and(cancelled, distance > jnp.where(is_rounding, 1, problem.eps**-0.5))


def is_unbounded(
    problem: Problem, terms: tuple[Term, ...], first: First, x: Vector, value: jax.Array
) -> jax.Array:
    """Whether the entries that have gone far can go much further, falling and all but feasible."""
    eps, d = problem.eps, problem.tie(first.units)
    way = (x - first.start) / first.units
    gone = abs(way) > jnp.sqrt(_FAR_OUT * first.energy) + _MARGIN * eps * way.norm()
    far = problem.prox((x + where(gone, x - first.start, 0) / eps) / d, 0.0, d) * d
    fall = first.value - value
    unbounded = fall > _FAR_OUT * first.energy
    unbounded &= true_value(problem, terms, far) < -fall / (2 * eps)
    for term in terms:
        of = Map.of(term, problem.layout, far)
        # What was missed at x is no part of the ray.
        missed = of.beyond(of.image) - of.beyond(Map.of(term, problem.layout, x).image) * 2
        unbounded &= ~(missed > of.rows(abs(far)) * eps**0.5).any()
    return unbounded
