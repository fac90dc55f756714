"""Measures the Hessian that is held, and takes the scale from it."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.tracing import run_if
from nesterov_optax.solve.core import scaling
from nesterov_optax.solve.core.dense import damping, factors, working_set
from nesterov_optax.solve.core.dense.working_set import Part
from nesterov_optax.solve.core.problem import Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.state import Model, Run, Task
from nesterov_optax.solve.core.vector import Vector, each, maximum, minimum, where

_POWER_STEPS = 8  # they find the largest curvature to within a quarter
_DEFINITE = 1.01  # no entry of a definite matrix with a diagonal of 1 exceeds this, even rounded


def first(task: Task, x: Vector, last: Run | None) -> Model | None:
    """That of `last`, or one that is still to be measured."""
    n, zero = task.algebra.capacity, jnp.zeros((), jnp.int32)
    if last is not None:
        return last.model and last.model._replace(rejections=zero, refutations=zero)
    if not n:
        return None
    return Model(
        slots=jnp.arange(n, dtype=jnp.int32) + (0 if n == x.size else x.size),
        hessian=jnp.zeros((n, n), x.dtype),
        stale=jnp.ones((), bool),
        step_size=jnp.ones((), x.dtype),
        damping=jnp.full((), damping.FIRST, x.dtype),
        factor=factors.none(n, x.dtype),
        factored=jnp.zeros(n + 1, x.dtype),
        rejections=zero,
        refutations=zero,
    )


def rescale(task: Task, run: Run) -> Run:
    """Measures the Hessian if it is stale, or lacks an entry that has become free."""
    problem, x, model = task.problem, run.point.x, run.model
    assert model is not None
    members = working_set.review(problem, run.point, model)

    def update(carry: tuple[Model, Scale, jax.Array]) -> tuple[Model, Scale, jax.Array]:
        model, old, spent = carry
        slots, hessian, known, count = working_set.renewed(members, model)
        part = Part(x, slots)
        hessian, products = _columns(task, run, part, hessian, known, count)
        before = part.scale(old)
        scale = _scale(part.problem(problem), part.point(run.point), before, hessian)
        change = (scale.d / before.d).flat
        hessian = hessian * change * change[:, None]
        model = model._replace(
            slots=slots,
            hessian=hessian,
            stale=jnp.zeros((), bool),
            step_size=_step_size(hessian, scale.d) if problem.operator else model.step_size,
            factored=jnp.zeros_like(model.factored),
        )
        return model, part.into_scale(old, scale), spent + products

    wanted = model.stale if members is None else model.stale | members.is_lacking
    (model, scale, spent), _ = run_if(wanted, update, (model, run.scale, run.evaluations))
    return run._replace(model=model, scale=scale, evaluations=spent)


def _step_size(hessian: jax.Array, like: Vector) -> jax.Array:
    """The inverse of the largest curvature, by the power method."""

    def power(_: int, v: jax.Array) -> Any:
        return hessian @ v / jnp.maximum(jnp.linalg.norm(v), 1)

    top = jax.lax.fori_loop(0, _POWER_STEPS, power, like.random(0).flat)
    return 1 / jnp.maximum(jnp.linalg.norm(top), 1)


def _scale(problem: Problem, point: Point, old: Scale, hessian: jax.Array) -> Scale:
    """The diagonal sets it, unless the Hessian is plainly indefinite."""
    d = old.d
    diagonal = d.from_flat(jnp.diagonal(hessian))
    gains, uncurved = scaling.balanced(problem, point, d, abs(diagonal))
    rows = d.from_flat(jnp.max(jnp.abs(hessian) * gains.flat, axis=1)) * gains
    # Curvature then says little of how far a step may go, so damping also limits relative changes.
    u = abs(point.x / d)
    is_indefinite = ((rows > _DEFINITE) | (diagonal < 0)).any()
    own = where((u > 0) & is_indefinite, u / jnp.sqrt(jnp.abs(point.value)), jnp.inf)
    limited = minimum(gains / each(jnp.sqrt, maximum(rows, 1)), own)
    limited_rows = d.from_flat(jnp.max(jnp.abs(hessian) * limited.flat, axis=1)) * limited
    uncurved = where(own < jnp.inf, limited_rows < problem.eps**2, uncurved & ~(rows > 0))
    return old.renewed(problem, each(scaling.power_of_two, d * limited), uncurved)


def _columns(
    task: Task, run: Run, part: Part, hessian: jax.Array, known: Any, count: Any
) -> tuple[jax.Array, Any]:
    """Fills in the slots from `known` to `count`, by batches of products, and counts those."""
    problem, x, n = task.problem, run.point.x, len(hessian)
    batch = min(n if part.is_whole else working_set.BATCH, problem.batch_limit)
    product = problem.hessian(x, run.scale.d)

    def row(slot: jax.Array) -> jax.Array:
        return part.of(product(x.from_flat(jax.nn.one_hot(slot, x.size, dtype=x.dtype)))).flat

    def rows(slots: jax.Array) -> jax.Array:
        return jax.vmap(row)(slots) if batch > 1 else row(slots[0])[None]

    def add(index: jax.Array, hessian: jax.Array) -> jax.Array:
        first = known + index * batch
        new = rows(jax.lax.dynamic_slice_in_dim(part.slots, first, batch))
        return jax.lax.dynamic_update_slice_in_dim(hessian, new, first, 0)

    batches = (count - known + batch - 1) // batch
    if part.is_whole and batch == n:
        hessian = rows(part.slots)
    else:
        hessian = jax.lax.fori_loop(0 * batches, batches, add, hessian)
    # An entry that stays put may have no second derivative, as x^1.5 has none at 0.
    below = jnp.tri(n, dtype=bool)
    hessian, used = jnp.where(below, hessian, hessian.T), part.slots < x.size
    return jnp.where(jnp.isfinite(hessian) & used & used[:, None], hessian, 0), batches * batch + 1
