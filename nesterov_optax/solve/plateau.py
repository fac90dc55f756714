"""Tells a plateau of minimizers from an asymptote, where the objective only rounds to flat.

A squared hinge and a logistic loss are both level far out on separated data. They differ at the
plateau's edge. Newton's steps towards the foot of a wall shrink if it has one, as a power does, and
keep their length if it has none, as an exponential does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import largest, ratio
from nesterov_optax.solve import stopping
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Run, Task, select
from nesterov_optax.solve.vector import Vector, choose, where

# Of ‖u‖. The first reaches back past the origin. The others look for a descent that is too gentle
# to have curvature, as that of x³ at 0 is.
_RAYS = (4.0, -4.0, 0.1, -0.1)
_STEPS = 60  # down one wall
_ENDLESS = 0.87  # the ratio of successive steps is 1 on an exponential, and 1 − 1/p on a power p
_EVIDENCE = 4  # steps that must have been taken above the rounding
_NAMED = 0.05  # of the largest share in the direction: smaller entries are not named


class _Ray(NamedTuple):
    index: jax.Array  # type: ignore[assignment]
    distance: jax.Array  # of the next point
    level: jax.Array  # the furthest known not to be on the wall
    beyond: jax.Array  # the nearest known to overflow
    step: jax.Array  # Newton's last
    shrinkage: jax.Array  # a running mean of the ratio of successive steps
    steps: jax.Array
    tries: jax.Array


class _Survey(NamedTuple):
    ray: _Ray
    status: jax.Array
    direction: Vector
    evaluations: jax.Array


def _directions(run: Run) -> tuple[jax.Array, jax.Array]:
    """Whether to look along the softest direction, and along the entries that have no curvature."""
    converged, stalled = (run.status == int(s) for s in (Status.CONVERGED, Status.STALLED))
    bounded = ~run.probe.flat & jnp.all(run.probe.rising)
    return stalled | (converged & ~bounded), (converged | stalled) & (
        run.scale.blank & run.free
    ).any()


def is_needed(run: Run) -> jax.Array:
    soft, blank = _directions(run)
    return soft | blank | (run.status == int(Status.NO_MINIMIZER))


def examine(task: Task, run: Run) -> tuple[Run, Vector]:
    """Returns the run with its last word on the status, and marks the entries that run away."""
    problem, point, d = task.problem, run.point, run.scale.d
    soft, blank = _directions(run)
    size = extent(run.size, point.value)
    noise = where(run.scale.blank, d.random(-2), 0)
    origin = point.x / d - point.gradient * d
    zero, count = jnp.zeros_like(size), jnp.zeros((), jnp.int32)

    def begin(index: jax.Array) -> _Ray:
        distance = size * jnp.asarray(_RAYS, size.dtype)[index % len(_RAYS)]
        return _Ray(index, distance, zero, zero + jnp.inf, zero, zero, count, count)

    def look(survey: _Survey) -> _Survey:
        ray = survey.ray
        direction = run.scale.unweighted(choose(ray.index < len(_RAYS), run.probe.direction, noise))
        z = origin + direction * ray.distance
        u = problem.prox(z, 1.0, d)
        found = problem.evaluate(u * d)
        slope = problem.subgradient(z, u, found.gradient * d, d) @ (u - point.x / d)
        rise, reach = found.value - point.value, run.size + jnp.abs(ray.distance)
        rounding = stopping.value_rounding(task, point.value, reach)
        falls = (rise < -rounding - problem.eps * reach * reach) & (slope < 0)

        overflows = jnp.isinf(rise)
        # A loss that cancels, as log(1 + eᶻ) − z does, is as coarse as its terms were at the start.
        coarse = problem.eps * jnp.minimum(jnp.abs(run.start_value), reach * reach)
        on_wall = (rise > 4 * rounding + 32 * coarse) & (slope > 0) & ~overflows
        step = ray.distance * jnp.minimum(ratio(rise, slope, 1.0), 1)
        shrinkage = jnp.minimum(step / ray.step, 1.1)
        shrinkage = jnp.where(ray.steps > 1, (ray.shrinkage + shrinkage) / 2, shrinkage)
        level = jnp.where(on_wall | overflows, ray.level, ray.distance)
        beyond = jnp.where(overflows, ray.distance, ray.beyond)
        bisecting = ~on_wall & (ray.steps == 0) & jnp.isfinite(beyond)
        following = _Ray(
            ray.index,
            jnp.where(on_wall, ray.distance - step, (level + beyond) / 2),
            level,
            beyond,
            step,
            shrinkage,
            ray.steps + on_wall.astype(jnp.int32),
            ray.tries + 1,
        )
        # A wall whose foot is the point itself is no plateau's edge.
        afoot = jnp.abs(step) > 0.4 * jnp.abs(ray.distance)
        far = ray.index % len(_RAYS) < 2
        goes_on = far & (on_wall | bisecting) & (ray.tries < _STEPS)
        endless = ~goes_on & (ray.steps >= _EVIDENCE) & (ray.shrinkage > _ENDLESS)
        status = select(
            (endless, Status.NO_MINIMIZER), (falls, Status.STALLED), otherwise=survey.status
        )
        return _Survey(
            choose(goes_on, following, begin(ray.index + 1)),
            status,
            direction,
            survey.evaluations + 1,
        )

    end = jnp.where(blank, 2 * len(_RAYS), len(_RAYS))
    first = _Survey(begin(select((soft, 0), otherwise=len(_RAYS))), run.status, noise, count)
    last = jax.lax.while_loop(
        lambda s: (s.ray.index < end) & (s.status != int(Status.NO_MINIMIZER)), look, first
    )
    travel = abs(point.x - run.start)
    share = choose(last.evaluations > 0, abs(last.direction * (point.x / d)), travel)
    marks = share >= _NAMED * largest(share)
    return run._replace(status=last.status, evaluations=run.evaluations + last.evaluations), marks
