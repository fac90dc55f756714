"""Newton's system for the fixed point u = prox(u − ∇f), for stopping and for derivatives.

With D the prox's Jacobian and H the Hessian of f, both in u, the system is

    (I − D(I − H))Δ = r.

Writing Δ = r + Dw turns it into Sw = D(I − H)r, where S = D(I − D) + DHD. S is symmetric, and is
positive semidefinite at a minimum, so conjugate gradients solve it. Where D only selects the free
entries, S is their Hessian.
"""

from typing import NamedTuple

from nesterov_optax.solve.problem import Linear, Problem, guarded
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.vector import Vector


class System(NamedTuple):
    """Conjugate gradients work on w in each entry's own scale, which preconditions tied ones."""

    z: Vector  # where the prox is linearized
    free: Linear  # D
    hessian: Linear  # H
    scale: Scale

    def descend(self, v: Vector) -> Vector:
        """(I − H)v."""
        return v - self.hessian(v)

    def target(self, v: Vector) -> Vector:
        """The right-hand side of Sw = Dv, for conjugate gradients."""
        return self.scale.unweighted(self.free(v))

    def symmetric(self, v: Vector) -> Vector:
        """S, for conjugate gradients."""
        w = self.scale.unweighted(v)
        kept = self.free(w)
        return self.target((w - kept) + self.hessian(kept))


def system(problem: Problem, x: Vector, h_subgradient: Vector, scale: Scale) -> System:
    """`h_subgradient` is −∇f in u, or a better estimate of that at the solution."""
    d = scale.d
    z = x / d + h_subgradient
    return System(z, problem.prox_jacobian(z, d), guarded(problem.hessian(x, d)), scale)
