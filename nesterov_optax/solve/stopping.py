"""The stopping rule.

    residual = (‖Δ‖ + ‖r‖/λ) / ‖u‖

Δ is Newton's correction, r is what its linear system left unsolved, and λ is the least curvature.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import ratio
from nesterov_optax.solve import rounding
from nesterov_optax.solve.state import Correction, Run, Task
from nesterov_optax.solve.vector import Vector, maximum

_SOLUTION_AT_ZERO = 1e-10  # of the start: below this, an entry is measured against this instead
_ACCEPTABLE = 1e-5  # where rounding stops progress, as it does on time stamps even in float64
_NEARBY = 50  # times the tolerance: over such a step the probe's findings hold
_POLISHES = 24  # corrections beyond the tolerance, for entries that are small beside ‖u‖


class Tolerances(NamedTuple):
    target: Any  # a residual that ends the solve
    acceptable: Any  # one that ends it once rounding has stopped progress
    near: Any  # `fine`, or the tolerance if that is looser
    fine: Any  # one that values are too coarse to judge


def tolerances(task: Task) -> Tolerances:
    eps = task.problem.eps
    near = 3 * eps**0.5
    if task.tol is None:
        return Tolerances(eps**0.75, max(near, _ACCEPTABLE), near, near)
    tol = jnp.asarray(task.tol, task.problem.layout.dtype)
    return Tolerances(tol, tol, jnp.maximum(tol, near), near)


def magnitudes(run: Run) -> Vector:
    """Of the point's entries, in the user's units."""
    return maximum(abs(run.point.x), abs(run.start) * _SOLUTION_AT_ZERO)


def size_of(task: Task, run: Run) -> jax.Array:
    """‖u‖."""
    size = (magnitudes(run) / run.scale.own).norm()
    return (
        size if task.problem.operator is None else jnp.maximum(size, rounding.kink_size(task, run))
    )


def relative(distance: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.where(distance == 0, 0, ratio(distance, size, jnp.inf))


class Measured(NamedTuple):
    """What a Newton system gave. Lengths are in the scaled norm."""

    step: Vector  # Δ
    length: jax.Array  # ‖Δ‖
    distance: jax.Array  # ‖Δ‖ + ‖r‖/λ, or infinity if the system was not solved
    same_active_set: jax.Array  # whether the active set is the same at the end of the step


class Decision(NamedTuple):
    correction: Correction
    residual: jax.Array
    met: jax.Array  # whether the residual is within the tolerance
    nearby: jax.Array


def judge(task: Task, run: Run, measured: Measured) -> Decision:
    """Compares a correction with the tolerance, and with the correction before it."""
    last, limits, (step, length, distance, same_active_set) = (
        run.correction,
        tolerances(task),
        measured,
    )

    # Newton's corrections shrink fast, unless rounding or a vanishing curvature holds them up.
    gain = -(run.line.subgradient @ step)
    below_rounding = gain <= rounding.of_gain(task, run, length)
    halving = (distance < last.distance / 2) | jnp.isinf(last.distance)
    stagnant = below_rounding & ~halving & ~last.descended
    stagnant |= rounding.is_residue(task, run, run.size + distance)
    size = jnp.where(stagnant, jnp.maximum(run.size, rounding.cancelled_size(task, run)), run.size)
    residual = relative(distance, size)
    may_be_noise = below_rounding & (residual <= limits.acceptable)
    met = (residual <= limits.target) | (may_be_noise & stagnant)
    reach = jnp.maximum(_NEARBY * limits.near, limits.acceptable)
    nearby = jnp.isfinite(distance) & (length <= reach * size)
    # A loose tolerance says nothing while the active set is still changing.
    close = jnp.where(same_active_set, limits.near, limits.fine)
    small = nearby & ((length <= close * size) | (may_be_noise & same_active_set))

    # An entry may be too small to show in ‖u‖, and still have far to go.
    unconverged = abs(step) * run.scale.d > magnitudes(run) * close
    polishing = met & unconverged.any() & (gain > rounding.of_value(task, run.point.value))
    polishing &= (last.descended | (last.polished == 0)) & (last.polished < _POLISHES)
    correction = last._replace(
        distance=distance,
        size=size,
        unconverged=unconverged,
        below_rounding=below_rounding,
        small=small,
        same_active_set=same_active_set,
        active_set_changed=small & ~same_active_set & run.probe.valid,
        # An entry on the very edge of the active set may never settle, and then it does not matter.
        final=run.probe.valid & met & ~polishing & (same_active_set | last.active_set_changed),
        polished=last.polished + polishing.astype(jnp.int32),
        travelled=last.travelled + relative(length, size),
    )
    return Decision(correction, residual, met, nearby)
