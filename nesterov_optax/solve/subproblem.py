"""Newton's method on an augmented Lagrangian, which is nearly piecewise linear.

Its kinks are narrow parabolas, and only an exact line search lands in them. Its minimizer need not
be unique or well determined, so a correction is judged by what is left to gain:

    bound = −⟨∇, Δ⟩ + ‖r‖²/λ
"""

import jax
import jax.numpy as jnp

from nesterov_optax.solve import acceleration, divergence, rounding
from nesterov_optax.solve.continuation import SMALL
from nesterov_optax.solve.krylov import Goal, Outcome
from nesterov_optax.solve.result import Status
from nesterov_optax.solve.state import Bracket, End, Phase, Run, Task, select
from nesterov_optax.solve.stopping import Measured
from nesterov_optax.solve.vector import choose

_LEVEL = 0.1  # of the first slope: a point with less ends the search
_TRIES = 30  # enough for bisection to find a kink that is 10⁻⁹ of the step wide
_PROBE_SHARES = (2, 12)  # the Newton budget over the probe's budget, on a small and a large problem
_POINT_ROUNDING = 2  # eps: what rounding moves the point by
_RESOLVED = 16  # √eps of the value: the most that this may change it by


def _least_curvature(task: Task, run: Run) -> jax.Array:
    """λ. The rest of the objective is less curved than the envelopes by about their width."""
    seen = jnp.where(run.probe.flat, jnp.inf, run.probe.curvature)
    allowed = jnp.where(run.probe.valid & run.probe.complete, 1, task.inner.min_curvature)
    return jnp.minimum(jnp.minimum(seen, run.correction.least_curvature), allowed)


def _rounding_error(task: Task, run: Run) -> tuple[jax.Array, jax.Array]:
    """What rounding the point may add to the value, and the most that may be put down to it."""
    eps = task.problem.eps
    rounding_cap = jnp.where(task.inner.perfect, jnp.inf, eps**0.5 * jnp.abs(run.point.value))
    return (_POINT_ROUNDING * eps * run.size) ** 2, rounding_cap


def _negligible(task: Task, run: Run) -> jax.Array:
    return jnp.maximum(task.inner.gain, jnp.minimum(*_rounding_error(task, run)))


def next_round(task: Task, run: Run) -> Run:
    """There is one stage. A length of 0 says that it has been taken."""
    return run._replace(
        phase=select((run.stage.length == 0, Phase.DONE), otherwise=Phase.RESTART),
        stage=run.stage._replace(length=0 * run.steps, remaining=task.inner.inner_steps),
    )


def accept_stage(task: Task, run: Run) -> Run:
    run = acceleration.accept_stage(task, run)
    taken = (run.stage.length == 0) & (run.phase != int(Phase.DONE))
    return run._replace(
        phase=select(
            (taken & (task.inner.newton_budget > 0), Phase.PREPARE),
            (taken, Phase.DONE),
            otherwise=run.phase,
        )
    )


def _deadline(task: Task) -> jax.Array:
    return jnp.minimum(task.max_steps, task.inner.deadline)


def budget(task: Task, run: Run) -> jax.Array:
    """The probe finishes on a small problem. On a large one it finds an isolated eigenvalue."""
    of_probe = task.inner.newton_budget // _PROBE_SHARES[run.start.size > SMALL]
    return jnp.where(run.probe.wanted, of_probe, run.krylov.count + _deadline(task) - run.steps)


def goal(task: Task, run: Run) -> Goal:
    """A loose solve will do, until one has found nothing more to gain."""
    last = run.correction
    enough = jnp.sqrt(_negligible(task, run) * _least_curvature(task, run)) / 2
    share = jnp.where(last.below_rounding, 8 * task.problem.eps, last.forcing)
    return Goal(jnp.maximum(enough, share * last.gradient_norm))


def corrected(task: Task, run: Run, measured: Measured) -> Run:
    """Sends a correction to the line search, unless corrections have stopped making progress."""
    k, last = run.krylov, run.correction
    gain = -(run.line.subgradient @ measured.step)
    # Along a flat direction the step has gone as far as the point is large, and the gain says so.
    flat = (k.outcome == int(Outcome.FLAT)) | (k.outcome == int(Outcome.NEGATIVE))
    unseen = last.cg_residual**2 / jnp.minimum(_least_curvature(task, run), k.least_curvature)
    bound = jnp.abs(gain) + jnp.where(flat, 0, unseen)
    noise = rounding.of_value(task, run.point.value) + _negligible(task, run)
    stagnant = last.below_rounding & (bound <= noise) & (bound > last.gain / 2)
    # A value near 0 gives no error scale, but a short correction needs none.
    distance = measured.length + last.cg_residual / jnp.minimum(
        _least_curvature(task, run), k.least_curvature
    )
    arrived = distance <= task.problem.eps**0.75 * run.size
    # Where rounding error is much of the value, a small gain is only luck.
    value_error, rounding_cap = _rounding_error(task, run)
    resolved = (value_error <= _RESOLVED * rounding_cap) | ~task.inner.probed
    small = (((bound <= _negligible(task, run)) | stagnant) & resolved) | arrived
    give_up = (k.outcome == int(Outcome.BROKEN)) | ~jnp.isfinite(measured.length)
    give_up |= run.steps >= _deadline(task)
    curved = task.problem.is_curved or task.problem.ridge is not None
    origin = End(jnp.zeros_like(gain), run.point.value, -jnp.abs(gain))
    return run._replace(
        phase=select((give_up, Phase.NEXT_ROUND), otherwise=Phase.EVALUATE),
        then=select(otherwise=Phase.SEARCH),
        steps=run.steps + ((k.count == 0) & ~give_up).astype(jnp.int32),
        evaluations=run.evaluations + int(task.problem.operator is not None),
        residual=bound,
        line=run.line._replace(
            bias=run.h_subgradient if curved else run.line.bias,
            step=measured.step,
            length=jnp.ones_like(gain),
            tries=jnp.zeros_like(run.steps),
            moved=jnp.zeros_like(gain),
        ),
        bracket=Bracket(origin, origin, origin._replace(length=jnp.full_like(gain, jnp.inf))),
        correction=last._replace(
            gain=bound,
            distance=measured.distance,
            size=run.size,
            below_rounding=gain <= noise,
            small=small,
            # An entry on the very edge of the active set may never settle.
            final=small
            & (run.probe.valid | ~task.inner.probed)
            & (measured.same_active_set | last.small),
            unconverged=abs(measured.step) * run.scale.d
            > abs(run.point.x) * task.problem.eps**0.25,
            travelled=last.travelled + measured.length / run.size,
        ),
        probe=run.probe._replace(wanted=small & ~run.probe.valid & task.inner.probed),
    )


def search(task: Task, run: Run) -> Run:
    """Narrows a bracket around the lowest point of the arc, by its slopes."""
    trial, line, correction, bracket = run.trial, run.line, run.correction, run.bracket
    here = End(line.length, trial.point.value, trial.slope / line.length)
    noise = rounding.of_value(task, run.point.value, run.size)
    rise = here.value - run.point.value
    sound = (rise <= noise) & ~divergence.is_below_tangent(
        task, run, trial.point.smooth, trial.tangent
    )
    level = jnp.abs(here.slope) <= -_LEVEL * bracket.origin.slope
    falling = sound & (here.slope < 0)
    accepted = falling | (sound & (level | (rise < -noise)))
    low, high = choose(falling, here, bracket.low), choose(falling, bracket.high, here)

    length = _between(low, high, noise, line.tries)
    # An entry joins the active set only on its kink.
    at_kink = (low.length < line.kink) & (line.kink < high.length) & (length > line.kink / 2)
    length = jnp.where(at_kink, line.kink, length)
    length = jnp.where(high.length < jnp.inf, length, 2 * low.length)
    ended = (accepted & level) | (line.tries >= _TRIES) | (here.value == -jnp.inf)
    ended |= (line.length == line.kink) & sound & ~falling
    accepted |= (line.length == line.kink) & sound
    ended |= high.length - low.length <= task.problem.eps**0.5 * low.length
    ended |= correction.small & (line.tries >= 2)

    moved = jnp.where(accepted, line.length, line.moved)
    # A step that gains more than its bound has met less curvature than that assumed.
    fall = bracket.origin.value - jnp.where(accepted, here.value, run.point.value)
    final = correction.final & ended & (fall <= _negligible(task, run) + noise)
    saddle = run.probe.valid & (run.probe.curvature < -(task.problem.hessian_eps**0.5))
    return run._replace(
        point=choose(accepted, trial.point, run.point),
        h_subgradient=choose(accepted & (moved != 1), trial.h_subgradient, run.h_subgradient),
        line=line._replace(length=length, tries=line.tries + 1, moved=moved),
        bracket=Bracket(bracket.origin, low, high),
        stage=run.stage._replace(stale=run.stage.stale | accepted),
        status=select((final & ~saddle, Status.CONVERGED), otherwise=run.status),
        phase=select(
            (~ended, Phase.EVALUATE),
            (final & saddle, Phase.BEGIN_VERIFY),
            (final, Phase.DONE),
            (~correction.small & (moved == 0), Phase.NEXT_ROUND),
            (correction.travelled * moved > 1, Phase.SCALE),
            otherwise=Phase.PREPARE,
        ),
    )


def _between(low: End, high: End, noise: jax.Array, tries: jax.Array) -> jax.Array:
    """The root of a slope that is flat at one end and a ramp at the other, and fits both values."""
    span, turn = high.length - low.length, high.slope - low.slope
    area = (high.value - low.value - low.slope * span) / (turn * span)
    area = jnp.where(turn * span > 8 * noise, jnp.clip(area, 0, 1), 0.5)
    ramp = 2 * jnp.minimum(area, 1 - area)
    share = jnp.where(area < 0.5, 1 - ramp, 0) - ramp * low.slope / turn
    # Bisection now and then bounds the work, whatever the slope's shape.
    fits = (high.slope > 0) & jnp.isfinite(share) & (tries % 4 != 3)
    share = jnp.where(fits, jnp.clip(share, 1e-3, 0.99), jnp.where(low.length > 0, 0.5, 0.1))
    return low.length + span * share
