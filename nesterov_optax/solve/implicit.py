"""Derivatives of a solution from its fixed point u = prox(u − ∇f(u)), not from the loop."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax.solve import krylov, newton
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.vector import Vector

_MAX_ITERATIONS = 20_000
_UNSOLVED = 0.03  # a relative residual that rounding cannot explain


@jax.custom_jvp
def solution(problem: Problem, x: Vector, scale: Scale) -> Vector:
    """Returns the solution `x`, with its derivatives in the numbers of `problem`."""
    return x


@solution.defjvp
def _solution_jvp(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    (problem, _, scale), change = primals, tangents[0]
    x, d = solution(*primals), scale.d  # so that higher derivatives see x move

    def stepped(problem: Problem) -> Vector:
        return problem.prepared(x).prox(x / d - jax.grad(problem.smooth)(x) * d, 1.0, d)

    push = jax.jvp(stepped, (problem,), (change,))[1]
    gradient = jax.grad(problem.smooth)(x)
    system = newton.system(problem.prepared(x), x, -gradient * d, scale)
    hessian = problem.hessian(x, d)  # unguarded, so that JAX can transpose it

    def settled(v: Vector) -> Vector:
        """Dw, where Sw = Dv."""
        return system.free(scale.unweighted(_solved(problem, system, v)))

    move = jax.lax.custom_linear_solve(
        lambda v: v - system.free(v - hessian(v)),
        push,
        solve=lambda _, r: r + settled(system.descend(r)),
        transpose_solve=lambda _, r: r + system.descend(settled(r)),
    )
    return x, move * d


def _solved(problem: Problem, system: newton.System, v: Vector) -> Vector:
    """Solves to full precision, or gives NaN if more than rounding has no solution."""
    first, eps = krylov.start(system.target(v)), problem.eps
    target = first.unit * jnp.sqrt(first.squared)
    goal = krylov.Goal(eps * target)
    last = krylov.advance(first, system.symmetric, goal, _MAX_ITERATIONS, eps, problem.hessian_eps)
    noise = 100 * eps * system.scale.unweighted(v).norm()
    solved = last.unit * jnp.sqrt(last.least_squared) <= jnp.maximum(_UNSOLVED * target, noise)
    return last.best * jnp.where(solved, last.unit, jnp.nan)


@jax.custom_jvp
def pushed(problem: Problem, x: Vector, scale: Scale) -> Vector:
    """Returns the solution `x`, moving only as the numbers of h push it.

    By the envelope theorem that is enough for the minimum's value, whose derivative exists even
    where the solution's does not.
    """
    return x


@pushed.defjvp
def _pushed_jvp(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    (problem, _, scale), change = primals, tangents[0]
    x, d = solution(*primals), scale.d
    z = x / d - jax.grad(problem.smooth)(x) * d
    return x, jax.jvp(lambda p: p.prepared(x).prox(z, 1.0, d) * d, (problem,), (change,))[1]
