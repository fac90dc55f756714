"""Tells a plateau of minimizers from an asymptote, where the objective only rounds to flat.

A squared hinge and a logistic loss are both level far out on separated data. They differ at the
plateau's edge. Where the loss reaches 0 at a finite point, each doubling of its slope takes a
longer distance than the last. On an exponential tail, each takes the same distance.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import largest, safe_range
from nesterov_optax.solve import divergence, rounding
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Run, Task, select
from nesterov_optax.solve.vector import Vector, choose, where

# The kinds of ray. The first two take the entries whose curvature has vanished back to where they
# came from. The third follows the direction of least curvature, and the last the uncurved entries.
_TO_START, _TO_ORIGIN, _LEAST_CURVED, _UNCURVED = range(4)
# Each ray's kind and length, and whether its slopes are profiled. The others look only for a
# descent that is too gentle to have curvature, as that of x³ at 0 is.
_RAYS = (
    (_TO_START, -1.0, False),
    (_TO_ORIGIN, -1.0, False),
    (_TO_START, 1.0, True),
    (_TO_ORIGIN, 1.0, True),
    *((_LEAST_CURVED, length, abs(length) > 1) for length in (4.0, -4.0, 0.1, -0.1)),
    *((_UNCURVED, length, False) for length in (1.0, -1.0)),
)
_LEVELS = 4  # of the slope: the plateau's edge, and three rises
_RISES = (4, 30)  # the factor between levels, as large as the ray allows: the edge is jagged
_JAGGED = 16  # eps of the slope at a ray's end: less may be what is left of cancelling terms
_NEARLY_ZERO = 1e-4  # of the start's value
_NAMED = 0.05  # of the largest share in a direction: smaller entries are not named


class _Profile(NamedTuple):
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


class _Scan(NamedTuple):
    ray: jax.Array
    status: jax.Array
    diverging: Vector
    evaluations: jax.Array


def _is_underflowing(run: Run) -> jax.Array:
    return run.size * run.size * run.size < safe_range(run.start)[0]


def _suspects(run: Run) -> Vector:
    """The entries that may have diverged."""
    return (run.scale.flattened | _is_underflowing(run)) & run.free & (abs(run.point.x) > 0)


def _wanted(run: Run) -> jax.Array:
    """For each kind of ray, whether it could change the status."""
    converged, stalled = (run.status == int(s) for s in (Status.CONVERGED, Status.STALLED))
    doubtful = stalled | run.probe.flat | ~jnp.all(run.sides.rising & run.sides.parabolic)
    # Where Newton's method has converged on a parabola, a fall in curvature is no cause for doubt.
    unsettled = run.scale.uncurved | run.correction.unconverged | stalled | _is_underflowing(run)
    back = (_suspects(run) & unsettled).any() | ~jnp.all(run.sides.parabolic)
    kinds = [
        back & (abs(run.start) > 0).any(),
        back,
        doubtful,
        (run.scale.uncurved & run.free).any(),
    ]
    # A solve may also reach `max_steps` on an exponential tail, with its value near 0.
    on_tail = (run.status == int(Status.MAX_STEPS)) & _suspects(run).any()
    on_tail &= jnp.abs(run.point.value) < _NEARLY_ZERO * run.start_value
    return (jnp.stack(kinds) & (converged | stalled)).at[_TO_ORIGIN].max(on_tail)


def is_needed(run: Run) -> jax.Array:
    return jnp.any(_wanted(run)) | (run.status == int(Status.NO_MINIMIZER))


def examine(task: Task, run: Run) -> tuple[Run, Vector]:
    """Returns the run with its final status, and marks the entries that diverge."""
    x, scale, d, wanted = run.point.x, run.scale, run.scale.d, _wanted(run)
    size, suspects = extent(run.size, run.point.value), _suspects(run)
    # With none flattened, an entry may have begun far out: one that still moves, or is tiny in u.
    unseen = (abs(x) > 0) & (abs(x / scale.own) < task.problem.eps * run.size)
    suspects |= (run.correction.unconverged | unseen) & ~suspects.any()
    locally_quadratic = (run.status == int(Status.CONVERGED)) & jnp.all(run.sides.parabolic)
    shares = abs(scale.weighted(run.probe.direction))
    kinds, lengths, measured = zip(*_RAYS, strict=True)

    def look(last: _Scan) -> _Scan:
        kind = jnp.asarray(kinds, jnp.int32)[last.ray]
        ray = where(suspects, choose(kind == _TO_START, run.start - x, -x) / d, 0)
        ray = choose(kind == _LEAST_CURVED, run.probe.direction * size, ray)
        ray = choose(
            kind == _UNCURVED, where(scale.uncurved, scale.unweighted(d.random(-2)) * size, 0), ray
        )
        length = jnp.asarray(lengths, size.dtype)[last.ray]
        ray, onward = ray * length, length < 0
        looked_at = wanted[kind] & (abs(ray) > 0).any()
        may_end = (kind != _LEAST_CURVED) | (run.probe.curvature < task.problem.eps**0.5 / 10)
        is_measured = jnp.asarray(measured)[last.ray] & may_end
        profile = _slope_profile(task, run, ray, kind == _LEAST_CURVED, looked_at, is_measured)
        first, second = profile.found[2] - profile.found[1], profile.found[3] - profile.found[2]
        resolved = (second > 8 * task.problem.eps) & (
            profile.found[1] - profile.found[0] > first * profile.rise**-0.5
        )
        # first/second is 1 on an exponential, rise^(−1/3) on x⁴, and rise^(1/2) on 1/x.
        no_minimizer = (
            resolved & (first > profile.rise**-0.25 * second) & (first < profile.rise * second)
        )
        falls = profile.falls & (kind >= _LEAST_CURVED)
        # Beyond a verified local minimum, a lower one is only another minimum.
        no_minimizer |= profile.falls & (kind < _LEAST_CURVED) & onward & ~locally_quadratic
        diverging = choose(kind == _LEAST_CURVED, shares >= _NAMED * largest(shares), suspects)
        return _Scan(
            ray=last.ray + 1,
            status=select(
                (no_minimizer, Status.NO_MINIMIZER), (falls, Status.STALLED), otherwise=last.status
            ),
            diverging=choose(no_minimizer, diverging, last.diverging),
            evaluations=last.evaluations + profile.count,
        )

    travel, zero = abs(x - run.start), jnp.zeros_like(run.steps)
    diverged = (run.status == int(Status.STALLED)) & divergence.has_diverged(
        task, run, stalled=True
    )
    status = select((diverged, Status.NO_MINIMIZER), otherwise=run.status)
    last = jax.lax.while_loop(
        lambda s: (s.ray < len(_RAYS)) & (s.status != int(Status.NO_MINIMIZER)),
        look,
        _Scan(zero, status, travel >= task.problem.eps**0.5 * largest(travel), zero),
    )
    return run._replace(
        status=last.status, evaluations=run.evaluations + last.evaluations
    ), last.diverging


def _slope_profile(
    task: Task, run: Run, ray: Vector, is_least_curved: Any, looked_at: Any, measured: Any
) -> _Profile:
    """Evaluates the end of `ray`. If the slope has risen there, finds where it meets each level."""
    problem, point, probe, d = task.problem, run.point, run.probe, run.scale.d
    bisections = 1 - round(math.log2(problem.eps))  # a step may have gone far beyond the edge
    origin, length = point.x / d + run.line.bias, run.scale.weighted(ray).norm()
    heading = ray / length
    # A computed direction is not quite the flat one, nor the point quite at the bottom.
    left = jnp.nan_to_num(run.correction.distance, posinf=0)
    slope_error = jnp.where(probe.flat, length, left) * jnp.abs(probe.curvature)
    floor = jnp.abs((point.gradient * d + run.line.bias) @ heading)
    floor += jnp.where(
        is_least_curved, slope_error + rounding.of_gradient(task, run, probe.curvature) / 16, 0
    )
    floor += (abs(heading) * d).sum() * safe_range(d)[0] / problem.eps**0.5  # clear of underflow
    reach = run.size + length
    noise = rounding.of_value(task, point.value, reach) + problem.eps * reach * reach
    negligible = (point.value > 0) & (point.value * problem.eps**-3 < jnp.abs(run.start_value))

    def bisect(profile: _Profile) -> _Profile:
        at_end = profile.count == 0
        share = jnp.where(at_end, 1, (profile.below + profile.above) / 2)
        z = origin + ray * share
        u = problem.prox(z, 1.0, d)
        found = problem.evaluate(u * d)
        slope = problem.subgradient(z, 1.0, u, found.gradient * d, d, d.filled(0)) @ heading
        slope = jnp.where(found.value < jnp.inf, slope, jnp.inf)
        lower = (found.value < point.value - noise) | (
            negligible & (found.value <= point.value / 2)
        )
        over = at_end | (slope > profile.level)
        above, steepness = (
            jnp.where(over, share, profile.above),
            jnp.where(over, slope, profile.slope),
        )
        done = ~at_end & (profile.count % bisections == 0)
        index = profile.count // bisections - 1
        rise = jnp.where(
            index == 0, jnp.clip((profile.top / steepness) ** 0.2, *_RISES), profile.rise
        )
        level = rise * jnp.where(index == 0, steepness, profile.level)
        jagged = _JAGGED * problem.eps * jnp.nan_to_num(slope, posinf=0)
        kept = jnp.where(at_end, jnp.maximum(profile.level, jagged), profile.level)
        return _Profile(
            count=profile.count + 1,
            below=jnp.where(over, profile.below, share),
            above=jnp.where(done, 1, above),
            slope=steepness,
            level=jnp.where(done, level, kept),
            rise=jnp.where(done, rise, profile.rise),
            top=jnp.where(at_end, slope, profile.top),
            found=jnp.where(done, profile.found.at[index].set(above), profile.found),
            falls=profile.falls | (at_end & lower & (slope <= floor)),
        )

    def is_open(profile: _Profile) -> jax.Array:
        high_enough = (
            measured & (profile.top > profile.level) & (profile.count <= _LEVELS * bisections)
        )
        return jnp.asarray(looked_at & ((profile.count == 0) | high_enough))

    zero, no, found = jnp.zeros_like(length), jnp.zeros((), bool), jnp.zeros(_LEVELS, length.dtype)
    first = _Profile(
        jnp.zeros_like(run.steps), zero, zero + 1, zero, _RISES[0] * floor, zero, zero, found, no
    )
    return jax.lax.while_loop(is_open, bisect, first)
