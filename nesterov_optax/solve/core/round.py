"""One round: scale, accelerate, correct, judge. docs/minimize.md follows it."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, first_that_holds
from nesterov_optax.solve.core import scaling, stopping
from nesterov_optax.solve.core.dense import correction as dense
from nesterov_optax.solve.core.dense import damping, hessian, working_set
from nesterov_optax.solve.core.iterative import correction as iterative
from nesterov_optax.solve.core.iterative import stage
from nesterov_optax.solve.core.krylov import flat_curvature
from nesterov_optax.solve.core.state import Correction, Probe, Run, Task, Trial
from nesterov_optax.solve.core.trial import attempt
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.result import RUNNING, Status

_PATIENCE = 16  # idle rounds, after which a solve has stalled


def one_round(task: Task, run: Run) -> Run:
    holds_hessian, has_krylov = task.algebra.capacity > 0, task.algebra.krylov

    # Scale.
    run = hessian.rescale(task, run) if holds_hessian else iterative.rescale(task, run)

    # Accelerate.
    if task.has_stages:
        run = stage.accelerate(task, run)

    # Correct. Where a Hessian is held, conjugate gradients only make up for its rounding.
    correction = None
    if holds_hessian:
        run, correction = dense.correct(task, run)
    if has_krylov:
        run, correction = iterative.correct(task, run, correction)
    assert correction is not None
    residual, closing = stopping.is_close(task, run, correction)
    trial = attempt(task, run, correction, closing)

    # Judge, and set up the next round.
    after = _judged(task, run._replace(residual=residual), correction, trial, closing)
    if holds_hessian:
        after = damping.adapt(task, run, after, correction, trial, closing)
    if has_krylov or task.has_stages:
        after = stage.plan(task, after, correction, trial, closing)
    return after


def _judged(task: Task, run: Run, correction: Correction, trial: Trial, closing: jax.Array) -> Run:
    """Takes the step, and says whether the solve is over."""
    confirmed, doubtful = stopping.confirm(task, run, correction, trial)
    converged = closing & confirmed
    point = choose(trial.accepted, trial.point, run.point)
    if task.goal is None:  # the trial was the check, which vouches for the last correction
        end = correction.end * run.scale.d
        point = point._replace(x=choose(converged & ~doubtful, end, point.x))

    fall = run.point.value - point.value
    lower = point.value < run.lowest - stopping.value_noise(point.value, None, correction.size)
    is_solved = correction.distance < jnp.inf
    shorter = is_solved & (trial.share >= 0.5) & (correction.length < run.record / 2)
    idle = jnp.where(lower | shorter, 0, run.idle + 1)
    steps = run.steps + (~closing & (run.steps < task.max_steps)).astype(jnp.int32)
    run = run._replace(point=point, size=correction.size)
    status = first_that_holds(
        (stopping.has_diverged(point, run, flat_curvature(task.problem.eps)), Status.NO_MINIMIZER),
        (converged, Status.CONVERGED),
        (idle > _PATIENCE, Status.STALLED),
        ((run.steps >= task.max_steps) & ~closing, Status.MAX_STEPS),
        otherwise=run.status,
    )
    unsettled, is_suspicious = stopping.unsettled(run, correction)
    return run._replace(
        status=status,
        steps=steps,
        evaluations=run.evaluations + trial.evaluations,
        length=jnp.where(trial.accepted, correction.length, jnp.inf),
        was_exact=trial.accepted & is_solved & stopping.is_undamped(task, run),
        descended=fall > stopping.ROUNDING * task.problem.eps * jnp.abs(point.value),
        record=jnp.where(shorter | lower, correction.length, run.record),
        lowest=jnp.where(lower, point.value, run.lowest),
        idle=idle,
        was_refuted=run.was_refuted | (closing & ~confirmed),
        concave=run.concave | (correction.curvature < 0),
        doubtful=doubtful | ~converged | is_suspicious,
        unsettled=unsettled,
    )


def start(task: Task, x: Vector, last: Run | None = None, units: Vector | None = None) -> Run:
    """A run at the projection of `x`. It keeps what `last` has learned of a problem like this."""
    problem = task.problem
    scale = scaling.guessed(problem, units or x.filled(1)) if last is None else last.scale
    point = problem.evaluate(problem.prox(x / scale.d, 0.0, scale.d) * scale.d)
    zero, infinity = (jnp.full((), value, x.dtype) for value in (0, jnp.inf))
    count, no = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
    model = hessian.first(task, x, last)
    overflowed = working_set.is_crowded(problem, point, model) if last is None else last.overflowed
    return Run(
        status=jnp.where(jnp.isfinite(point.value), count + RUNNING, int(Status.NONFINITE)),
        steps=count,
        evaluations=count + 1,
        start=point.x,
        start_value=point.value,
        point=point,
        scale=scale,
        size=zero,
        length=infinity,
        was_exact=no,
        descended=no,
        residual=infinity,
        record=infinity,
        lowest=point.value,
        idle=count,
        was_refuted=no,
        concave=no,
        needs_krylov=no,
        overflowed=overflowed,
        doubtful=no,
        unsettled=x.filled(False, bool),
        probe=Probe(x.filled(0), x.filled(0), zero, infinity, no),
        model=model,
        pace=stage.first(task, x),
    )
