"""The phases that set up and solve Newton's system, for a correction or for the probe."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, ratio
from nesterov_optax.solve import divergence, krylov, newton, rounding, stopping, subproblem
from nesterov_optax.solve.acceleration import FIRST_STAGE
from nesterov_optax.solve.krylov import Goal, Outcome
from nesterov_optax.solve.problem import Linear
from nesterov_optax.solve.result import RUNNING, Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Phase, Run, Task, select
from nesterov_optax.solve.vector import Vector, choose, each, where

_FORCING = 0.1  # of the gradient: the most that a correction leaves unsolved
_UNSOLVED = 0.25  # of the correction: the most that ‖r‖/λ adds to it, once λ is known
_MARGIN = 16  # how far below its target the last correction takes the residual
_SETTLED = 0.02  # the share of the free entries that may have changed in a stage
_NARROW = 0.1  # λ·steps²: in a narrower valley, a stage of so many steps makes no progress
_CUTS = 12  # steps of one round that kinks may cut short
_LEAST_BUDGET = 64  # products, enough to finish a small system
# The probe's last residual, which is about the chance that it misses a direction. On a small system
# a tighter one costs next to nothing.
_HIDDEN = (1e-4, 5e-3)
_MISSES = 4  # corrections in a row without progress, after which the method takes over


def _system(task: Task, run: Run) -> newton.System:
    return newton.system(task.problem, run.point.x, run.h_subgradient, run.scale)


def _free_entries(free: Linear, like: Vector) -> Vector:
    return each(lambda x: x != 0, free(like.random(-1)))


def prepare(task: Task, run: Run) -> Run:
    """Measures the point, and starts a solve if the active set has settled."""
    problem, d, probing = task.problem, run.scale.d, run.probe.wanted
    run = run._replace(size=stopping.size_of(task, run))
    system, u, gradient = _system(task, run), run.point.x / d, run.point.gradient * d
    held = problem.prox(system.z, 1.0, d)
    mapping = problem.subgradient(system.z, 1.0, held, gradient, d, of_pinned=u - held)
    gradient_norm = run.scale.unweighted(mapping).norm()
    noise = run.scale.weighted(where(run.scale.uncurved, 0, d.random(-4 - run.progress.idle)))
    target = system.target(choose(probing, noise, -system.descend(mapping)))

    free, ones = _free_entries(system.free, d), d.filled(1)
    flipped, kept = where(each(jnp.not_equal, free, run.free), ones, 0), where(free, ones, 0)
    changed, free_count = dots((flipped, flipped), (kept, kept))
    settled = changed <= _SETTLED * free_count
    # With few free entries, a correction costs no more than the stage that would settle them.
    stage = run.stage.length.astype(gradient_norm.dtype)
    cheap = free_count <= stage
    # After a step that a kink cut short, the method is quicker, unless the valley is too narrow.
    narrow = run.krylov.least_curvature * stage * stage < _NARROW
    narrow &= (run.krylov.outcome == int(Outcome.SOLVED)) & (changed > 0)
    near = gradient_norm <= problem.eps**0.75 * run.size
    worthwhile = jnp.where(
        run.correction.cut_short,
        cheap & (narrow | problem.is_curved) & (run.progress.cuts <= _CUTS),
        settled | cheap | ~run.progress.recent,
    )
    # At the start, a correction pays only if there may be nothing else to do.
    fresh = (run.stage.length == FIRST_STAGE) & ~run.probe.valid
    worthwhile = jnp.where(fresh, near, worthwhile)
    if task.inner is not None:  # a round has one stage, and then its Newton budget decides
        worthwhile = run.stage.length == 0

    # Eisenstat and Walker's forcing term: solve as well as the last model predicted this gradient.
    model_error = ratio(
        jnp.abs(gradient_norm - run.correction.cg_residual), run.correction.gradient_norm, _FORCING
    )
    forcing = jnp.clip(jnp.nan_to_num(model_error, nan=_FORCING), problem.eps**0.5, _FORCING)
    diverged = divergence.has_diverged(task, run)
    return run._replace(
        status=select((diverged, Status.NO_MINIMIZER), otherwise=run.status),
        phase=select(
            (diverged, Phase.DONE), (probing | worthwhile, Phase.SOLVE), otherwise=Phase.NEXT_ROUND
        ),
        evaluations=run.evaluations + 2,
        free=free,
        line=run.line._replace(origin=u, bias=mapping - gradient, subgradient=mapping),
        krylov=krylov.start(target, run.krylov.basis),
        correction=run.correction._replace(gradient_norm=gradient_norm, forcing=forcing),
        probe=run.probe._replace(valid=run.probe.valid & settled),
    )


def solve(task: Task, run: Run, until: jax.Array) -> Run:
    """Iterates until the system is solved, its budget is spent, or the next pause."""
    problem, probing, before = task.problem, run.probe.wanted, run.krylov.count
    system = _system(task, run)
    if task.inner is None:
        budget, goal, judge = _budget(task, run), _goal(task, run), _corrected
    else:
        budget, goal = subproblem.budget(task, run), subproblem.goal(task, run)
        judge = subproblem.corrected
    goal = choose(probing, Goal(_HIDDEN[run.start.size > _LEAST_BUDGET], 0.0, 0.0), goal)
    limit = jnp.minimum(budget, before + (until - run.evaluations))
    k = krylov.advance(run.krylov, system.symmetric, goal, limit, problem.eps, problem.hessian_eps)
    ended = (k.outcome != int(Outcome.RUNNING)) | (k.count >= budget)
    run = run._replace(
        krylov=k,
        concave=run.concave | (k.curvature < -(problem.hessian_eps**0.5)),
        steps=run.steps + jnp.where(probing, 0, k.count - before),
        evaluations=run.evaluations + (k.count - before) + ended.astype(jnp.int32),
    )
    finished = choose(
        probing, _probed(task, run, system), judge(task, *_measured(task, run, system))
    )
    return choose(ended, finished, run)


def _budget(task: Task, run: Run) -> jax.Array:
    """A correction may cost as much as all before it. The probe is a check, not a step."""
    before = run.krylov.count
    return jnp.where(
        run.probe.wanted,
        jnp.where(run.status == RUNNING, task.max_steps, run.steps) + _LEAST_BUDGET,
        before + jnp.minimum(task.max_steps - run.steps, run.steps - 2 * before + _LEAST_BUDGET),
    )


def _least_curvature(run: Run) -> jax.Array:
    """λ: that of the probe, or, if that is flat, the least along which the solve has moved."""
    probe = run.probe
    unknown = probe.flat | jnp.isinf(probe.curvature)
    return jnp.minimum(jnp.where(unknown, run.correction.least_curvature, probe.curvature), 1)


def _goal(task: Task, run: Run) -> Goal:
    eps, gradient_norm, least_curvature = (
        task.problem.eps,
        run.correction.gradient_norm,
        _least_curvature(run),
    )
    accuracy = jnp.maximum(stopping.tolerances(task).target / _MARGIN, eps) * run.size
    singular = run.probe.valid & run.probe.flat
    noise = jnp.where(singular, rounding.of_level(task, run, run.probe.curvature), 0)
    enough = jnp.maximum(jnp.maximum(least_curvature * accuracy, noise), 8 * eps * gradient_norm)
    all_converged = run.probe.valid & ~run.correction.unconverged.any()
    enough = jnp.where(all_converged, enough, jnp.minimum(enough, _FORCING * gradient_norm))
    return Goal(enough, run.correction.forcing * gradient_norm, _UNSOLVED * least_curvature)


def _probed(task: Task, run: Run, system: newton.System) -> Run:
    """The solution for a random target is dominated by the direction of least curvature."""
    k = run.krylov
    solved, unfinished = k.outcome == int(Outcome.SOLVED), k.outcome == int(Outcome.RUNNING)
    direction: Vector = choose(solved | unfinished, k.solution, k.direction)
    direction *= ratio(1.0, jnp.sqrt(direction @ direction), 0.0)
    probe = run.probe._replace(
        wanted=jnp.zeros((), bool),
        valid=jnp.ones((), bool),
        direction=system.free(run.scale.unweighted(direction)),
        curvature=jnp.where(solved | unfinished, k.least_curvature, k.curvature),
        flat=~(solved | unfinished),
        complete=~unfinished,
    )
    unfinished &= task.inner is None  # a round's probe has a budget, and says what it has seen
    last = run.correction
    unseen = jnp.where(probe.flat, 0, last.cg_residual / probe.curvature)
    running = run.status == RUNNING
    return run._replace(
        probe=probe,
        correction=last._replace(distance=last.distance + unseen),
        status=select((running & unfinished, Status.MAX_STEPS), otherwise=run.status),
        phase=select(
            (~running | unfinished, Phase.DONE),
            (k.outcome == int(Outcome.BROKEN), Phase.NEXT_ROUND),
            otherwise=Phase.PREPARE,
        ),
    )


def _measured(task: Task, run: Run, system: newton.System) -> tuple[Run, stopping.Measured]:
    """Reads Newton's correction, and the distance to the answer, off a finished solve."""
    k, scale = run.krylov, run.scale
    flat, negative = k.outcome == int(Outcome.FLAT), k.outcome == int(Outcome.NEGATIVE)
    cg_residual = k.unit * jnp.sqrt(jnp.where(flat | negative, k.least_squared, k.squared))
    # A direction without curvature is solved only if its gradient is within rounding error.
    level = (flat | negative) & (cg_residual <= rounding.of_level(task, run, k.curvature))
    solved = k.outcome == int(Outcome.SOLVED)

    # Otherwise the step goes on along that direction, at most as far as the point is large.
    w: Vector = choose(flat | level, k.best, k.solution) * k.unit
    direction_norm = jnp.sqrt(k.direction @ k.direction)
    onward = jnp.minimum(cg_residual / jnp.abs(k.curvature), extent(run.size, run.point.value))
    w = choose((flat | negative) & ~level, w + k.direction * (onward / direction_norm), w)
    step = system.free(scale.unweighted(w)) - run.line.subgradient
    length = scale.weighted(step).norm()

    # The model's gradient at the step's end says whether the active set holds there. Unlike a
    # computed one, it is free of the rounding error in the directions of high curvature.
    kink = task.problem.first_kink(run.line.origin, step, scale.d)
    h_subgradient, same_active_set = run.h_subgradient, kink > 1
    if task.problem.operator is not None:
        h_subgradient = -(run.point.gradient * scale.d + system.hessian(step))
        then = task.problem.prox_jacobian(run.line.origin + (step + h_subgradient), scale.d)
        same_active_set &= ~each(jnp.not_equal, _free_entries(then, step), run.free).any()

    along = jnp.where(flat | negative, k.best_curvature, k.least_curvature)
    along = jnp.minimum(run.correction.least_curvature, along)
    run = run._replace(
        h_subgradient=h_subgradient,
        line=run.line._replace(kink=kink),
        correction=run.correction._replace(least_curvature=along, cg_residual=cg_residual),
    )
    least_curvature = jnp.where(
        level, jnp.minimum(along, 1), jnp.minimum(_least_curvature(run), k.least_curvature)
    )
    distance = jnp.where(solved | level, length + cg_residual / least_curvature, jnp.inf)
    return run, stopping.Measured(step, length, distance, same_active_set)


def _corrected(task: Task, run: Run, measured: stopping.Measured) -> Run:
    """Sends a correction to the line search, unless corrections have stopped making progress."""
    k, last, progress = run.krylov, run.correction, run.progress
    correction, residual, met, nearby = stopping.judge(task, run, measured)

    # Without the probe, a short correction may only be a loosely solved one, so it is no record.
    record = (run.probe.valid | ~correction.small) & (residual < progress.residual / 2)
    unfinished = k.outcome == int(Outcome.RUNNING)
    missed = (measured.distance >= last.distance / 4).astype(jnp.int32)
    misses = jnp.where(record | unfinished, 0, progress.misses + missed)
    curved = task.problem.is_curved or task.problem.ridge is not None
    spent = run.steps >= task.max_steps
    give_up = (k.outcome == int(Outcome.BROKEN)) | ~jnp.isfinite(measured.length)
    give_up |= ~met & (misses > _MISSES)
    give_up |= (
        spent
        & ~correction.final
        & (~correction.small | run.probe.valid & ~met | last.active_set_changed)
    )
    return run._replace(
        phase=select((give_up, Phase.NEXT_ROUND), otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.SEARCH),
        # Each correction is a step, even one that takes no iteration, unless there is none to take.
        steps=run.steps + ((k.count == 0) & ~correction.small & ~spent).astype(jnp.int32),
        evaluations=run.evaluations + int(task.problem.operator is not None),
        residual=jnp.where(run.probe.valid | ~correction.small, residual, run.residual),
        line=run.line._replace(
            # Along a curved face, the subgradient turns with the step.
            bias=run.h_subgradient if curved else run.line.bias,
            step=measured.step,
            length=jnp.ones_like(residual),
            tries=jnp.zeros_like(run.steps),
            moved=jnp.zeros_like(residual),
        ),
        correction=correction,
        probe=run.probe._replace(
            valid=run.probe.valid & nearby, wanted=correction.small & ~run.probe.valid
        ),
        progress=progress._replace(
            residual=jnp.where(record, residual, progress.residual),
            recent=progress.recent | record | unfinished,
            misses=misses,
        ),
    )
