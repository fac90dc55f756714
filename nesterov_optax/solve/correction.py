"""The phases that set up and solve Newton's system, for a correction or for the probe."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, ratio
from nesterov_optax.solve import krylov, newton, rounding, runaway, stopping, subproblem
from nesterov_optax.solve.acceleration import FIRST_STRETCH
from nesterov_optax.solve.krylov import Goal, Outcome
from nesterov_optax.solve.problem import Linear
from nesterov_optax.solve.result import RUNNING, Status
from nesterov_optax.solve.scaling import extent
from nesterov_optax.solve.state import Phase, Run, Task, select
from nesterov_optax.solve.vector import Vector, choose, each, where

_FORCING = 0.1  # of the gradient: the most that a correction leaves unsolved
_UNSOLVED = 0.25  # of the correction: the most that ‖r‖/λ adds to it, once λ is known
_MARGIN = 16  # how far below its target the last correction takes the residual
_SETTLED = 0.02  # the share of the free entries that may have changed in a stretch
_NARROW = 0.1  # λ·steps²: in a narrower valley, a stretch of so many steps gets nowhere
_CUTS = 12  # steps of one round that kinks may cut short
_LEAST_BUDGET = 64  # products, enough to finish a small system
# The probe's last residual, which is about the chance that it misses a direction. On a small system
# a tighter one costs next to nothing.
_HIDDEN = (1e-4, 5e-3)
_MISSES = 4  # corrections in a row without a record, after which the method takes over


def _system(task: Task, run: Run) -> newton.System:
    return newton.system(task.problem, run.point.x, run.face, run.scale)


def _free_entries(free: Linear, like: Vector) -> Vector:
    return each(lambda x: x != 0, free(like.random(-1)))


def prepare(task: Task, run: Run) -> Run:
    """Measures the point, and starts a solve if the active set has settled."""
    problem, d, probing = task.problem, run.scale.d, run.probe.wanted
    run = run._replace(size=stopping.size_of(run))
    system, u, gradient = _system(task, run), run.point.x / d, run.point.gradient * d
    held = problem.prox(system.z, 1.0, d)
    mapping = problem.subgradient(system.z, 1.0, held, gradient, d, of_pinned=u - held)
    pull = run.scale.unweighted(mapping).norm()
    noise = run.scale.weighted(where(run.scale.blank, 0, d.random(-4 - run.progress.idle)))
    target = system.target(choose(probing, noise, -system.descend(mapping)))

    free, ones = _free_entries(system.free, d), d.filled(1)
    flipped, kept = where(each(jnp.not_equal, free, run.free), ones, 0), where(free, ones, 0)
    changed, free_count = dots((flipped, flipped), (kept, kept))
    settled = changed <= _SETTLED * free_count
    # With few free entries, a correction costs no more than the stretch that would settle them.
    stretch = run.stretch.length.astype(pull.dtype)
    cheap = free_count <= stretch
    # After a step that a kink cut short, the method is quicker, unless the valley is too narrow.
    narrow = run.krylov.softest * stretch * stretch < _NARROW
    narrow &= (run.krylov.outcome == int(Outcome.SOLVED)) & (changed > 0)
    near = pull <= problem.eps**0.75 * run.size
    worthwhile = jnp.where(
        run.correction.cut_short,
        cheap & (narrow | problem.is_curved) & (run.progress.cuts <= _CUTS),
        settled | cheap | ~run.progress.recent,
    )
    # At the start, a correction pays only if there may be nothing else to do.
    fresh = (run.stretch.length == FIRST_STRETCH) & ~run.probe.valid
    worthwhile = jnp.where(fresh, near, worthwhile)
    if task.aim is not None:  # a round has one stretch, and then its allowance decides
        worthwhile = run.stretch.length == 0

    # Eisenstat and Walker's forcing term: solve as well as the last model predicted this gradient.
    surprise = ratio(jnp.abs(pull - run.correction.unmet), run.correction.pull, _FORCING)
    forcing = jnp.clip(jnp.nan_to_num(surprise, nan=_FORCING), problem.eps**0.5, _FORCING)
    gone = runaway.has_run_away(task, run)
    return run._replace(
        status=select((gone, Status.NO_MINIMIZER), otherwise=run.status),
        phase=select(
            (gone, Phase.DONE), (probing | worthwhile, Phase.SOLVE), otherwise=Phase.NEXT_ROUND
        ),
        evaluations=run.evaluations + 2,
        free=free,
        line=run.line._replace(origin=u, bias=mapping - gradient, subgradient=mapping),
        krylov=krylov.start(target, run.krylov.basis),
        correction=run.correction._replace(pull=pull, forcing=forcing),
        probe=run.probe._replace(valid=run.probe.valid & settled),
    )


def solve(task: Task, run: Run, until: jax.Array) -> Run:
    """Iterates until the system is solved, its budget is spent, or the next pause."""
    problem, probing, before = task.problem, run.probe.wanted, run.krylov.count
    system = _system(task, run)
    if task.aim is None:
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


def _softest(run: Run) -> jax.Array:
    """λ: that of the probe, or, if that is flat, the least along which the solve has moved."""
    probe = run.probe
    unknown = probe.flat | jnp.isinf(probe.curvature)
    return jnp.minimum(jnp.where(unknown, run.correction.softest, probe.curvature), 1)


def _goal(task: Task, run: Run) -> Goal:
    eps, pull, softest = task.problem.eps, run.correction.pull, _softest(run)
    aim = jnp.maximum(stopping.tolerances(task).target / _MARGIN, eps) * run.size
    singular = run.probe.valid & run.probe.flat
    noise = jnp.where(singular, rounding.of_pull(task, run, run.probe.curvature), 0)
    enough = jnp.maximum(jnp.maximum(softest * aim, noise), 8 * eps * pull)
    at_rest = run.probe.valid & ~run.correction.restless.any()
    enough = jnp.where(at_rest, enough, jnp.minimum(enough, _FORCING * pull))
    return Goal(enough, run.correction.forcing * pull, _UNSOLVED * softest)


def _probed(task: Task, run: Run, system: newton.System) -> Run:
    """The solution for a random target leans towards the softest direction."""
    k = run.krylov
    solved, unfinished = k.outcome == int(Outcome.SOLVED), k.outcome == int(Outcome.RUNNING)
    direction: Vector = choose(solved | unfinished, k.solution, k.direction)
    direction *= ratio(1.0, jnp.sqrt(direction @ direction), 0.0)
    probe = run.probe._replace(
        wanted=jnp.zeros((), bool),
        valid=jnp.ones((), bool),
        direction=system.free(run.scale.unweighted(direction)),
        curvature=jnp.where(solved | unfinished, k.softest, k.curvature),
        flat=~(solved | unfinished),
        complete=~unfinished,
    )
    unfinished &= task.aim is None  # a round's probe has a budget, and says what it has seen
    last = run.correction
    unseen = jnp.where(probe.flat, 0, last.unmet / probe.curvature)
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
    unmet = k.unit * jnp.sqrt(jnp.where(flat | negative, k.least_squared, k.squared))
    # A direction without curvature is solved only if no more than rounding pulls along it.
    level = (flat | negative) & (unmet <= rounding.of_pull(task, run, k.curvature))
    solved = k.outcome == int(Outcome.SOLVED)

    # Otherwise the step goes on along that direction, at most as far as the point is large.
    w: Vector = choose(flat | level, k.best, k.solution) * k.unit
    bearing = jnp.sqrt(k.direction @ k.direction)
    onward = jnp.minimum(unmet / jnp.abs(k.curvature), extent(run.size, run.point.value))
    w = choose((flat | negative) & ~level, w + k.direction * (onward / bearing), w)
    step = system.free(scale.unweighted(w)) - run.line.subgradient
    length = scale.weighted(step).norm()

    # The model's gradient at the step's end says whether the active set holds there. Unlike a
    # computed one, it is free of the rounding in the stiff directions.
    kink = task.problem.first_kink(run.line.origin, step, scale.d)
    face, holds = run.face, kink > 1
    if task.problem.operator is not None:
        face = -(run.point.gradient * scale.d + system.hessian(step))
        then = task.problem.prox_jacobian(run.line.origin + (step + face), scale.d)
        holds &= ~each(jnp.not_equal, _free_entries(then, step), run.free).any()

    along = jnp.where(flat | negative, k.best_softest, k.softest)
    along = jnp.minimum(run.correction.softest, along)
    run = run._replace(
        face=face,
        line=run.line._replace(kink=kink),
        correction=run.correction._replace(softest=along, unmet=unmet),
    )
    softest = jnp.where(level, jnp.minimum(along, 1), jnp.minimum(_softest(run), k.softest))
    distance = jnp.where(solved | level, length + unmet / softest, jnp.inf)
    return run, stopping.Measured(step, length, distance, holds)


def _corrected(task: Task, run: Run, measured: stopping.Measured) -> Run:
    """Sends a correction to the line search, unless corrections have stopped paying."""
    k, last, progress = run.krylov, run.correction, run.progress
    correction, residual, met, nearby, promising = stopping.judge(task, run, measured)

    # Without the probe, a short correction may only be a loosely solved one, so it is no record.
    record = (run.probe.valid | ~correction.small) & (correction.samples == 0)
    record &= residual < progress.residual / 2
    unfinished = k.outcome == int(Outcome.RUNNING)
    missed = (measured.distance >= last.distance / 4).astype(jnp.int32)
    misses = jnp.where(record | unfinished | promising, 0, progress.misses + missed)
    curved = task.problem.is_curved or task.problem.ridge is not None
    spent = run.steps >= task.max_steps
    hopeless = (k.outcome == int(Outcome.BROKEN)) | ~jnp.isfinite(measured.length)
    hopeless |= ~met & (misses > _MISSES)
    hopeless |= (
        spent & ~correction.final & (~correction.small | run.probe.valid & ~met | last.wavered)
    )
    return run._replace(
        phase=select((hopeless, Phase.NEXT_ROUND), otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.SEARCH),
        # Each correction is a step, even one that takes no iteration, unless there is none to take.
        steps=run.steps + ((k.count == 0) & ~correction.small & ~spent).astype(jnp.int32),
        evaluations=run.evaluations + int(task.problem.operator is not None),
        residual=jnp.where(run.probe.valid | ~correction.small, residual, run.residual),
        line=run.line._replace(
            # Along a curved face, the subgradient turns with the step.
            bias=run.face if curved else run.line.bias,
            step=measured.step,
            length=1 / (correction.samples + 1).astype(residual.dtype),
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
