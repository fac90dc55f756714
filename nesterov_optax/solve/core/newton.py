"""Newton's system for the fixed point u = prox_t(u − t∇f), for corrections and derivatives.

Let the prox take z to p, with Jacobian D, so that b = (z − p)/t is a subgradient of h at p. With H
the Hessian of f, and e = (I − D)(p − u) the part of the way to p that h enforces,

    Δ = e + Dw        Sw = −D(∇f + b + He − e/t)        S = D(I − D)/t + DHD.

S is symmetric, and positive semidefinite at a minimum. Where D only selects the free entries, S is
their Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core.problem import Linear, Problem, differences
from nesterov_optax.solve.core.vector import Vector


class System(NamedTuple):
    p: Vector
    subgradient: Vector  # b
    free: Linear  # D
    reduced: Linear  # v ↦ D(v + b)
    hessian: Linear  # H
    step: Any  # t

    def symmetric(self, w: Vector) -> Vector:
        """Sw."""
        kept = self.free(w)
        return self.free((w - kept) / self.step + self.hessian(kept))

    def equation(self, u: Vector, gradient: Vector) -> tuple[Vector, Vector]:
        """e, and the right-hand side."""
        if self.p is u:
            return u.filled(0), -gradient
        enforced = (self.p - u) - self.free(self.p - u)
        return enforced, -self.reduced(gradient + self.hessian(enforced) - enforced / self.step)


def system(problem: Problem, z: Vector, t: Any, d: Vector, hessian: Linear) -> System:
    """With the prox linearized at `z`, in the scale `d`."""
    t = jnp.asarray(t, z.dtype)
    if problem.operator is None:
        return System(z, z.filled(0), lambda v: v, lambda v: v, hessian, t)
    if problem.has_users_prox:
        p = problem.prox(z, t, d)
        b, free = (z - p) / t, _checked_jacobian(problem, lambda z: problem.prox(z, t, d), z)
        return System(p, b, free, lambda v: free(v + b), hessian, t)
    p, change = jax.linearize(lambda z, t: problem.prox(z, t, d), z, t)
    # z − p carries the rounding of p, which would swamp the slope where curvature is low. The
    # prox's derivative in its step is −Db, and carries none.
    zero, one = jnp.zeros_like(t), jnp.ones_like(t)
    return System(p, (z - p) / t, lambda v: change(v, zero), lambda v: change(v, -one), hessian, t)


def _checked_jacobian(problem: Problem, prox: Callable[[Vector], Vector], z: Vector) -> Linear:
    """JAX's derivative of a user's operator may be missing, or wrong as that of a bisection is."""
    rough = differences(prox, z, problem.eps**0.5)
    if not problem.has_prox_jacobian:
        return rough
    exact, v = jax.linearize(prox, z)[1], z.random(0)
    agrees = (exact(v) - rough(v)).norm() <= problem.eps**0.25 * v.norm()
    return lambda v: jax.lax.cond(agrees, exact, rough, v)
