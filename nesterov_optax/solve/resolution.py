"""An answer counts only if float32's rounding, in the solve or in its data, cannot be its cause.

A gradient that is off by δ moves the answer by up to δ/λ, where λ is the least curvature. A long
sum can be off by thousands of eps, and by the same amount at every point, which no line search or
verification sees. So δ is measured, from gradients of multiples of f, which round differently.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import epsilon
from nesterov_optax.solve.envelope import Smoothing, augmented, true_value
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.smoothing import Map
from nesterov_optax.solve.state import Run, Task
from nesterov_optax.solve.vector import Vector

_EPS = epsilon(jnp.float32)
_HIDDEN = 1e-3  # the largest relative error that rounding may be seen to cause
_LEAST_CURVATURE = 100  # eps: the rounding of u itself then moves the answer by under 1%
_BLUR = 0.01  # of a column's range: the most that its rounding may be
_NOISE = 1e-12  # a column with no more relative range is a constant, computed in float64
_MULTIPLES = (0.7, 1.3)  # any whose digits differ


class Doubt(NamedTuple):
    """What the solve has seen at its end."""

    curvature: jax.Array  # λ
    size: jax.Array  # ‖u‖, or its floor for a solution at 0
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms

    @staticmethod
    def of(run: Run, perfect: jax.Array) -> "Doubt":
        # An entry that has moved, and now has no curvature, may be on a plateau of rounding.
        lost = (run.scale.uncurved & run.free & (abs(run.point.x - run.start) > 0)).any()
        curvature = jnp.where(run.probe.flat | lost, 0, jnp.minimum(run.probe.curvature, 1))
        return Doubt(curvature, run.correction.size, perfect)


def is_blurred(data: Any) -> bool:
    """Whether float32 would round away the differences within a column of float64 data."""
    if not isinstance(data, np.ndarray) or data.dtype != np.float64 or data.size < 2:
        return False
    low, high = data.min(0), data.max(0)
    spread, size = high - low, np.maximum(-low, high)
    return bool(np.any((spread > _NOISE * size) & (spread * _BLUR < _EPS * size)))


def fits_rounding(run: Run) -> jax.Array:
    """Whether a solve in float64 has gone far along a direction that float32 data do not have.

    Shares that add up to 1 do so only to within rounding. Beside an intercept, the exact answer
    fits that rounding, with coefficients so large that float32 cannot hold their sum.
    """
    travelled = ((run.point.x - run.start) / run.scale.own).norm()
    decrease = jnp.abs(run.start_value - run.point.value)
    return (run.probe.curvature <= _EPS**2) & (_EPS * travelled > _HIDDEN * jnp.sqrt(decrease))


def is_resolved(
    task: Task, x: Vector, scale: Scale, smoothings: tuple[Smoothing, ...], doubt: Doubt
) -> jax.Array:
    if task.blurred:
        return jnp.zeros((), bool)
    plain, d = task.problem.prepared(x), scale.d
    problem = augmented(plain, task.terms, smoothings) if task.terms else plain
    value, pull_back = jax.vjp(problem.smooth, x)
    gradient = pull_back(jnp.ones_like(value))[0]
    free = problem.prox_jacobian(x / d - gradient * d, d)

    def error(multiple: jax.Array) -> jax.Array:
        return scale.unweighted(free((pull_back(multiple)[0] / multiple - gradient) * d)).norm()

    measured = jnp.max(jax.lax.map(error, jnp.asarray(_MULTIPLES, value.dtype)))
    if not task.terms:
        is_curved = doubt.curvature >= _LEAST_CURVATURE * _EPS
        return is_curved & (measured <= _HIDDEN * doubt.size * doubt.curvature)

    # With terms, it is the objective and the constraints that must be right.
    exact = true_value(plain, task.terms, x)
    hidden = measured**2 / doubt.curvature + jnp.abs(exact - value - plain.penalty(x))
    resolved = (doubt.curvature > 0) & (doubt.perfect | (hidden <= _HIDDEN * jnp.abs(exact)))
    for term in task.terms:
        of = Map.of(term, plain.layout, x)
        resolved &= ~(of.beyond(of.image) > (of.rows(abs(x)) + abs(of.image)) * _HIDDEN).any()
    return resolved
