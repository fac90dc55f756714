"""Tells a plateau of minimizers from an asymptote, where the objective only rounds to flat.

A squared hinge and a logistic loss are both level far out on separated data. They differ at the
plateau's edge. Where a wall has a foot, each doubling of its slope takes further than the last.
On an exponential, each takes as far.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import largest, safe_range
from nesterov_optax.solve import rounding, runaway
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Run, Task, select
from nesterov_optax.solve.vector import Vector, choose, where

# The kinds of ray. The first two take the entries whose curvature has faded back to where they came
# from. The third follows the softest direction, and the last the entries without any curvature.
_TO_START, _TO_ORIGIN, _SOFTEST, _BLANK = range(4)
# Each ray's kind and length, and whether its wall is measured. The others look only for a descent
# that is too gentle to have curvature, as that of x³ at 0 is.
_RAYS = (
    (_TO_START, -1.0, False),
    (_TO_ORIGIN, -1.0, False),
    (_TO_START, 1.0, True),
    (_TO_ORIGIN, 1.0, True),
    *((_SOFTEST, length, abs(length) > 1) for length in (4.0, -4.0, 0.1, -0.1)),
    *((_BLANK, length, False) for length in (1.0, -1.0)),
)
_BISECTIONS = 24
_LEVELS = 4  # of the slope: the wall's edge, and three rises
_RISES = (4, 30)  # the factor between levels, as large as the wall allows: its edge is jagged
_SPENT = 1e-4  # of the start's value
_NAMED = 0.05  # of the largest share in a direction: smaller entries are not named


class _Wall(NamedTuple):
    """A bisection for the point of a ray at which the slope reaches each level in turn."""

    count: jax.Array  # type: ignore[assignment]
    below: jax.Array  # a share of the ray, at which the slope is under the level
    above: jax.Array
    slope: jax.Array  # at `above`
    level: jax.Array
    rise: jax.Array
    top: jax.Array  # the slope at the ray's end
    found: jax.Array  # the share for each level
    falls: jax.Array  # whether the ray's end is lower than the point


class _Survey(NamedTuple):
    ray: jax.Array
    status: jax.Array
    marks: Vector
    evaluations: jax.Array


def _is_underflowing(run: Run) -> jax.Array:
    return run.size * run.size * run.size < safe_range(run.start)[0]


def _suspects(run: Run) -> Vector:
    """The entries that may have run away."""
    return (run.scale.faded | _is_underflowing(run)) & run.free & (abs(run.point.x) > 0)


def _wanted(run: Run) -> jax.Array:
    """For each kind of ray, whether it could change the status."""
    converged, stalled = (run.status == int(s) for s in (Status.CONVERGED, Status.STALLED))
    doubtful = stalled | run.probe.flat | ~jnp.all(run.sides.rising & run.sides.parabolic)
    # Where Newton's method has come to rest in a bowl, a faded curvature is no cause for doubt.
    unsettled = run.scale.blank | run.correction.restless | stalled | _is_underflowing(run)
    back = (_suspects(run) & unsettled).any() | ~jnp.all(run.sides.parabolic)
    kinds = [back & (abs(run.start) > 0).any(), back, doubtful, (run.scale.blank & run.free).any()]
    # A solve may also spend its budget creeping down a tail, once it has lost nearly all its value.
    creeping = (run.status == int(Status.MAX_STEPS)) & _suspects(run).any()
    creeping &= jnp.abs(run.point.value) < _SPENT * run.start_value
    return (jnp.stack(kinds) & (converged | stalled)).at[_TO_ORIGIN].max(creeping)


def is_needed(run: Run) -> jax.Array:
    return jnp.any(_wanted(run)) | (run.status == int(Status.NO_MINIMIZER))


def examine(task: Task, run: Run) -> tuple[Run, Vector]:
    """Returns the run with its last word on the status, and marks the entries that run away."""
    x, scale, d, wanted = run.point.x, run.scale, run.scale.d, _wanted(run)
    size, suspects = extent(run.size, run.point.value), _suspects(run)
    # With none faded, an entry may have begun far out: one that keeps moving, or that u cannot see.
    unseen = (abs(x) > 0) & (abs(x / scale.own) < task.problem.eps * run.size)
    suspects |= (run.correction.restless | unseen) & ~suspects.any()
    in_bowl = (run.status == int(Status.CONVERGED)) & jnp.all(run.sides.parabolic)
    softest = abs(scale.weighted(run.probe.direction))
    kinds, lengths, measured = zip(*_RAYS, strict=True)

    def look(last: _Survey) -> _Survey:
        kind = jnp.asarray(kinds, jnp.int32)[last.ray]
        ray = where(suspects, choose(kind == _TO_START, run.start - x, -x) / d, 0)
        ray = choose(kind == _SOFTEST, run.probe.direction * size, ray)
        ray = choose(
            kind == _BLANK, where(scale.blank, scale.unweighted(d.random(-2)) * size, 0), ray
        )
        length = jnp.asarray(lengths, size.dtype)[last.ray]
        ray, onward = ray * length, length < 0
        looked_at = wanted[kind] & (abs(ray) > 0).any()
        may_end = (kind != _SOFTEST) | (run.probe.curvature < task.problem.eps**0.5 / 10)
        is_measured = jnp.asarray(measured)[last.ray] & may_end
        wall = _climb(task, run, ray, kind == _SOFTEST, looked_at, is_measured)
        first, second = wall.found[2] - wall.found[1], wall.found[3] - wall.found[2]
        resolved = (second > 16 * 2.0**-_BISECTIONS) & (
            wall.found[1] - wall.found[0] > first * wall.rise**-0.5
        )
        # first/second is 1 on an exponential, rise^(−1/3) on x⁴, and rise^(1/2) on 1/x.
        endless = resolved & (first > wall.rise**-0.25 * second) & (first < wall.rise * second)
        falls = wall.falls & (kind >= _SOFTEST)
        # Beyond a point that was seen to lie in a bowl, a lower one is only another minimum.
        endless |= wall.falls & (kind < _SOFTEST) & onward & ~in_bowl
        marks = choose(kind == _SOFTEST, softest >= _NAMED * largest(softest), suspects)
        return _Survey(
            ray=last.ray + 1,
            status=select(
                (endless, Status.NO_MINIMIZER), (falls, Status.STALLED), otherwise=last.status
            ),
            marks=choose(endless, marks, last.marks),
            evaluations=last.evaluations + wall.count,
        )

    travel, zero = abs(x - run.start), jnp.zeros_like(run.steps)
    gone = (run.status == int(Status.STALLED)) & runaway.has_run_away(task, run, stalled=True)
    status = select((gone, Status.NO_MINIMIZER), otherwise=run.status)
    last = jax.lax.while_loop(
        lambda s: (s.ray < len(_RAYS)) & (s.status != int(Status.NO_MINIMIZER)),
        look,
        _Survey(zero, status, travel >= task.problem.eps**0.5 * largest(travel), zero),
    )
    return run._replace(
        status=last.status, evaluations=run.evaluations + last.evaluations
    ), last.marks


def _climb(
    task: Task, run: Run, ray: Vector, is_softest: Any, looked_at: Any, measured: Any
) -> _Wall:
    """Looks at the end of `ray`, and measures the wall if the slope has risen there."""
    problem, point, probe, d = task.problem, run.point, run.probe, run.scale.d
    origin, length = point.x / d + run.line.bias, run.scale.weighted(ray).norm()
    heading = ray / length
    # A computed direction is not quite the flat one, nor the point quite at the bottom.
    left = jnp.nan_to_num(run.correction.distance, posinf=0)
    blur = jnp.where(probe.flat, length, left) * jnp.abs(probe.curvature)
    floor = jnp.abs((point.gradient * d + run.line.bias) @ heading)
    floor += jnp.where(is_softest, blur + rounding.of_pull(task, run, probe.curvature) / 16, 0)
    floor += (abs(heading) * d).sum() * safe_range(d)[0] / problem.eps**0.5  # clear of underflow
    reach = run.size + length
    noise = rounding.of_value(task, point.value, reach) + problem.eps * reach * reach
    faint = (point.value > 0) & (point.value * problem.eps**-3 < jnp.abs(run.start_value))

    def bisect(wall: _Wall) -> _Wall:
        at_end = wall.count == 0
        share = jnp.where(at_end, 1, (wall.below + wall.above) / 2)
        z = origin + ray * share
        u = problem.prox(z, 1.0, d)
        found = problem.evaluate(u * d)
        slope = problem.subgradient(z, 1.0, u, found.gradient * d, d, d.filled(0)) @ heading
        slope = jnp.where(found.value < jnp.inf, slope, jnp.inf)
        lower = (found.value < point.value - noise) | (faint & (found.value <= point.value / 2))
        over = at_end | (slope > wall.level)
        above, steepness = jnp.where(over, share, wall.above), jnp.where(over, slope, wall.slope)
        done = ~at_end & (wall.count % _BISECTIONS == 0)
        index = wall.count // _BISECTIONS - 1
        rise = jnp.where(index == 0, jnp.clip((wall.top / steepness) ** 0.2, *_RISES), wall.rise)
        level = rise * jnp.where(index == 0, steepness, wall.level)
        return _Wall(
            count=wall.count + 1,
            below=jnp.where(over, wall.below, share),
            above=jnp.where(done, 1, above),
            slope=steepness,
            level=jnp.where(done, level, wall.level),
            rise=jnp.where(done, rise, wall.rise),
            top=jnp.where(at_end, slope, wall.top),
            found=jnp.where(done, wall.found.at[index].set(above), wall.found),
            falls=wall.falls | (at_end & lower & (slope <= floor)),
        )

    def is_open(wall: _Wall) -> jax.Array:
        high_enough = measured & (wall.top > wall.level) & (wall.count <= _LEVELS * _BISECTIONS)
        return jnp.asarray(looked_at & ((wall.count == 0) | high_enough))

    zero, no, found = jnp.zeros_like(length), jnp.zeros((), bool), jnp.zeros(_LEVELS, length.dtype)
    first = _Wall(
        jnp.zeros_like(run.steps), zero, zero + 1, zero, _RISES[0] * floor, zero, zero, found, no
    )
    return jax.lax.while_loop(is_open, bisect, first)
