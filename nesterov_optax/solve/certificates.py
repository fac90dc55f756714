"""Signs that a problem with terms has no answer: no feasible point, or no lowest one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.vectors import norm
from nesterov_optax.solve.envelope import Smoothed, true_value
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.smoothing import First
from nesterov_optax.solve.stopping import relative
from nesterov_optax.solve.terms import Term
from nesterov_optax.solve.vector import Vector

_FAR_OUT = 1e3  # times what the objective seemed to have to lose: a fall that calls for a look


class Outside(NamedTuple):
    """How far a term is from its domain, with p the nearest point of that."""

    squared: jax.Array  # ‖v − p‖²/μ
    pull: Vector  # the gradient of half of that
    noise: Vector  # its rounding


def is_infeasible(problem: Problem, outsides: list[Outside], x: Vector, units: Vector) -> jax.Array:
    """Farkas's lemma: any feasible point is at least `squared`/‖`pull`‖ away."""
    d = problem.tie(units)
    squared, pull, noise = jax.tree.map(lambda *parts: sum(parts), *outsides)
    u, pull = x / d, pull * d
    # No answer is nearer than the constraints themselves.
    reach = u.norm() + relative(squared, jnp.maximum(pull.norm(), jnp.sqrt(squared)))
    # A step that long shows which entries the domain of `prox` holds.
    step = relative(reach, pull.norm())
    free = jnp.where(step < jnp.inf, (u - problem.prox(u - pull * step, 0.0, d)).norm() / step, 0)
    distance = relative(squared, free * reach)
    is_rounding = free <= 4 * (noise * d).norm()
    return jnp.greater(distance, jnp.where(is_rounding, 1, problem.eps**-0.5))


def is_unbounded(
    problem: Problem, terms: tuple[Term, ...], first: First, x: Vector, value: jax.Array
) -> jax.Array:
    """Whether the ray from the start through `x` falls, and is all but feasible, far beyond it."""
    eps, d = problem.eps, problem.tie(first.units)
    far = problem.prox((x + (x - first.start) / eps) / d, 0.0, d) * d
    fall, outside = first.value - value, jnp.zeros_like(value)
    for term, smoothing in zip(terms, first.smoothings, strict=True):
        h = Smoothed(term.operator, smoothing)
        v = h.scaled(term.image(problem.layout.unpack(far)))
        beyond = norm(optax.tree.sub(v, h.prox(v, jnp.zeros_like(value))))
        outside += beyond.astype(value.dtype) / jnp.sqrt(smoothing.width)
    falls = (fall > _FAR_OUT * first.energy) & (true_value(problem, terms, far) < -fall / (2 * eps))
    return jnp.logical_and(falls, outside <= eps**0.5 * (far / first.units).norm())
