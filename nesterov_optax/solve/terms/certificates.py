"""Certificates that a problem with terms is infeasible or unbounded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.stopping import relative
from nesterov_optax.solve.core.vector import Vector, where
from nesterov_optax.solve.terms.envelope import true_value
from nesterov_optax.solve.terms.smoothing import First, Map
from nesterov_optax.solve.terms.term import Term

_FAR_OUT = 1e3  # times the expected decrease: a larger fall is tested for unboundedness
_CANCELLED = 0.01  # of the terms' gradients in an entry: the most that their sum may be
_MARGIN = 4  # over an estimate of rounding


class Outside(NamedTuple):
    """How far a term is from its domain, with p the nearest point of that."""

    squared: jax.Array  # ‖v − p‖²/μ
    gradient: Vector  # the gradient of half of that
    parts: Vector  # the size of what each of its entries is summed from
    noise: Vector  # their rounding


def is_infeasible(problem: Problem, outsides: list[Outside], x: Vector, units: Vector) -> jax.Array:
    """Farkas's lemma: any feasible point is at least `squared`/‖`gradient`‖ away."""
    d = problem.tie(units)
    squared, gradient, parts, noise = jax.tree.map(lambda *each: sum(each), *outsides)
    u, gradient = x / d, gradient * d
    # No answer is nearer than the constraints themselves.
    reach = u.norm() + relative(squared, jnp.maximum(gradient.norm(), jnp.sqrt(squared)))
    # A step that long shows which entries the domain of `prox` holds.
    step = relative(reach, gradient.norm())
    free = where(step < jnp.inf, (u - problem.prox(u - gradient * step, 0.0, d)) / step, 0)
    distance = relative(squared, free.norm() * reach)
    is_rounding = free.norm() <= _MARGIN * (noise * d).norm()
    # A norm depends on the units, so the gradients must also cancel in each entry.
    held = (parts * _CANCELLED + noise * _MARGIN) * d + abs(u) * (_MARGIN * problem.eps / step)
    cancelled = ~(abs(free) > held).any()
    return jnp.logical_and(cancelled, distance > jnp.where(is_rounding, 1, problem.eps**-0.5))


def is_unbounded(
    problem: Problem, terms: tuple[Term, ...], first: First, x: Vector, value: jax.Array
) -> jax.Array:
    """Whether the entries that have gone far can go much further, falling and nearly feasible."""
    eps, d = problem.eps, problem.tie(first.units)
    displacement = (x - first.start) / first.units
    distant = (
        abs(displacement)
        > jnp.sqrt(_FAR_OUT * first.expected_decrease) + _MARGIN * eps * displacement.norm()
    )
    far = problem.prox((x + where(distant, x - first.start, 0) / eps) / d, 0.0, d) * d
    fall = first.value - value
    unbounded = fall > _FAR_OUT * first.expected_decrease
    unbounded &= true_value(problem, terms, far) < -fall / (2 * eps)
    for term in terms:
        of = Map.of(term, problem.layout, far)
        # The violation at x is no part of the ray.
        missed = of.beyond(of.image) - of.beyond(Map.of(term, problem.layout, x).image) * 2
        unbounded &= ~(missed > of.rows(abs(far)) * eps**0.5).any()
    return unbounded
