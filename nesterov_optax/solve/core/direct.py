"""Newton's correction from a Hessian that is held, damped as Levenberg and Marquardt do."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.vectors import choose, dots, first_that_holds, ratio
from nesterov_optax.solve.core import factors, scaling, search, stopping, working_set
from nesterov_optax.solve.core import model as quadratic
from nesterov_optax.solve.core.problem import Linear, Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.search import Trial
from nesterov_optax.solve.core.state import Correction, Model, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector, each, maximum, minimum, where
from nesterov_optax.solve.core.working_set import Part

_MISPREDICTED = 0.03  # of the gradient's change: a Hessian that misses it by more is measured again
_POWER_STEPS = 8  # they find the largest curvature to within a quarter
_DEFINITE = 1.01  # no entry of a definite matrix with a diagonal of 1 exceeds this, even rounded
_FIRST_DAMPING = 3  # a quarter of Newton's step, which keeps a curve fit near its start
_STUCK = 8  # idle rounds, after which conjugate gradients take over


def first(task: Task, x: Vector) -> Model | None:
    n, count = task.algebra.capacity, jnp.zeros((), jnp.int32)
    if not n:
        return None
    one, empty = jnp.ones((), x.dtype), jnp.zeros((n, n), x.dtype)
    slots = jnp.arange(n, dtype=jnp.int32) + (0 if n == x.size else x.size)
    return Model(
        slots,
        empty,
        count == 0,
        one,
        one * _FIRST_DAMPING,
        factors.none(n, x.dtype),
        jnp.zeros(n + 1, x.dtype),
        count,
        count,
    )


def resumed(model: Model | None) -> Model | None:
    return model and model._replace(
        rejections=0 * model.rejections, refutations=0 * model.rejections
    )


def measure(task: Task, run: Run) -> Run:
    """Brings the Hessian up to date if it needs that, and takes the scale from it."""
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

        def power(_: int, v: jax.Array) -> jax.Array:
            return hessian @ v / jnp.maximum(jnp.linalg.norm(v), 1)

        top = jax.lax.fori_loop(0, _POWER_STEPS, power, scale.d.random(0).flat)
        largest = jnp.maximum(jnp.linalg.norm(top), 1) if problem.operator else model.step_size
        model = model._replace(
            slots=slots,
            hessian=hessian,
            stale=known < 0,
            step_size=1 / largest,
            factored=0 * model.factored,
        )
        return model, part.into_scale(old, scale), spent + products

    wanted = model.stale if members is None else model.stale | members.is_lacking
    (model, scale, spent), _ = run_if(wanted, update, (model, run.scale, run.evaluations))
    return run._replace(model=model, scale=scale, evaluations=spent)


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


def _stable(model: Model) -> Model:
    """With a step size that allows for the damping, and for the error of the power method."""
    return model._replace(step_size=0.75 / (1 / model.step_size + model.damping))


def correct(task: Task, run: Run) -> tuple[Run, Correction]:
    model, point, d = run.model, run.point, run.scale.d
    assert model is not None
    part = Part(point.x, model.slots)
    scale = part.scale(run.scale)
    u, gradient = part.of(point.x / d), part.of(point.gradient * d)
    found = quadratic.minimum(
        part.problem(task.problem),
        _stable(model),
        u,
        gradient,
        scale,
        model.slots < d.size,
        ~run.was_exact,
    )

    step, weighted = found.step, scale.weighted(found.step)
    magnitudes = part.of(stopping.magnitudes(point.x, run.start)) / scale.own
    along = scale.weighted(found.probe)
    curvature, squared, size, spread = dots(
        (step, quadratic.product(model, step)),
        (weighted, weighted),
        (magnitudes, magnitudes),
        (along, along),
    )
    definite = found.factor.is_definite & (squared < jnp.inf)
    # Where damping barely outweighs negative curvature, the step is all along that curvature.
    definite &= curvature >= -model.damping * squared / 2
    unit, slope = ratio(1.0, jnp.sqrt(spread), 0.0), -(curvature + model.damping * squared)
    direction = found.probe * unit
    response = quadratic.product(model, direction)
    solved = found.solved & definite & working_set.is_complete(task.problem, point, model)
    nothing, length = d.filled(0), jnp.where(definite, jnp.sqrt(squared), jnp.inf)
    correction = Correction(
        end=part.into(point.x / d, choose(definite, found.end, u)),
        step=part.into(nothing, choose(definite, step, u.filled(0))),
        subgradient=part.into(-point.gradient * d, choose(definite, found.subgradient, -gradient)),
        slope=slope,
        curvature=jnp.where(definite, curvature, -1),
        size=jnp.sqrt(size),
        length=length,
        distance=jnp.where(solved, length, jnp.inf),
        gain=jnp.where(solved, jnp.abs(slope), jnp.inf),
        unscaled=(scale.uncurved & (abs(found.free) > 0) & part.of(~(nothing > 0), False)).any(),
    )
    least = jnp.where(spread > 0, found.curvature, jnp.inf)
    probe = Probe(part.into(nothing, direction), part.into(nothing, response), unit, least, solved)
    model = model._replace(factor=found.factor, factored=found.factored)
    return run._replace(model=model, probe=probe), correction


def lead(run: Run, rough: Correction | None) -> tuple[Any, Vector, Linear]:
    """For conjugate gradients: the prox's step, where to linearize it, and a preconditioner."""
    scale, model = run.scale, run.model
    if rough is None or model is None:
        return 1.0, run.point.x / scale.d - run.point.gradient * scale.d, lambda r: r

    part = Part(rough.step, model.slots)

    def precondition(r: Vector) -> Vector:
        local = part.of(scale.weighted(r))
        solved = part.into(r, local.from_flat(factors.solve(model.factor, local.flat)))
        return choose(rough.length < jnp.inf, scale.weighted(solved), r)

    t = _stable(model).step_size
    return t, rough.end + rough.subgradient * t, precondition


def adapt(
    task: Task, before: Run, run: Run, correction: Correction, trial: Trial, closing: jax.Array
) -> Run:
    """Sets the damping by how well the model did, and says whether the Hessian still serves."""
    model, d, floor = run.model, run.scale.d, stopping.least_damping(task)
    assert model is not None
    part = Part(d, model.slots)
    step = part.of((trial.point.x - before.point.x) / d)
    predicted = quadratic.product(model, step)
    miss = part.of((trial.point.gradient - before.point.gradient) * d) - predicted
    missed, change = dots((miss, miss), (predicted, predicted))
    lost = jnp.where(stopping.is_near(correction) | run.needs_krylov, 0, trial.lost)
    rejected = ~closing & ~(
        trial.accepted & (correction.length < jnp.inf) | (trial.accepted & run.needs_krylov)
    )
    refuted = closing & (run.status < 0)
    factor = first_that_holds(
        (refuted | (run.idle == _STUCK), 0.0),
        (closing, 1.0),
        (rejected, jnp.exp2(model.rejections.astype(d.dtype) + 1)),
        (trial.share < 0.5, 2.0),
        (lost > search.MOST_LOST, 2.0),
        (lost > 0.25, 1.0),
        otherwise=jnp.clip(jnp.nan_to_num(jnp.abs(lost)), 1e-3, 0.25),
    )
    damping = jnp.maximum(model.damping * factor, floor)

    noise = stopping.ROUNDING * task.problem.eps * correction.size
    mispredicted = ~(jnp.sqrt(missed) <= _MISPREDICTED * jnp.sqrt(change) + 16 * noise)
    # A second failure of the check is not put down to an old Hessian or to damping.
    is_singular = stopping.is_undamped(task, before) & ~stopping.is_resolved(task, before)
    refutations = model.refutations + jnp.where(refuted, 1 + is_singular.astype(jnp.int32), 0)
    refutations = jnp.where(stopping.is_near(correction) | closing, refutations, 0)
    # Without damping, steps that do not shrink have met less curvature than the Hessian resolves.
    slow = trial.accepted & (model.damping <= floor) & (correction.length > before.length / 2)
    slow &= (correction.distance < jnp.inf) & (task.goal is None)
    needed = run.needs_krylov | slow | (refutations > 1) | (run.idle == _STUCK)
    is_suspect = (refuted & ~is_singular) | (rejected & (model.rejections == 0))
    stale = jnp.where(trial.accepted, mispredicted, is_suspect)
    model = model._replace(
        stale=stale,
        damping=damping,
        rejections=jnp.where(rejected, model.rejections + 1, 0),
        refutations=refutations,
    )
    return run._replace(
        model=model,
        needs_krylov=needed & (damping <= floor),
        overflowed=run.overflowed | working_set.is_full(task.problem, run.point, model),
    )
