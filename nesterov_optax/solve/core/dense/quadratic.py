"""Minimizes a quadratic model plus h, by Newton's method on its forward-backward envelope.

The envelope (Patrinos and Bemporad, 2013) is smooth and has the same minimizer, and Newton's
system for it is that of `newton.py`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core import newton
from nesterov_optax.solve.core.dense import factors
from nesterov_optax.solve.core.dense.factors import Factor
from nesterov_optax.solve.core.line_search import line_search
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.state import Model
from nesterov_optax.solve.core.vector import Vector, maximum, where

_FISTA_STEPS = 24  # before a factorization, which alone would pass one kink at a time
_FISTA_TURNS = 4  # on uncentered columns it is no help, and frees what the last search has held
_TRIES = 100  # they cost no evaluation, and bisect down to a kink that is eps of the step wide
_ROUNDING = 16  # eps: what a gradient step through the prox may lose
_SETTLED = 1e-3  # of the step: a smaller move ends the solve where h is curved


class Minimum(NamedTuple):
    end: Vector
    step: Vector
    subgradient: Vector  # of h, at the end
    probe: Vector  # the solution for a random target
    curvature: jax.Array  # along that
    free: Vector  # not 0 in the free entries
    solved: jax.Array
    factor: Factor
    factored: jax.Array


def product(model: Model, v: Vector) -> Vector:
    """Hv."""
    return v.from_flat(model.hessian @ v.flat)


def minimum(
    problem: Problem,
    model: Model,
    u: Vector,
    gradient: Vector,
    scale: Scale,
    in_use: jax.Array,
    is_new: Any,
) -> Minimum:
    """On the slots `in_use`. `is_new` says that the active set may be far from the answer's."""
    d, t, eps = scale.d, model.step_size, problem.eps
    damping = scale.weighted(scale.weighted(u.filled(1))) * model.damping
    random = scale.weighted(where(scale.uncurved, 0, u.random(-4)))

    def damped(v: Vector) -> Vector:
        return product(model, v) + v * damping

    def newton_step(system: newton.System, y: Vector, slope: Vector, last: Minimum) -> Minimum:
        """From y, at which the model's gradient is `slope`."""
        free = system.free(u.random(-1))
        factored = jnp.append(free.flat, model.damping)
        block, has_changed = _block(problem, system, model, damping), factored != last.factored
        factor = factors.of(block, (free.flat != 0) & in_use, last.factor, has_changed.any())
        enforced, target = system.equation(y, slope)
        targets = jnp.stack([target.flat, system.free(random).flat], axis=1)
        w, probe = map(u.from_flat, factors.solve(factor, targets).T)
        move, weighted = enforced + system.free(w), scale.weighted(probe)
        curvature = probe.flat @ targets[:, 1] / (weighted @ weighted)
        probe, solved = system.free(probe), factor.is_definite
        return Minimum(
            y + move, move, last.subgradient, probe, curvature, free, solved, factor, factored
        )

    zero, no = u.filled(0), jnp.zeros((), bool)
    first = Minimum(u, zero, zero, zero, 0 * t, zero, no, model.factor, model.factored)
    if problem.operator is None:
        return newton_step(newton.system(problem, u, t, d, damped), u, gradient, first)

    def fista(index: jax.Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        s, lookahead = carry
        new = problem.prox(u + (lookahead - (gradient + damped(lookahead)) * t), t, d) - u
        count = index.astype(t.dtype)
        return new, new + (new - s) * (count / (count + 3))

    def iterate(carry: tuple[Minimum, jax.Array, jax.Array]) -> Any:
        last, count, _ = carry
        # The more a factorization costs, the more of them it pays to spare.
        bursts = jnp.where(last.factor.is_small, 1, count + 1)
        is_due = (is_new | (count > 0)) & (count < _FISTA_TURNS)
        steps = jnp.where(is_due, _FISTA_STEPS * bursts, 0).astype(jnp.int32)
        s = jax.lax.fori_loop(0 * steps, steps, fista, (last.step, last.step))[0]
        y, slope = u + s, gradient + damped(s)
        system = newton.system(problem, y - slope * t, t, d, damped)
        found = newton_step(system, y, slope, last)
        move = found.step
        turn = damped(move)
        shift = move - turn * t

        # The rounding of a large intercept must not hide a wrong sign of another entry.
        own = (abs(y) + abs(u)) * (_ROUNDING * eps)
        shared = (_ROUNDING * eps) ** 2 * (s @ s + move @ move + slope @ slope * t * t)
        shared += 0 if problem.is_entrywise else own @ own

        def is_fixed(gap: Vector) -> jax.Array:
            excess: Vector = maximum(abs(gap) - own, 0)
            return jnp.less_equal(excess @ excess, shared)

        def line(length: jax.Array) -> tuple[Any, jax.Array, Vector]:
            at = y + move * length
            p = problem.prox(at - (slope + turn * length) * t, t, d)
            # On one piece of the prox, the first try is the answer.
            return 0 * t, jnp.where(is_fixed(at - p), 0, shift @ (at - p)), p

        tries = jnp.where(found.solved, _TRIES, 0)
        first_slope = -jnp.abs(shift @ (y - system.p))
        length, _, end, _ = line_search(line, first_slope, system.p, tries)
        at, step = y + move * length, s + move * length
        z, is_settled = at - (slope + turn * length) * t, move @ move <= _SETTLED**2 * (step @ step)
        solved = (length == 1) & (is_fixed(at - end) | is_settled)
        found = found._replace(end=end, step=step, subgradient=(z - end) / t, solved=solved)
        return found, count + 1, solved | ~(length > 0)

    def goes_on(carry: tuple[Minimum, jax.Array, jax.Array]) -> jax.Array:
        return ~carry[2] & (carry[1] < 10 + u.size)

    found: Minimum = jax.lax.while_loop(goes_on, iterate, (first, jnp.zeros((), jnp.int32), no))[0]
    return found._replace(step=found.end - u)


def _block(problem: Problem, system: newton.System, model: Model, damping: Vector) -> Any:
    """S on the rows that are picked, with the directions that h holds filled in."""
    hessian, t = model.hessian, system.step
    if problem.is_entrywise:
        free = system.free(damping.filled(1)).flat
        own = free * ((1 - free) / t + free * damping.flat) + jnp.where(free == 0, 1, 0)

        def block(pick: factors.Pick) -> jax.Array:
            kept = pick(free, 0)
            return kept * pick(pick(hessian, 0), 1) * kept[:, None] + jnp.diag(pick(own, 0))

        return block

    def column(e: jax.Array) -> jax.Array:
        return system.free(damping.from_flat(e)).flat

    def coupled(pick: factors.Pick) -> Any:
        eye = pick(jnp.eye(damping.size, dtype=damping.dtype), 0)
        free = jax.vmap(column)(eye) if problem.has_prox_jacobian else jax.lax.map(column, eye)
        held, damped = eye - free, free @ hessian + free * damping.flat
        matrix = (held / t + damped) @ free.T + problem.eps**0.25 * held @ held.T
        return (matrix + matrix.T) / 2

    return coupled
