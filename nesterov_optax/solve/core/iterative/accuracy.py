"""How far conjugate gradients go: for a correction, and for the probe."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax.solve.core import krylov, stopping
from nesterov_optax.solve.core.krylov import Accuracy
from nesterov_optax.solve.core.state import Run, Task

_FORCING = 0.1  # of the gradient: the most that a correction leaves unsolved
_UNSOLVED = 0.25  # of the correction: the most that ‖r‖/λ adds to it, once λ is known
_MARGIN = 16  # how far below its target the last correction takes the residual
LEAST_BUDGET = 64  # products, enough to finish a small system
OF_PROBE = Accuracy(5e-3)  # its last residual is about the chance that it misses a direction


def wants_probe(task: Task, run: Run) -> Any:
    """Near the end, and in a solve that is stalling, whose diagnosis will need it."""
    near = ~(run.length > task.problem.eps**0.3 * run.size) | (run.residual == 0)
    if task.goal is not None:
        return task.goal.strict & ~run.probe.valid
    return ~run.probe.valid & (near | (run.idle > 1))


def probe_budget(task: Task, run: Run) -> jax.Array:
    """For a goal, it need only find an isolated eigenvalue."""
    if task.goal is None:
        return task.max_steps + LEAST_BUDGET  # type: ignore[no-any-return]
    return jnp.maximum((task.max_steps - run.steps) // 12, LEAST_BUDGET)


def least_curvature(task: Task, run: Run) -> jax.Array:
    """λ: that of the probe or, if that is unknown or flat, the least along which it has moved."""
    probe = run.probe
    known = probe.valid & (probe.curvature > 0)
    least = jnp.where(known, probe.curvature, run.pace.curvature)
    if task.goal is not None:
        least = jnp.where(known & (probe.unit > 0), least, jnp.minimum(least, task.goal.curvature))
    return jnp.minimum(least, 1)


def level(task: Task, run: Run, size: jax.Array, slope: jax.Array, noise: jax.Array) -> jax.Array:
    """The most slope that a flat direction may have. Its measured curvature is `noise`."""
    eps = task.problem.eps
    # The gradient sums terms of size √f. A constant in f is no such term, hence the limit.
    terms = jnp.minimum(jnp.sqrt(jnp.abs(run.point.value)), size / eps**0.25)
    rounding = eps * (terms + slope) + jnp.minimum(4 * jnp.abs(noise), eps) * size
    return 4 * rounding + krylov.flat_curvature(eps) ** 0.5 * terms  # type: ignore[no-any-return]


def of_correction(task: Task, run: Run, size: jax.Array, slope: jax.Array) -> Accuracy:
    eps, pace, least = task.problem.eps, run.pace, least_curvature(task, run)
    # Eisenstat and Walker's forcing term: solve as well as the last model predicted this gradient.
    error = jnp.nan_to_num(jnp.abs(slope - pace.unsolved) / pace.target, nan=_FORCING)
    forcing = jnp.clip(error, eps**0.5, _FORCING) * slope
    if task.goal is not None:
        enough = jnp.sqrt(stopping.negligible(task, run, size) * least) / 2
        return Accuracy(jnp.maximum(enough, 8 * eps * slope), forcing, jnp.full_like(size, 1 / eps))
    enough = least * jnp.maximum(stopping.target(task, run) / _MARGIN, eps) * size
    singular = run.probe.valid & (run.probe.curvature == 0)
    enough = jnp.maximum(enough, jnp.where(singular, level(task, run, size, slope, 0 * size), 0))
    enough = jnp.where(run.probe.valid, enough, jnp.minimum(enough, _FORCING * slope))
    return Accuracy(jnp.maximum(enough, 8 * eps * slope), forcing, _UNSOLVED * least)
