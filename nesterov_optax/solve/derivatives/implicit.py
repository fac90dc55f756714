"""Derivatives of a solution from its fixed point u = prox(u − ∇f(u)), not from the loop."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core import krylov, newton
from nesterov_optax.solve.core.problem import Problem, guarded
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.vector import Vector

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
    hessian = problem.hessian(x, d)  # unguarded, so that JAX can transpose it
    prepared, z = problem.prepared(x), x / d - gradient * d
    system = newton.system(prepared, z, 1.0, d, guarded(hessian))
    free = jax.linearize(lambda z: prepared.prox(z, 1.0, d), z)[1]

    def settled(v: Vector) -> Vector:
        """Dw, where Sw = Dv."""
        return system.free(scale.unweighted(_solved(problem, system, scale, v)))

    def descended(v: Vector) -> Vector:
        return v - system.hessian(v)

    move = jax.lax.custom_linear_solve(
        lambda v: v - free(v - hessian(v)),
        push,
        solve=lambda _, r: r + settled(descended(r)),
        transpose_solve=lambda _, r: r + descended(settled(r)),
    )
    return x, move * d


def _solved(problem: Problem, system: newton.System, scale: Scale, v: Vector) -> Vector:
    """Solves to full precision, or gives NaN if more than rounding has no solution."""
    target, eps = scale.unweighted(system.free(v)), problem.eps
    length = target.norm()
    found = krylov.solve(
        lambda w: scale.unweighted(system.symmetric(scale.unweighted(w))),
        target,
        krylov.Accuracy(eps * length),
        _MAX_ITERATIONS,
        (eps, problem.hessian_eps),
    )
    solved = found.residual <= jnp.maximum(
        _UNSOLVED * length, 100 * eps * scale.unweighted(v).norm()
    )
    return found.solution * jnp.where(solved, 1, jnp.nan)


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
