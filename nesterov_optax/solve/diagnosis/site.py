"""The point at which a solve ended, and f + h around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import largest, safe_range
from nesterov_optax.solve.core import newton, scaling, stopping
from nesterov_optax.solve.core.problem import Linear, Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.vector import Vector, where
from nesterov_optax.solve.job import Doubt

_FAINT = 1e-9  # of the value: an entry with less effect on it may be on a plateau
_NAMED = 0.05  # of the largest share in a direction: smaller entries are not named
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
    is_exact: bool
    size: jax.Array  # ‖u‖, or a stand-in at the origin

    @staticmethod
    def of(problem: Problem, x: Vector, scale: Scale, doubt: Doubt, is_exact: bool) -> "Site":
        """A solve that `is_exact` has gone on until rounding stopped it."""
        point, d = problem.evaluate(x), scale.d
        system = newton.system(problem, x / d - point.gradient * d, 1.0, d, lambda v: v)
        size = scaling.extent(doubt.size, point.value)
        suspects = doubt.unsettled
        if is_exact:
            # What doubling an entry would add to f by its curvature, whatever the scale made of it.
            u = where(abs(x) > 0, x / d, size)
            way, share = system.free(u * x.random(-2)), problem.eps**0.25
            effect = abs(u * problem.hessian(x, d)(way))
            # Far out, JAX's second derivative of log1p(exp(z)) is 1. Gradients show that it is not.
            nearby = problem.evaluate(x + way * d * share)
            seen = abs(u * (nearby.gradient - point.gradient) * d) / share
            value = jnp.abs(point.value)
            suspects &= effect <= _FAINT * (value + size * size)
            suspects |= (effect <= 100 * problem.eps * value) & (abs(x) > 0) & problem.is_polyhedral
            suspects |= seen < effect * problem.eps**0.5
        suspects &= abs(system.free(x.random(-1))) > 0
        residual = system.reduced(point.gradient * d)
        free, subgradient = system.free, system.subgradient
        return Site(
            problem, point, scale, doubt, free, subgradient, residual, suspects, is_exact, size
        )

    @property
    def has_vanished(self) -> jax.Array:
        """Whether the value is nearly 0, as it is far out on completely separated data."""
        return jnp.abs(self.point.value) < _NEARLY_ZERO * self.doubt.start_value

    @property
    def least_curved(self) -> Vector:
        """The entries that make up the direction of least curvature."""
        shares = abs(self.scale.weighted(self.doubt.direction))
        return shares >= _NAMED * largest(shares)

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
