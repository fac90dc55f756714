"""The stopping rule, and the check that follows it.

    residual = (‖Δ‖ + ‖r‖/λ) / ‖u‖

Δ is Newton's correction, r is what its linear system left unsolved, and λ is the least curvature.
"""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import epsilon
from nesterov_optax._core.vectors import largest, safe_range
from nesterov_optax.solve.core.problem import Point
from nesterov_optax.solve.core.state import Correction, Run, Task, Trial
from nesterov_optax.solve.core.vector import Vector, maximum, where

_AT_ZERO = 1e-10  # of the start: an entry below this is measured against this instead
_ACCEPTABLE = 1e-5  # where rounding stops progress, as it does on time stamps even in float64
_FADED = 2**10  # times an entry's least scale: it may then be running away
_MISS = 0.1  # of the response in an entry: the most by which the check may miss it
ROUNDING = 8  # eps: what a sum of many terms may lose, relative to their size
_FAR_OUT = 1e3  # times the start and its value: a solve that goes further may be diverging


def target(task: Task, run: Run) -> Any:
    """A residual that ends the solve. A loose one holds only while f seems to be a parabola."""
    eps = task.problem.eps
    if task.tol is None:
        return fine(eps)
    return jnp.minimum(task.tol, jnp.where(run.was_refuted, fine(eps), acceptable(eps)))


def fine(eps: float) -> float:
    """The default."""
    return float(eps**0.75)


def acceptable(eps: float) -> float:
    """One that ends it once rounding has stopped progress."""
    return float(max(_ACCEPTABLE, 3 * eps**0.5))


def least_damping(task: Task) -> float:
    """Well above the rounding of the Hessian's entries."""
    return float(task.problem.hessian_eps**0.7)


def is_undamped(task: Task, run: Run) -> Any:
    return run.model is None or run.model.damping <= least_damping(task)


def is_resolved(task: Task, run: Run) -> jax.Array:
    """Whether the least curvature is well above the damping, and so above rounding."""
    damping = least_damping(task) if run.model is None else run.model.damping
    return damping <= _MISS * run.probe.curvature


def magnitudes(x: Vector, start: Vector) -> Vector:
    return maximum(abs(x), abs(start) * _AT_ZERO)


def relative(distance: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.where(distance == 0, 0, distance / size)


def is_near(run: Run, correction: Correction) -> jax.Array:
    """Whether the step is too short for values to judge it."""
    size = _size_near_zero(run, correction)
    return correction.length <= acceptable(epsilon(size.dtype)) * size


def noise_at(run: Run, size: jax.Array) -> jax.Array:
    return value_noise(run.point.value, run.start_value, size)


def value_noise(value: jax.Array, start_value: jax.Array | None, size: jax.Array) -> jax.Array:
    """The rounding of the value itself, of squared residuals, and of a quadratic form in u."""
    eps, value = epsilon(size.dtype), jnp.abs(value)
    form: Any = 0.0
    if start_value is not None:
        form = jnp.minimum(eps * size * size, eps**0.5 * (value + jnp.abs(start_value)))
    return ROUNDING * eps * (value + size * jnp.sqrt(value)) + form + 100 * safe_range(size)[0]  # type: ignore[no-any-return]


def _size_near_zero(run: Run, correction: Correction) -> jax.Array:
    """‖u‖ with a floor, for an answer that is 0 because the gradient's terms cancel."""
    terms = jnp.sqrt(jnp.abs(run.point.value))
    return jnp.maximum(correction.size, epsilon(terms.dtype) ** 0.25 * terms)


def check_length(run: Run, correction: Correction) -> jax.Array:
    """How far the check goes along the probe."""
    size = _size_near_zero(run, correction)
    return acceptable(epsilon(size.dtype)) / 4 * jnp.where(size > 0, size, 1)


def is_close(task: Task, run: Run, correction: Correction) -> tuple[jax.Array, jax.Array]:
    """The residual, and whether the correction may be the last."""
    eps, noise = task.problem.eps, noise_at(run, correction.size)
    # Newton's corrections shrink fast, unless rounding or a vanishing curvature holds them up.
    stagnant = (correction.length > run.length / 2) & (correction.gain <= noise)
    stagnant &= (run.was_exact & ~run.descended) | (task.goal is not None)
    size = jnp.where(stagnant, _size_near_zero(run, correction), correction.size)
    residual = relative(correction.distance, size)
    if task.goal is not None:
        small = (correction.gain <= negligible(task, run, size)) | stagnant
        # Where rounding is much of the value, a small gain is only luck.
        resolved = (eps * size) ** 2 <= 4 * eps**0.5 * jnp.abs(run.point.value)
        resolved |= task.goal.perfect | ~task.goal.strict
        return residual, (small & resolved) | (residual <= fine(eps))

    settled = stagnant & (residual <= (acceptable(eps) if task.tol is None else task.tol))
    # An entry may be too small to show in ‖u‖, and still have far to go.
    hidden = _is_moving(run, correction).any() & (
        correction.gain > ROUNDING * eps * jnp.abs(run.point.value)
    )
    return residual, ((residual <= target(task, run)) | settled) & ~(hidden & run.descended)


def _is_moving(run: Run, correction: Correction) -> Vector:
    eps = epsilon(run.size.dtype)
    least: Vector = magnitudes(run.point.x, run.start) * eps**0.25
    return abs(correction.step) * run.scale.d > least


def unsettled(run: Run, correction: Correction) -> tuple[Vector, jax.Array]:
    """The entries that still move or have lost their curvature, and whether that raises a doubt."""
    scale, terms = run.scale, jnp.maximum(run.size, jnp.sqrt(jnp.abs(run.point.value)))
    u, rounding = abs(run.point.x / scale.own), 2 * ROUNDING * epsilon(terms.dtype) * run.size
    faded = (scale.own > scale.least * _FADED) & (u <= terms * _ACCEPTABLE)
    marked = _is_moving(run, correction) | faded
    # One that is lost in the rounding of ‖u‖ is 0, or it has made the check fail.
    return marked | scale.uncurved, (marked & (u > rounding)).any()


def negligible(task: Task, run: Run, size: jax.Array) -> jax.Array:
    """The goal's gain, or what rounding the point may add to the value."""
    assert task.goal is not None
    eps = task.problem.eps
    most = jnp.where(task.goal.perfect, jnp.inf, eps**0.5 * jnp.abs(run.point.value))
    return jnp.maximum(task.goal.gain, jnp.minimum((2 * eps * size) ** 2, most))


def confirm(
    task: Task, run: Run, correction: Correction, trial: Trial
) -> tuple[jax.Array, jax.Array]:
    """Whether a closing correction ends the solve, and whether it leaves a doubt.

    A little way along the probe, the gradient must have changed as the Hessian says. That fails
    for a Hessian that is old, damped or lost in rounding, and where the curvature is vanishing.
    Conjugate gradients have only the last of these faults, which `diagnosis` looks into.
    """
    probe, d = run.probe, run.scale.d
    is_exact = run.needs_krylov if task.algebra.capacity else jnp.ones((), bool)
    resolved, undamped = is_resolved(task, run), is_undamped(task, run)
    if task.goal is not None:  # whose kinks are too near each other for that check
        fall = run.point.value - trial.point.value
        allowed = negligible(task, run, correction.size) + noise_at(run, correction.size)
        is_exact |= (resolved & ~correction.uncurved) | (undamped & ~task.goal.strict)
        return is_exact & ~(trial.accepted & (fall > allowed)), jnp.zeros((), bool)

    length = check_length(run, correction)
    miss = (trial.point.gradient - run.point.gradient) * d / length - probe.response
    miss = where(abs(probe.direction) > 0, run.scale.unweighted(miss), 0)
    passed = (largest(miss) <= _MISS * probe.unit) & resolved
    passed &= undamped | ~correction.uncurved
    # Only on a parabola is it certain that rounding held up a step which is long beside ‖u‖.
    is_short = correction.length <= acceptable(task.problem.eps) * correction.size
    is_exact &= is_short | (probe.curvature == 0)
    is_exact &= target(task, run) <= fine(task.problem.eps)
    return passed | is_exact, ~passed | correction.uncurved


def has_diverged(point: Point, origin: Any, flat: float) -> Any:
    """Whether the point is about to overflow, or has come far down a slope of `flat` curvature.

    `origin` has the solve's `start`, its `start_value` and the present `size`.
    """
    horizon = safe_range(point.x)[1] ** 0.5
    drop, x = origin.start_value - point.value, abs(point.x)
    straight = drop / origin.size < flat * origin.size
    straight &= drop > _FAR_OUT * jnp.abs(origin.start_value)
    far = where(straight, x > abs(origin.start) * _FAR_OUT, x > horizon)
    return (point.value < -horizon) | far.any()
