"""The phases that try points: the line search, and the look around a would-be answer."""

import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, ratio
from nesterov_optax.solve import acceleration, stopping
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Phase, Run, Task, Trial, select
from nesterov_optax.solve.vector import choose

_BACKTRACKS = 6
_STEEP = 0.25  # of the first slope: with this much left after a whole step, a longer one is tried
_TRUSTED = 0.1  # of a correction: after a shorter step, the method takes over again
_RESCALE = 1.0  # of ‖u‖: the way after which the scale is checked, or a twentieth before the probe
# Where the verification looks, in units of the tolerance. Three points a side make it unlikely that
# rounding noise passes for the walls of a valley.
_LOOKS = (4.0, -4.0, 2.5, -2.5, 1.5, -1.5)
_WALL = 0.25  # of the slope that the curvature predicts


def evaluate(task: Task, run: Run) -> Run:
    """The one place for all single evaluations, so that the objective is compiled once for them."""
    problem, line, scale, d = task.problem, run.line, run.scale, run.scale.d
    z = line.origin + line.direction * line.length
    step = jnp.where(run.then == int(Phase.SEARCH), line.length, 1)
    u = problem.prox(z, step, d)
    point = problem.evaluate(choose(run.then == int(Phase.WEIGH), run.stretch.best, u * d))
    chord = u - run.point.x / d
    weighted, subgradient = scale.weighted(chord), problem.subgradient(z, step, u, point.gradient * d, d)
    squared, slope, first = dots(
        (weighted, weighted), (subgradient, chord), (line.subgradient, chord)
    )
    return run._replace(
        phase=run.then,
        evaluations=run.evaluations + 1,
        trial=Trial(point, jnp.sqrt(squared), slope, first),
    )


def search(task: Task, run: Run) -> Run:
    """Backtracks along Newton's correction, or doubles it while the objective keeps falling."""
    trial, line, correction = run.trial, run.line, run.correction
    rise = trial.point.value - run.point.value
    rounding = stopping.value_rounding(task, run.point.value, run.size)
    lower = rise < -rounding
    # Where values drown in rounding, the slopes at both ends judge, as in Hager and Zhang's search.
    drowned = rise <= rounding + task.problem.eps * run.size * run.size
    downhill = drowned & (trial.first_slope + trial.slope < 0)
    extending = line.moved > 0
    trusted = correction.small & correction.drowned
    accepted = jnp.where(
        extending,
        (rise < 0) & (trial.slope <= 0),
        lower | downhill | (trusted & drowned),
    )
    steep = extending | (trial.slope < _STEEP * trial.first_slope)
    extend = accepted & lower & steep & (line.length >= 1) & ~correction.small
    extend &= (trial.point.value > -jnp.inf) & (trial.chord > 0)
    retry = ~accepted & ~extending & (line.tries < _BACKTRACKS) & ~trusted
    # The minimum of the parabola through both values, with the first slope.
    share = ratio(-trial.first_slope, 2 * (rise - trial.first_slope), 0.5)
    factor = jnp.where(extend, 2, jnp.clip(jnp.nan_to_num(share), 0.1, 0.5))

    moved = jnp.where(accepted, line.length, line.moved)
    rescale = correction.travelled * moved > jnp.where(run.probe.wanted, _RESCALE / 20, _RESCALE)
    run = run._replace(
        point=choose(accepted, trial.point, run.point),
        line=line._replace(length=line.length * factor, tries=line.tries + 1, moved=moved),
        stretch=run.stretch._replace(stale=run.stretch.stale | accepted),
        phase=select(
            (extend | retry, Phase.EVALUATE),
            (correction.final, Phase.SURVEY),
            (rescale, Phase.SCALE),
            (trusted | (moved >= _TRUSTED), Phase.PREPARE),
            otherwise=Phase.NEXT_ROUND,
        ),
    )
    return acceleration.recorded(task, run)


def survey(task: Task, run: Run) -> Run:
    """Lays the line of the verification, along the softest direction."""
    d, line = run.scale.d, run.line
    reach = stopping.tolerances(task).near * extent(run.correction.size, run.point.value)
    line = line._replace(
        origin=run.point.x / d - run.point.gradient * d,
        direction=run.scale.unweighted(run.probe.direction) * reach,
        length=jnp.full_like(reach, _LOOKS[0]),
        tries=jnp.zeros_like(line.tries),
        moved=reach,
    )
    probe = run.probe._replace(rising=jnp.ones(2, bool), sound=jnp.ones((), bool))
    return run._replace(
        line=line,
        probe=probe,
        phase=select(otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.VERIFY),
    )


def verify(task: Task, run: Run) -> Run:
    """Just beyond the tolerance, the objective must rise along the softest direction.

    That fails at a saddle or an inflection, and where the gradient there is rounding noise.
    """
    trial, line, probe, correction = run.trial, run.line, run.probe, run.correction
    distance = jnp.abs(line.length) * line.moved
    predicted = probe.curvature * distance * distance
    rise = trial.point.value - run.point.value
    rounding = stopping.value_rounding(task, run.point.value, run.size)
    concave = probe.flat & (probe.curvature < 0) & (jnp.abs(trial.slope / predicted - 1) < _WALL)
    lower = (rise < -rounding) & (trial.slope < 0) | (concave & (rise <= rounding))

    # A gradient that saturates, as Huber's does, need only exceed the one that is left here.
    left = jnp.maximum(correction.distance, task.problem.eps * run.size)
    wall = probe.curvature * distance * jnp.minimum(_WALL * distance, left / _WALL)
    blocked = (trial.chord <= _WALL * distance) | jnp.isinf(trial.point.value)
    rising = blocked | (trial.slope >= wall)
    sound = rising | (trial.slope >= -wall) | probe.flat
    # Only on a parabola is it certain that rounding, and not a change of curvature, held Newton up.
    parabolic = blocked | probe.flat | (jnp.abs(trial.slope - predicted) <= _WALL * predicted)
    sound &= parabolic | (correction.size <= run.size)
    side = jnp.arange(2, dtype=jnp.int32) == line.tries % 2
    probe = probe._replace(rising=probe.rising & (rising | ~side), sound=probe.sound & sound)

    last = line.tries == len(_LOOKS) - 1
    passed = last & ~lower & probe.sound & (probe.flat | jnp.any(probe.rising))
    passed &= run.point.value <= run.start_value + rounding + task.problem.eps * run.size * run.size
    tries = line.tries + 1
    return run._replace(
        point=choose(lower, trial.point, run.point),
        line=line._replace(
            length=jnp.asarray(_LOOKS, distance.dtype)[tries % len(_LOOKS)], tries=tries
        ),
        probe=probe,
        stretch=run.stretch._replace(stale=run.stretch.stale | lower),
        status=select((passed, Status.CONVERGED), otherwise=run.status),
        phase=select(
            (passed, Phase.DONE),
            (last | lower | ~probe.sound, Phase.NEXT_ROUND),
            otherwise=Phase.EVALUATE,
        ),
    )
