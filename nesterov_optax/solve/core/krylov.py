"""Conjugate gradients that tell small curvature from none.

The operator is symmetric and scaled, so that its rows have about length 1.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots, first_that_holds, normalized, ratio
from nesterov_optax.solve.core.problem import Linear
from nesterov_optax.solve.core.vector import Vector

_DOUBTFUL = 32  # eps: a smaller curvature may be the rounding of the product, so it is remeasured
_AGREEMENT = 0.4  # between two measurements of a real curvature


class Outcome(enum.IntEnum):
    UNFINISHED = 0
    SOLVED = 1
    FLAT = 2  # `direction` has no curvature that rounding could not explain
    NEGATIVE = 3  # `direction` has negative curvature
    BROKEN = 4  # a product was not finite


class Accuracy(NamedTuple):
    """Stop when ‖r‖ ≤ `enough`, or ‖r‖ ≤ `forcing` and ‖r‖ ≤ `curvature`·‖solution‖."""

    enough: Any
    forcing: Any = 0.0
    curvature: Any = 0.0


class Solution(NamedTuple):
    solution: Vector  # the last or, if a flat direction blew that up, the one of least residual
    residual: jax.Array  # its norm
    least_curvature: jax.Array  # the Rayleigh quotient of `solution`
    direction: Vector  # the last that was tried
    curvature: jax.Array  # along that
    count: jax.Array  # type: ignore[assignment]
    outcome: jax.Array

    def ended(self, *outcomes: Outcome) -> jax.Array:
        return jnp.any(jnp.stack([self.outcome == int(outcome) for outcome in outcomes]))


class _Iterate(NamedTuple):
    solution: Vector
    squared: jax.Array  # ‖residual‖²
    least_curvature: jax.Array


class _Loop(NamedTuple):
    last: _Iterate
    best: _Iterate
    residual: Vector
    direction: Vector
    overlap: jax.Array  # of the residual with its preconditioned self
    energy: jax.Array  # ⟨solution, A solution⟩
    curvature: jax.Array
    remeasuring: jax.Array
    count: jax.Array  # type: ignore[assignment]
    outcome: jax.Array


def flat_curvature(eps: float) -> float:
    """Along a flat direction, what the direction's own rounding leaves stays below this."""
    return float(eps**1.5 / 100)


def solve(
    apply: Linear,
    target: Vector,
    accuracy: Accuracy,
    limit: Any,
    eps: tuple[float, float],
    precondition: Linear = lambda r: r,
) -> Solution:
    """Iterates at most `limit` times. `eps` is that of the numbers, and that of a product."""
    target, unit = normalized(target)  # which keeps squares in range
    enough, forcing = (accuracy.enough / unit) ** 2, (accuracy.forcing / unit) ** 2

    def iterate(k: _Loop) -> _Loop:
        smoothed = precondition(k.residual)
        overlap = k.last.squared if smoothed is k.residual else smoothed @ k.residual
        # A direction's length does not matter, so a doubtful one is tried again at another.
        direction = choose(
            k.remeasuring, k.direction * 0.7, smoothed + k.direction * (overlap / k.overlap)
        )
        image = apply(direction)
        form, length, slope = dots(
            (direction, image), (direction, direction), (direction, k.residual)
        )
        curvature = form / length
        flat = jnp.abs(curvature) <= flat_curvature(eps[0])
        flat |= k.remeasuring & (jnp.abs(curvature - k.curvature) > _AGREEMENT * jnp.abs(curvature))
        doubtful = ~flat & ~k.remeasuring & (jnp.abs(curvature) < _DOUBTFUL * eps[1])
        moving = ~flat & ~doubtful & (curvature > 0) & (curvature < jnp.inf)

        step = jnp.where(moving, slope / form, 0)
        solution = k.last.solution + direction * step
        residual = choose(moving, k.residual - image * step, k.residual)
        squared, size = dots((residual, residual), (solution, solution))
        energy = k.energy + step * slope
        last = _Iterate(solution, squared, ratio(energy, size, jnp.inf))
        solved = squared <= jnp.maximum(enough, jnp.minimum(forcing, accuracy.curvature**2 * size))
        outcome = first_that_holds(
            (~jnp.isfinite(curvature), Outcome.BROKEN),
            (flat, Outcome.FLAT),
            (~doubtful & (curvature < 0), Outcome.NEGATIVE),
            (moving & solved, Outcome.SOLVED),
            otherwise=k.outcome,
        )
        best = choose(squared < k.best.squared, last, k.best)
        overlap = jnp.where(k.remeasuring, slope, overlap)
        count = k.count + 1
        return _Loop(
            last, best, residual, direction, overlap, energy, curvature, doubtful, count, outcome
        )

    squared, zero, count = target @ target, target.filled(0), jnp.zeros((), jnp.int32)
    unknown = jnp.full_like(squared, jnp.inf)
    first = _Iterate(zero, squared, unknown)
    # Any other target gets an iteration, which checks the curvature that the accuracy assumed.
    outcome = first_that_holds((squared == 0, Outcome.SOLVED), otherwise=count)
    k = _Loop(first, first, target, zero, unknown, 0 * squared, unknown, count > 0, count, outcome)
    k = jax.lax.while_loop(
        lambda k: (k.outcome == int(Outcome.UNFINISHED)) & (k.count < limit), iterate, k
    )
    kept: _Iterate = choose(k.outcome == int(Outcome.FLAT), k.best, k.last)
    squared = jnp.where(k.outcome >= int(Outcome.FLAT), k.best.squared, kept.squared)
    return Solution(
        solution=kept.solution * unit,
        residual=unit * jnp.sqrt(squared),
        least_curvature=kept.least_curvature,
        direction=k.direction,
        curvature=k.curvature,
        count=k.count,
        outcome=k.outcome,
    )
