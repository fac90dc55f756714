"""Tells a plateau of minimizers from an asymptote, where the objective only rounds to flat.

A squared hinge and a logistic loss are both level far out on separated data. They differ at the
plateau's edge. Where a wall has a foot, each tenfold rise of its slope takes several times as far as
the last. On an exponential, each takes as far.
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
_BISECTIONS = 30
_LEVELS = 4  # of the slope: the wall's edge, and three tenfold rises
_EVEN = 0.6  # the ratio of the last two distances is 1 on an exponential, and 0.46 on a fourth power
_NAMED = 0.05  # of the largest share in the direction: smaller entries are not named


class _Wall(NamedTuple):
    """A bisection for the point of a ray at which the slope reaches each level in turn."""

    count: jax.Array  # type: ignore[assignment]
    below: jax.Array  # a share of the ray, at which the slope is under the level
    above: jax.Array
    slope: jax.Array  # at `above`
    level: jax.Array
    top: jax.Array  # the slope at the ray's end
    found: jax.Array  # the share for each level
    falls: jax.Array  # whether the ray's end is lower than the point


class _Survey(NamedTuple):
    ray: jax.Array
    status: jax.Array
    direction: Vector
    evaluations: jax.Array


def _directions(run: Run) -> tuple[jax.Array, jax.Array]:
    """Whether to look along the softest direction, and along the entries that have no curvature."""
    converged, stalled = (run.status == int(s) for s in (Status.CONVERGED, Status.STALLED))
    bounded = ~run.probe.flat & jnp.all(run.sides.rising)
    return stalled | (converged & ~bounded), (converged | stalled) & (
        run.scale.blank & run.free
    ).any()


def is_needed(run: Run) -> jax.Array:
    soft, blank = _directions(run)
    return soft | blank | (run.status == int(Status.NO_MINIMIZER))


def examine(task: Task, run: Run) -> tuple[Run, Vector]:
    """Returns the run with its last word on the status, and marks the entries that run away."""
    point, scale, d = run.point, run.scale, run.scale.d
    soft, blank = _directions(run)
    size, own = extent(run.size, point.value), abs(point.x / scale.own)
    among_blanks = where(scale.blank, d.random(-2) * where(own > 0, own, size), 0)

    def look(last: _Survey) -> _Survey:
        along_softest = last.ray < len(_RAYS)
        direction = scale.unweighted(choose(along_softest, run.probe.direction * size, among_blanks))
        ray = direction * jnp.asarray(_RAYS, size.dtype)[last.ray % len(_RAYS)]
        wall = _climb(task, run, ray, along_softest, is_far=last.ray % len(_RAYS) < 2)
        first, second = wall.found[2] - wall.found[1], wall.found[3] - wall.found[2]
        resolved = first > 16 * max(task.problem.eps, 2.0**-_BISECTIONS) * wall.found[3]
        endless = resolved & (first > _EVEN * second) & (second > _EVEN * first)
        status = select(
            (endless, Status.NO_MINIMIZER), (wall.falls, Status.STALLED), otherwise=last.status
        )
        return _Survey(last.ray + 1, status, direction, last.evaluations + wall.count)

    end = jnp.where(blank, 2 * len(_RAYS), len(_RAYS))
    first = _Survey(select((soft, 0), otherwise=len(_RAYS)), run.status, d, 0 * run.steps)
    last = jax.lax.while_loop(
        lambda s: (s.ray < end) & (s.status != int(Status.NO_MINIMIZER)), look, first
    )
    travel = abs(point.x - run.start)
    share = choose(last.evaluations > 0, abs(last.direction * (point.x / d)), travel)
    marks = share >= _NAMED * largest(share)
    return run._replace(status=last.status, evaluations=run.evaluations + last.evaluations), marks


def _climb(task: Task, run: Run, ray: Vector, along_softest: jax.Array, is_far: jax.Array) -> _Wall:
    """Looks at the end of `ray`, and measures the wall if the slope has risen there."""
    problem, point, probe, d = task.problem, run.point, run.probe, run.scale.d
    origin, length = point.x / d + run.line.bias, run.scale.weighted(ray).norm()
    # A computed direction is not quite the flat one, nor the point quite at the bottom.
    left = jnp.nan_to_num(run.correction.distance, posinf=0)
    blur = jnp.where(probe.flat, length, left) * jnp.abs(probe.curvature)
    floor = jnp.where(along_softest, blur + stopping.pull_rounding(task, run, probe.curvature), 0)
    reach = run.size + length
    rounding = stopping.value_rounding(task, point.value, reach) + problem.eps * reach * reach

    def bisect(wall: _Wall) -> _Wall:
        at_end = wall.count == 0
        share = jnp.where(at_end, 1, (wall.below + wall.above) / 2)
        z = origin + ray * share
        u = problem.prox(z, 1.0, d)
        found = problem.evaluate(u * d)
        gradient = found.gradient * d
        slope = problem.subgradient(z, 1.0, u, gradient, d, of_pinned=d.filled(0)) @ ray
        slope = jnp.where(found.value < jnp.inf, slope / length, jnp.inf)
        over = at_end | (slope > wall.level)
        above, steepness = jnp.where(over, share, wall.above), jnp.where(over, slope, wall.slope)
        done = ~at_end & (wall.count % _BISECTIONS == 0)
        index = wall.count // _BISECTIONS - 1
        level = 10 * jnp.where(index == 0, steepness, wall.level)
        return _Wall(
            count=wall.count + 1,
            below=jnp.where(over, wall.below, share),
            above=jnp.where(done, 1, above),
            slope=steepness,
            level=jnp.where(done, level, wall.level),
            top=jnp.where(at_end, slope, wall.top),
            found=jnp.where(done, wall.found.at[index].set(above), wall.found),
            falls=wall.falls | (at_end & (found.value < point.value - rounding) & (slope < 0)),
        )

    def is_open(wall: _Wall) -> jax.Array:
        high_enough = is_far & (wall.top > wall.level) & (wall.count <= _LEVELS * _BISECTIONS)
        return (wall.count == 0) | high_enough

    zero, no = jnp.zeros_like(length), jnp.zeros((), bool)
    first = _Wall(0 * run.steps, zero, zero + 1, zero, 4 * floor, zero, jnp.zeros(_LEVELS, zero.dtype), no)
    return jax.lax.while_loop(is_open, bisect, first)
