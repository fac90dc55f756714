"""The point at which a solve ended, and f + h around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import safe_range
from nesterov_optax.solve.core import newton, scaling, stopping
from nesterov_optax.solve.core.problem import Linear, Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.job import Doubt

_NEARLY_ZERO = 1e-4  # of the start's value


class Site(NamedTuple):
    problem: Problem
    point: Point
    scale: Scale
    doubt: Doubt
    free: Linear  # the prox's Jacobian
    subgradient: Vector  # of h, in u
    residual: Vector  # the subgradient of f + h in the free directions
    suspects: Vector  # the free entries that have faded
    size: jax.Array  # ‖u‖, or a stand-in at the origin

    @staticmethod
    def of(problem: Problem, x: Vector, scale: Scale, doubt: Doubt) -> "Site":
        point, d = problem.evaluate(x), scale.d
        system = newton.system(problem, x / d - point.gradient * d, 1.0, d, lambda v: v)
        free, suspects = system.free(x.random(-1)), doubt.faded
        if problem.operator is not None and problem.is_polyhedral:
            # An entry may have all of its curvature with those that h holds.
            suspects |= abs(problem.hessian(x, d)(free)) <= 0
        suspects &= abs(free) > 0
        residual, size = system.reduced(point.gradient * d), scaling.extent(doubt.size, point.value)
        return Site(
            problem, point, scale, doubt, system.free, system.subgradient, residual, suspects, size
        )

    @property
    def has_vanished(self) -> jax.Array:
        """Whether the value is nearly 0, as it is far out on completely separated data."""
        return jnp.abs(self.point.value) < _NEARLY_ZERO * self.doubt.start_value

    def noise(self, size: jax.Array) -> jax.Array:
        return stopping.value_noise(self.point.value, self.doubt.start_value, size)

    def slope_at(self, move: Vector, heading: Vector) -> tuple[Point, jax.Array]:
        """The point that `move` leads to through the prox, and the slope of f + h there."""
        d = self.scale.d
        z = self.point.x / d + self.subgradient + move
        system = newton.system(self.problem, z, 1.0, d, lambda v: v)
        there = self.problem.evaluate(system.p * d)
        slope = system.reduced(there.gradient * d) @ heading
        return there, jnp.where(there.value < jnp.inf, slope, jnp.inf)

    def least_slope(self, heading: Vector) -> jax.Array:
        """One that neither the solve's error nor underflow could explain."""
        tiny = (abs(heading) * self.scale.d).sum() * safe_range(heading)[0] / self.problem.eps**0.5
        return jnp.abs(self.residual @ heading) + tiny  # type: ignore[no-any-return]
