"""The result of a solve, with its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.vectors import first_that_holds
from nesterov_optax.solve.derivatives import implicit, sensitivity
from nesterov_optax.solve.job import Job, Outcome
from nesterov_optax.solve.result import RUNNING, Result, Status
from nesterov_optax.solve.terms.envelope import Smoothed, augmented, true_value


def result_of(job: Job, outcome: Outcome) -> Result:
    x, scale, smoothings, *_ = jax.lax.stop_gradient(outcome)
    task, layout = job.task, job.task.problem.layout
    largest = min(job.reported.largest, float(np.finfo(x.dtype).max))
    status = first_that_holds(
        (outcome.status == RUNNING, Status.STALLED),  # as on a path without a largest strength
        ((abs(x) > largest).any(), Status.NO_MINIMIZER),
        otherwise=outcome.status,
    )
    moving = held = task.problem
    if job.terms:
        at = sensitivity.Saddle(task.problem, job.terms, x, scale, smoothings, job.throw)
        smoothings = sensitivity.settled(at)
        moving = augmented(task.problem, job.terms, smoothings)
        held = augmented(task.problem, job.terms, sensitivity.held(at))
    params = layout.unpack(implicit.solution(moving, x, scale))
    pushed = implicit.pushed(held, x, scale)
    value = held.objective(layout.unpack(pushed))[0]
    value += jnp.asarray(held.prepared(x).penalty(pushed), value.dtype)
    aux = task.problem.objective(params)[1]
    if job.terms:
        # The augmented Lagrangian has the value's derivatives, but is not quite the value.
        exact = true_value(task.problem.prepared(x), job.terms, x)
        value = jax.lax.stop_gradient(exact).astype(value.dtype) + _zero_with_slope_of(value)
    smoothed = [Smoothed(t.operator, s) for t, s in zip(job.terms, smoothings, strict=True)]
    return Result(
        params=params,
        value=value,
        aux=aux,
        residual=outcome.residual,
        steps=outcome.steps,
        evaluations=outcome.evaluations + (1 if aux is None else 2),
        status=status,
        converged=status == int(Status.CONVERGED),
        multipliers=tuple(
            h.scaled(h.gradient(h.scaled(term.image(params))))
            for h, term in zip(smoothed, job.terms, strict=True)
        ),
    )


def _zero_with_slope_of(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(value), value - jax.lax.stop_gradient(value), 0)
