"""Where a solve ended, and the result that is made of it, with its derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve import implicit, resolution, sensitivity
from nesterov_optax.solve.envelope import Smoothed, Smoothing, augmented, true_value
from nesterov_optax.solve.result import Result, Status
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.state import Task, select
from nesterov_optax.solve.vector import Vector


class Outcome(NamedTuple):
    x: Vector
    gradient: Vector  # of f, and of the terms' envelopes
    scale: Scale
    smoothings: tuple[Smoothing, ...]
    residual: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    diverging: Vector
    doubt: resolution.Doubt | None  # in float32


def result_of(task: Task, outcome: Outcome) -> Result:
    x, _, scale, smoothings, *_ = jax.lax.stop_gradient(outcome)
    layout, converged = task.problem.layout, outcome.status == int(Status.CONVERGED)
    if outcome.doubt is not None:
        fixed = jax.lax.stop_gradient((task, x, scale, smoothings, outcome.doubt))
        unresolved = converged & ~resolution.is_resolved(*fixed)
        converged &= ~unresolved
        outcome = outcome._replace(
            status=select((unresolved, Status.STALLED), otherwise=outcome.status),
            residual=jnp.where(unresolved, jnp.inf, outcome.residual),
        )
    moving = held = task.problem
    if task.terms:
        at = sensitivity.Saddle(task.problem, task.terms, x, scale, smoothings, task.throw)
        smoothings = sensitivity.settled(at)
        moving = augmented(task.problem, task.terms, smoothings)
        held = augmented(task.problem, task.terms, sensitivity.held(at))
    params = layout.unpack(implicit.solution(moving, x, scale))
    pushed = implicit.pushed(held, x, scale)
    value = held.objective(layout.unpack(pushed))[0]
    value += jnp.asarray(held.prepared(x).penalty(pushed), value.dtype)
    aux = task.problem.objective(params)[1]
    if task.terms:
        # The augmented Lagrangian has the value's derivatives, but is not quite the value.
        exact = true_value(task.problem.prepared(x), task.terms, x)
        value = jax.lax.stop_gradient(exact).astype(value.dtype) + _zero_with_slope_of(value)
    smoothed = [Smoothed(t.operator, s) for t, s in zip(task.terms, smoothings, strict=True)]
    return Result(
        params=params,
        value=value,
        aux=aux,
        residual=outcome.residual,
        steps=outcome.steps,
        evaluations=outcome.evaluations + (1 if aux is None else 2),
        status=outcome.status,
        converged=converged,
        multipliers=tuple(
            h.scaled(h.gradient(h.scaled(term.image(params))))
            for h, term in zip(smoothed, task.terms, strict=True)
        ),
    )


def _zero_with_slope_of(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(value), value - jax.lax.stop_gradient(value), 0)
