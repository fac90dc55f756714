"""Newton's correction, as the minimum of the damped quadratic model plus h."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import choose, dots, ratio
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.dense import factors, quadratic, working_set
from nesterov_optax.solve.core.dense.working_set import Part
from nesterov_optax.solve.core.problem import Linear
from nesterov_optax.solve.core.state import Correction, Model, Probe, Run, Task
from nesterov_optax.solve.core.vector import Vector

_NUDGE = 0.01  # of the last step


def _stable(model: Model) -> Model:
    """With a step size that allows for the damping, and for the error of the power method."""
    return model._replace(step_size=0.75 / (1 / model.step_size + model.damping))


def _nudge(run: Run, model: Model) -> jax.Array:
    """A random slope after an indefinite Hessian, so that no symmetry keeps it on a ridge."""
    wanted = ~model.factor.is_definite & (run.record < jnp.inf)
    return jnp.where(wanted, model.damping * run.record * (_NUDGE / len(model.slots) ** 0.5), 0)


def correct(task: Task, run: Run) -> tuple[Run, Correction]:
    model, point, d = run.model, run.point, run.scale.d
    assert model is not None
    part = Part(point.x, model.slots)
    scale = part.scale(run.scale)
    u, gradient = part.of(point.x / d), part.of(point.gradient * d)
    if task.goal is None:
        gradient += u.random(-3) * _nudge(run, model)
    problem, in_use = part.problem(task.problem), model.slots < d.size
    found = quadratic.minimum(problem, _stable(model), u, gradient, scale, in_use, ~run.was_exact)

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
        uncurved=(scale.uncurved & (abs(found.free) > 0) & u.from_flat(in_use)).any(),
    )
    least = jnp.where(spread > 0, found.curvature, jnp.inf)
    probe = Probe(part.into(nothing, direction), part.into(nothing, response), unit, least, solved)
    model = model._replace(factor=found.factor, factored=found.factored)
    return run._replace(model=model, probe=probe), correction


def preconditioned(run: Run, rough: Correction | None) -> tuple[Any, Vector, Linear]:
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
