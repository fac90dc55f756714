"""The stopping rule, and what rounding allows it to ask.

    residual = (‖Δ‖ + ‖r‖/λ) / ‖u‖

Δ is Newton's correction, r is what its linear system left unsolved, and λ is the least curvature.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import ratio, safe_range
from nesterov_optax.solve.krylov import flat_curvature
from nesterov_optax.solve.state import Run, Task
from nesterov_optax.solve.vector import Vector, maximum

_SOLUTION_AT_ZERO = 1e-10  # of the start's norm: below this, ‖u‖ is no longer the yardstick
_ROUNDING = 4  # eps: what a sum of many terms may lose, relative to their size
_LEAP = 0.01  # of the tangent's fall: more than rounding adds to it
_FAR_OUT = 1e3  # times the start's norm and value: a solve that ends here may have run away


class Tolerances(NamedTuple):
    target: Any  # a residual that ends the solve
    acceptable: Any  # one that ends it once rounding has stopped progress
    near: Any  # one that values are too coarse to judge


def tolerances(task: Task) -> Tolerances:
    eps = task.problem.eps
    near = 3 * eps**0.5
    if task.tol is None:
        return Tolerances(eps**0.75, near, near)
    tol = jnp.asarray(task.tol, task.problem.layout.dtype)
    return Tolerances(tol, tol, jnp.maximum(tol, near))


def magnitudes(run: Run) -> Vector:
    """Of the point's entries, in the user's units."""
    return maximum(abs(run.point.x), abs(run.start) * _SOLUTION_AT_ZERO)


def size_of(run: Run) -> jax.Array:
    """‖u‖."""
    return (magnitudes(run) / run.scale.own).norm()


def relative(distance: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.where(distance == 0, 0, ratio(distance, size, jnp.inf))


def value_rounding(task: Task, value: jax.Array, size: Any = 0.0) -> jax.Array:
    """That of the value itself, and that of squared residuals, each computed from terms of u."""
    magnitude, underflow = jnp.abs(value), 100 * safe_range(value)[0]
    return 2 * _ROUNDING * task.problem.eps * (magnitude + size * jnp.sqrt(magnitude)) + underflow


def gain_rounding(task: Task, run: Run, length: jax.Array) -> jax.Array:
    """What rounding may promise for a step of `length`: it blurs the value, and u itself."""
    blur = _ROUNDING * task.problem.eps * run.size
    return value_rounding(task, run.point.value, run.size) + _ROUNDING * blur * length


def term_size(task: Task, run: Run) -> jax.Array:
    """The gradient sums terms of size √f. A constant in f is no such term, hence the limit."""
    return jnp.minimum(jnp.sqrt(jnp.abs(run.point.value)), run.size / task.problem.eps**0.25)


def pull_rounding(task: Task, run: Run, curvature: jax.Array) -> jax.Array:
    """The most that rounding pulls along a flat direction, whose measured `curvature` is noise."""
    eps = task.problem.eps
    noise = jnp.minimum(_ROUNDING * jnp.abs(curvature), eps) * run.size
    return _ROUNDING * (eps * (term_size(task, run) + run.correction.pull) + noise)


def cancelled_size(task: Task, run: Run) -> jax.Array:
    """The yardstick for a solution that is 0 because the gradient's terms cancel: their size."""
    terms = jnp.minimum(jnp.sqrt(jnp.abs(run.point.value)), run.correction.pull / task.problem.eps)
    return terms * task.problem.eps**0.25


def is_leap(task: Task, run: Run, smooth: jax.Array, tangent: jax.Array) -> jax.Array:
    """Whether f has fallen below its tangent at the point, although it has shown no concavity.

    A step has then crossed a pole or a ridge, as one does that makes a scale parameter negative.
    """
    slack = _LEAP * jnp.abs(tangent) + value_rounding(task, run.point.value, run.size)
    return ~run.concave & (smooth - run.point.smooth < tangent - slack)


def has_run_away(task: Task, run: Run) -> jax.Array:
    """Whether the point is about to overflow, or has come down a slope that never curved."""
    point, eps = run.point, task.problem.eps
    horizon = safe_range(point.x)[1] * eps
    drop, size = run.start_value - point.value, run.size
    straight = (drop > _FAR_OUT * jnp.abs(run.start_value)) & (
        drop / size < flat_curvature(eps) * size
    )
    far = size > _FAR_OUT * (run.start / run.scale.own).norm(size)
    return (abs(point.x) > horizon).any() | (point.value < -horizon) | (straight & far)
