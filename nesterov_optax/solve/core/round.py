"""One round: scale, accelerate, correct, judge. docs/minimize.md follows it."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, first_that_holds
from nesterov_optax.solve.core import (
    direct,
    iterative,
    scaling,
    search,
    stage,
    stopping,
    working_set,
)
from nesterov_optax.solve.core.krylov import flat_curvature
from nesterov_optax.solve.core.state import Correction, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.result import RUNNING, Status

_PATIENCE = 16  # idle rounds, after which a solve has stalled


def one_round(task: Task, run: Run) -> Run:
    dense, krylov = task.algebra.capacity > 0, task.algebra.krylov
    has_stages = task.rule is not None and task.algebra.capacity in (0, run.start.size)

    # Scale.
    run = direct.measure(task, run) if dense else iterative.measure(task, run)

    # Accelerate.
    if has_stages:
        run = stage.accelerate(task, run)

    # Correct. Where a Hessian is held, conjugate gradients only make up for its rounding.
    correction = None
    if dense:
        run, correction = direct.correct(task, run)
    if krylov:
        run, correction = iterative.correct(task, run, correction)
    assert correction is not None
    residual, closing = stopping.is_close(task, run, correction)
    trial = search.along(task, run, correction, closing)

    # Judge.
    after = _judged(task, run._replace(residual=residual), correction, trial, closing)
    if dense:
        after = direct.adapt(task, run, after, correction, trial, closing)
    if krylov or has_stages:
        after = stage.plan(task, after, correction, trial, closing)
    return after


def _judged(
    task: Task, run: Run, correction: Correction, trial: search.Trial, closing: jax.Array
) -> Run:
    """Takes the step, and says whether the solve is over."""
    confirmed, doubtful = stopping.confirm(task, run, correction, trial)
    converged = closing & confirmed
    point = choose(trial.accepted, trial.point, run.point)
    if task.goal is None:  # the trial was the check, which vouches for the last correction
        point = point._replace(
            x=choose(converged & ~doubtful, correction.end * run.scale.d, point.x)
        )

    fall = run.point.value - point.value
    lower = point.value < run.lowest - stopping.value_noise(point.value, None, correction.size)
    shorter = (
        (correction.distance < jnp.inf)
        & (trial.share >= 0.5)
        & (correction.length < run.record / 2)
    )
    idle = jnp.where(lower | shorter, 0, run.idle + 1)
    # A correction of conjugate gradients has counted its iterations.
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
        was_exact=trial.accepted
        & (correction.distance < jnp.inf)
        & stopping.is_undamped(task, run),
        descended=fall > stopping.ROUNDING * task.problem.eps * jnp.abs(point.value),
        record=jnp.where(shorter | lower, correction.length, run.record),
        lowest=jnp.where(lower, point.value, run.lowest),
        idle=idle,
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
    model = direct.first(task, x) if last is None else direct.resumed(last.model)
    return Run(
        status=first_that_holds(
            (~jnp.isfinite(point.value), Status.NONFINITE), otherwise=count + RUNNING
        ),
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
        concave=no,
        needs_krylov=no,
        overflowed=working_set.is_crowded(problem, point, model)
        if last is None
        else last.overflowed,
        doubtful=no,
        unsettled=x.filled(False, bool),
        probe=Probe(x.filled(0), x.filled(0), zero, infinity, no),
        model=model,
        pace=stage.first(task, x),
    )
