"""A path as one loop: it finds the largest strength, and solves each from the last answer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import Tree, epsilon
from nesterov_optax._core.vectors import safe_range
from nesterov_optax.solve.outcome import Outcome, result_of
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.result import Path, Status
from nesterov_optax.solve.single import Report, Single
from nesterov_optax.solve.state import Task, repeat, select
from nesterov_optax.solve.vector import Vector, choose

_BEYOND = 4  # times the estimate of λ_max: the strength at which the null model is fitted
_TRIES = 12  # such solves; as a rule the first has h = 0


class Plan(NamedTuple):
    task: Task  # with h at strength 1
    strengths: jax.Array | None  # if they are given
    shares: jax.Array | None  # of the largest, if they are not


class Sweep(NamedTuple):
    solve: Single
    strength: jax.Array  # that of `solve`
    index: jax.Array  # type: ignore[assignment]
    tries: jax.Array  # solves in search of the largest strength, or −1 once it is known
    strengths: jax.Array  # largest first
    outcomes: Outcome
    last: Outcome  # that converged
    spent: jax.Array  # the evaluations of the solves before this one

    @staticmethod
    def start(plan: Plan, params: Tree) -> "Sweep":
        dtype, seeking = plan.task.problem.layout.dtype, plan.strengths is None
        strengths = jnp.asarray(plan.shares if seeking else plan.strengths, dtype)
        strengths = strengths[jnp.argsort(-strengths)]
        solve = Single.start(_at(plan.task, strengths[0]), params)
        first, zero = solve.outcome(), jnp.zeros((), jnp.int32)
        first = first._replace(status=select(otherwise=Status.STALLED))
        outcomes = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(strengths), *x.shape)), first)
        tries = zero if seeking else zero - 1
        return Sweep(solve, strengths[0], zero, tries, strengths, outcomes, first, zero)

    @property
    def running(self) -> jax.Array:
        return self.index < len(self.strengths)

    @property
    def evaluations(self) -> jax.Array:
        return self.spent + self.solve.evaluations

    @property
    def is_doubtful(self) -> jax.Array:
        """Each solve has been examined as it ended."""
        return jnp.zeros((), bool)

    def examined(self, plan: Plan) -> "Sweep":
        return self

    def advanced(self, plan: Plan, until: jax.Array, report: Report | None) -> "Sweep":
        def turn(sweep: Sweep) -> Sweep:
            # The first try only measures the start.
            budget = jnp.where(sweep.tries == 0, 0, plan.task.max_steps)
            task = _at(plan.task, sweep.strength).replace(max_steps=budget)
            sweep = sweep._replace(solve=sweep.solve.advanced(task, until - sweep.spent, None))
            sweep = repeat(lambda s: s.running & ~s.solve.running, lambda s: _next(plan, s), sweep)
            if report is not None:
                total = jnp.asarray(len(sweep.strengths))
                report(total, sweep.index, sweep.last.residual, sweep.running)
            return sweep

        return jax.lax.while_loop(lambda s: s.running & (s.evaluations < until), turn, self)

    def finished(self, plan: Plan) -> tuple[Path, Vector]:
        strengths, outcomes = self.strengths, self.outcomes
        if plan.strengths is not None:
            strengths = jnp.asarray(plan.strengths, strengths.dtype)
            ranks = jnp.argsort(jnp.argsort(-jax.lax.stop_gradient(strengths)))
            outcomes = jax.tree.map(lambda x: x[ranks], outcomes)
        results = jax.lax.map(
            lambda pair: result_of(_at(plan.task, pair[0]), pair[1]), (strengths, outcomes)
        )
        reported = plan.task.reported
        if plan.strengths is None:  # rounded up, so that the largest still gives h = 0
            strengths *= 1 + epsilon(reported.scalar)
        return reported.cast(Path(strengths, *results)), outcomes.diverging


def _at(task: Task, strength: jax.Array) -> Task:
    operator = task.problem.operator
    assert operator is not None
    return task.replace(
        problem=dataclasses.replace(task.problem, operator=operator.times(strength))
    )


def _next(plan: Plan, sweep: Sweep) -> Sweep:
    """Keeps the solve that has ended, and starts the next."""
    task = _at(plan.task, sweep.strength)
    pending = sweep.solve.is_doubtful
    solve, _ = repeat(
        lambda s: s[1], lambda s: (s[0].examined(task), ~s[1]), (sweep.solve, pending)
    )
    outcome = solve.outcome()
    good = (outcome.status == int(Status.CONVERGED)) | (sweep.tries >= 0)
    outcomes = jax.tree.map(lambda all, x: all.at[sweep.index].set(x), sweep.outcomes, outcome)
    sweep = sweep._replace(
        outcomes=outcomes,
        last=choose(good, outcome, sweep.last),
        index=sweep.index + 1,
        spent=sweep.spent + solve.evaluations,
    )
    if plan.strengths is None:
        sweep, _ = repeat(
            lambda s: s[1], lambda s: (_after_try(plan, s[0]), ~s[1]), (sweep, sweep.tries >= 0)
        )
    strength = jnp.where(sweep.tries < 0, sweep.strengths[sweep.index], sweep.strength)
    resumed = solve.resumed(_at(plan.task, strength), sweep.last.x, sweep.last)
    return sweep._replace(solve=resumed, strength=strength)


def _after_try(plan: Plan, sweep: Sweep) -> Sweep:
    """After a try: the strengths if it has h = 0, and otherwise a stronger try."""
    last, measuring = sweep.last, sweep.tries == 0
    least = _lambda_max(plan.task.problem.prepared(last.x), last)
    found = ~measuring & (least <= sweep.strength) & (least > 0)
    bad_start = last.status == int(Status.NONFINITE)
    give_up = bad_start | (least == jnp.inf) | (~measuring & (least == 0))
    give_up |= ~found & (sweep.tries == _TRIES)
    stronger = _BEYOND * jnp.where(
        measuring & (least > 0), least, jnp.maximum(least, sweep.strength)
    )
    statuses = sweep.outcomes.status
    return sweep._replace(
        strength=stronger,
        # The null model, with h = 0, is the answer at the largest strength.
        index=select((give_up, len(statuses)), (found, 1), otherwise=0),
        tries=jnp.where(found | give_up, -1, sweep.tries + 1),
        strengths=sweep.strengths * jnp.where(give_up, jnp.nan, jnp.where(found, least, 1)),
        outcomes=sweep.outcomes._replace(
            status=select(
                (bad_start, Status.NONFINITE), (give_up, Status.STALLED), otherwise=statuses
            )
        ),
    )


def _lambda_max(problem: Problem, at: Outcome) -> jax.Array:
    """The least strength at which a step from the point ends where h is 0, or infinity."""
    d, dtype = at.scale.d, problem.layout.dtype
    z = at.x / d - at.gradient * d

    def penalty(strength: jax.Array) -> jax.Array:
        return jnp.asarray(problem.penalty(problem.prox(z, strength, d) * d), dtype)

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Positive floats are in the order of their bits."""
        middle = ends[0] + (ends[1] - ends[0]) // 2
        moves = penalty(jax.lax.bitcast_convert_type(middle, dtype)) > 0
        return jnp.where(moves, middle, ends[0]), jnp.where(moves, ends[1], middle)

    bits, (tiny, huge) = 8 * dtype.itemsize, safe_range(z)
    ends = tuple(np.array(end, dtype).view(f"int{bits}") for end in (tiny, huge))
    least = jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, bits, halve, ends)[1], dtype)
    # A ridge reaches h = 0 only by underflow.
    sharp = (least < huge / 2) & (penalty(least / 2) > tiny**0.75)
    return jnp.where(least < 2 * tiny, 0, jnp.where(sharp, least, jnp.inf))
