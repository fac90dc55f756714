"""How much of a value, a gain or a gradient can be put down to rounding, in scaled units."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import safe_range
from nesterov_optax.solve.krylov import flat_curvature
from nesterov_optax.solve.state import Run, Task
from nesterov_optax.solve.vector import where

_ROUNDING = 4  # eps: what a sum of many terms may lose, relative to their size


def of_value(task: Task, value: jax.Array, size: Any = 0.0) -> jax.Array:
    """That of the value itself, and that of squared residuals, each computed from terms of u."""
    magnitude, underflow = jnp.abs(value), 100 * safe_range(value)[0]
    terms: jax.Array = magnitude + size * jnp.sqrt(magnitude)
    return 2 * _ROUNDING * task.problem.eps * terms + underflow


def of_gain(task: Task, run: Run, length: jax.Array) -> jax.Array:
    """The decrease that rounding of the value, and of u, may predict for a step of `length`."""
    point_error = _ROUNDING * task.problem.eps * run.size
    return of_value(task, run.point.value, run.size) + _ROUNDING * point_error * length


def _term_size(task: Task, run: Run) -> jax.Array:
    """The gradient sums terms of size √f. A constant in f is no such term, hence the limit."""
    return jnp.minimum(jnp.sqrt(jnp.abs(run.point.value)), run.size / task.problem.eps**0.25)


def of_gradient(task: Task, run: Run, curvature: jax.Array) -> jax.Array:
    """The slope's rounding error along a flat direction, whose measured `curvature` is noise."""
    eps = task.problem.eps
    noise = jnp.minimum(_ROUNDING * jnp.abs(curvature), eps) * run.size
    return _ROUNDING * (eps * (_term_size(task, run) + run.correction.gradient_norm) + noise)


def of_level(task: Task, run: Run, curvature: jax.Array) -> jax.Array:
    """The most slope that a flat direction may have. Less is what makes it count as flat."""
    of_columns = flat_curvature(task.problem.eps) ** 0.5 * _term_size(task, run)
    return of_gradient(task, run, curvature) + of_columns  # type: ignore[no-any-return]


def is_residue(task: Task, run: Run, length: jax.Array) -> jax.Array:
    """Whether a length is all that rounding leaves of terms that cancel, as a centered mean is."""
    return length <= _ROUNDING**2 * task.problem.eps * jnp.sqrt(jnp.abs(run.point.value))


def cancelled_size(task: Task, run: Run) -> jax.Array:
    """The error scale for a solution that is 0 because the gradient's terms cancel: their size."""
    eps, terms = task.problem.eps, jnp.sqrt(jnp.abs(run.point.value))
    shown = jnp.minimum(terms, run.correction.gradient_norm / eps)
    return jnp.where(is_residue(task, run, run.size), terms, shown) * float(eps**0.25)


def kink_size(task: Task, run: Run) -> jax.Array:
    """The error scale for entries that have just left 0, where the slopes of f and h cancel."""
    slopes = run.scale.unweighted(where(run.free, run.h_subgradient, 0)).norm()
    return slopes * (_ROUNDING * float(task.problem.eps**0.25))
