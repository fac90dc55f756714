"""Signs, while a solve runs, that it has left the region where the objective has a minimum."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import safe_range
from nesterov_optax.solve import rounding
from nesterov_optax.solve.krylov import flat_curvature
from nesterov_optax.solve.state import Run, Task

_TANGENT_SLACK = 0.01  # of the tangent's fall: more than rounding adds to it
_FAR_OUT = 1e3  # times the start and its value: a solve that ends here may have diverged


def is_below_tangent(task: Task, run: Run, smooth: jax.Array, tangent: jax.Array) -> jax.Array:
    """Whether f has fallen below its tangent at the point, although it has shown no concavity.

    A step has then crossed a pole or a ridge, as one does that makes a scale parameter negative.
    """
    slack = _TANGENT_SLACK * jnp.abs(tangent) + rounding.of_value(task, run.point.value, run.size)
    return ~run.concave & (smooth - run.point.smooth < tangent - slack)


def has_diverged(task: Task, run: Run, stalled: bool = False) -> jax.Array:
    """Whether the point is about to overflow, or has come down a slope that never curved.

    Rounding may stall a solve on such a slope before the slope is known to be quite straight.
    """
    point, eps = run.point, task.problem.eps
    horizon = safe_range(point.x)[1] * eps
    drop, size = run.start_value - point.value, run.size
    straight = (drop > _FAR_OUT * jnp.abs(run.start_value)) & (
        drop / size < (eps if stalled else flat_curvature(eps)) * size
    )
    far = (abs(point.x) > abs(run.start) * _FAR_OUT).any()
    beyond = abs(point.x) > min(horizon, task.reported.largest)
    return beyond.any() | (point.value < -horizon) | (straight & far)
