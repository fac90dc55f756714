"""The phases that test both sides of a candidate solution, in the direction of least curvature.

Just beyond the tolerance, the objective must rise there. That fails at a saddle or an inflection,
and wherever the gradient is only rounding noise.
"""

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import DType
from nesterov_optax.solve import resolution, rounding, stopping
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Line, Phase, Run, Sides, Task, select
from nesterov_optax.solve.vector import choose

# In units of the tolerance. With three points a side, noise seldom passes for a valley.
_OFFSETS = (4.0, -4.0, 2.5, -2.5, 1.5, -1.5)
_MIN_SLOPE = 0.25  # of the slope that the curvature predicts
_NEARER = 0.7  # of a side's steepest slope: the most at its innermost point, where a parabola has ⅜


def unseen(dtype: DType) -> Sides:
    return Sides(
        jnp.ones(2, bool),
        jnp.ones(2, bool),
        jnp.full(2, -jnp.inf, dtype),
    )


def _has_low_curvature(task: Task, run: Run) -> jax.Array:
    """Whether rounding noise could pass for the probe's curvature."""
    return run.probe.curvature < task.problem.eps**0.5  # type: ignore[no-any-return]


def _test_point(line: Line, index: jax.Array) -> Line:
    length = jnp.asarray(_OFFSETS, line.length.dtype)[index % len(_OFFSETS)]
    return line._replace(length=length, tries=index)


def begin_verify(task: Task, run: Run) -> Run:
    """Sets up the line of test points."""
    limits = stopping.tolerances(task)
    noise = jnp.where(_has_low_curvature(task, run), limits.acceptable, 2 * run.residual)
    reach = jnp.maximum(limits.near, noise)
    reach *= extent(run.correction.size, run.point.value)
    step = run.probe.direction * reach
    line = run.line._replace(origin=run.point.x / run.scale.d, step=step, moved=reach)
    return run._replace(
        line=_test_point(line, jnp.zeros_like(run.steps)),
        sides=unseen(reach.dtype),
        phase=select(otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.VERIFY),
    )


def verify(task: Task, run: Run) -> Run:
    """Judges one point of the line. After the last, it says whether the solve has converged."""
    trial, line, probe = run.trial, run.line, run.probe
    correction, sides = run.correction, run.sides
    distance = jnp.abs(line.length) * line.moved
    predicted = probe.curvature * distance * distance
    rise = trial.point.value - run.point.value
    noise = rounding.of_value(task, run.point.value, run.size)
    parabolic = jnp.abs(trial.slope - predicted) < _MIN_SLOPE * jnp.abs(predicted)
    lower = (trial.slope < 0) & ((rise < -noise) | (parabolic & (rise <= noise)))

    # A gradient that saturates, as Huber's does, need only exceed the one that is left here.
    left = jnp.maximum(correction.distance, task.problem.eps * run.size)
    min_slope = probe.curvature * distance * jnp.minimum(_MIN_SLOPE * distance, left / _MIN_SLOPE)
    blocked = jnp.isinf(probe.curvature) | jnp.isinf(trial.point.value)
    rising = blocked | (trial.slope >= min_slope)
    # Only on a parabola is it certain that rounding, and not a change of curvature, held Newton up.
    needs_parabola = correction.size > run.size
    sound = probe.flat | blocked | ((trial.slope >= -min_slope) & (parabolic | ~needs_parabola))
    side, outward = jnp.array([1, -1], distance.dtype) * line.length > 0, trial.slope / distance
    # At low curvature, where noise could pass, the slope must also grow with the distance.
    low_curvature = _has_low_curvature(task, run)
    innermost = jnp.abs(line.length) == _OFFSETS[-2]
    steepening = (
        ~side | (outward <= _NEARER * sides.greatest) | blocked | ~low_curvature | ~innermost
    )
    sides = Sides(
        rising=sides.rising & (rising | ~side) & steepening,
        parabolic=sides.parabolic & (parabolic | blocked | ~side),
        greatest=jnp.maximum(sides.greatest, jnp.where(side, outward, -jnp.inf)),
    )
    tilted = jnp.any(sides.greatest < -rounding.of_level(task, run, jnp.zeros_like(noise)))

    # One rising side is enough at a plateau's edge, but at low curvature it must be parabolic.
    rises = jnp.all(sides.rising) | jnp.any(sides.rising & (sides.parabolic | ~low_curvature))
    last = line.tries == len(_OFFSETS) - 1
    passed = last & ~lower & sound & jnp.where(probe.flat, ~tilted, rises)
    passed &= run.point.value <= run.start_value + noise + task.problem.eps * run.size * run.size
    spurious = passed & resolution.fits_rounding(run) if task.rounded else False
    return run._replace(
        point=choose(lower, trial.point, run.point),
        line=_test_point(line, line.tries + 1),
        sides=sides,
        stage=run.stage._replace(stale=run.stage.stale | lower),
        status=select((spurious, Status.STALLED), (passed, Status.CONVERGED), otherwise=run.status),
        phase=select(
            (passed, Phase.DONE),
            (last | lower | ~sound, Phase.NEXT_ROUND),
            otherwise=Phase.EVALUATE,
        ),
    )
