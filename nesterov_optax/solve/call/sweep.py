"""A path as one loop: it finds the largest strength, and solves each from the last answer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.trees import Tree, epsilon
from nesterov_optax._core.vectors import choose, first_that_holds
from nesterov_optax.solve.call import largest_strength
from nesterov_optax.solve.call.largest_strength import Bracket
from nesterov_optax.solve.call.single import Single
from nesterov_optax.solve.core.state import Algebra
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.derivatives.outcome import result_of
from nesterov_optax.solve.diagnosis import examination
from nesterov_optax.solve.job import Job, Outcome
from nesterov_optax.solve.result import Path, Status


class Plan(NamedTuple):
    job: Job  # with h at strength 1
    strengths: jax.Array | None  # if they are given
    shares: jax.Array | None  # of the largest, if they are not


class Sweep(NamedTuple):
    solve: Single
    strength: jax.Array  # that of `solve`
    index: jax.Array  # type: ignore[assignment]
    bracket: Bracket | None  # around the largest strength, if that is to be found
    strengths: jax.Array  # largest first
    outcomes: Outcome
    last: Outcome  # that converged
    spent: jax.Array  # the evaluations of the solves before this one

    @staticmethod
    def start(plan: Plan, params: Tree) -> "Sweep":
        dtype, seeking = plan.job.task.problem.layout.dtype, plan.strengths is None
        strengths = jnp.asarray(plan.shares if seeking else plan.strengths, dtype)
        strengths = strengths if seeking else strengths[jnp.argsort(-strengths)]
        solve = Single.start(_at(plan.job, strengths[0]), params)
        first, zero = solve.outcome(), jnp.zeros((), jnp.int32)
        outcomes = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(strengths), *x.shape)), first)
        bracket = largest_strength.first(dtype) if seeking else None
        return Sweep(solve, strengths[0], zero, bracket, strengths, outcomes, first, zero)

    @property
    def running(self) -> jax.Array:
        return self.index < len(self.strengths)

    @property
    def needs(self) -> tuple[jax.Array, jax.Array]:
        return self.solve.needs

    @property
    def evaluations(self) -> jax.Array:
        return self.spent + self.solve.evaluations

    @property
    def is_doubtful(self) -> jax.Array:
        return jnp.any(self.outcomes.doubt.is_raised)

    def progress(self, plan: Plan) -> tuple[Any, jax.Array, jax.Array]:
        return len(self.strengths), self.index, self.last.residual

    def advanced(self, plan: Plan, algebra: Algebra) -> "Sweep":
        """After one more round."""
        job = _at(plan.job, self.strength)
        if self.bracket is not None:  # its first try only measures the start
            job = job.with_task(max_steps=jnp.where(self.bracket.tries == 0, 0, job.task.max_steps))
        sweep = self._replace(solve=self.solve.advanced(job, algebra))
        return run_if(~sweep.solve.running, lambda sweep: _next(plan, sweep), sweep)[0]  # type: ignore[no-any-return]

    def ending(self) -> tuple[jax.Array, Outcome]:
        return self.strengths, self.outcomes

    @staticmethod
    def examined(plan: Plan, ending: tuple[jax.Array, Outcome]) -> tuple[jax.Array, Outcome]:
        def examined(pair: tuple[jax.Array, Outcome]) -> Outcome:
            return examination.examined(_at(plan.job, pair[0]), pair[1])

        return ending[0], jax.lax.map(examined, ending)

    @staticmethod
    def finished(plan: Plan, ending: tuple[jax.Array, Outcome]) -> tuple[Path, Vector]:
        strengths, outcomes = ending
        if plan.strengths is not None:
            strengths = jnp.asarray(plan.strengths, strengths.dtype)
            ranks = jnp.argsort(jnp.argsort(-jax.lax.stop_gradient(strengths)))
            outcomes = jax.tree.map(lambda x: x[ranks], outcomes)
        results = jax.lax.map(
            lambda pair: result_of(_at(plan.job, pair[0]), pair[1]), (strengths, outcomes)
        )
        reported = plan.job.reported
        if plan.strengths is None:  # rounded up, so that the largest still gives h = 0
            strengths *= 1 + epsilon(reported.scalar)
        return reported.cast(Path(strengths, *results)), outcomes.blamed


def _at(job: Job, strength: jax.Array) -> Job:
    problem = job.task.problem
    assert problem.operator is not None
    return job.with_task(
        problem=dataclasses.replace(problem, operator=problem.operator.times(strength))
    )


def _next(plan: Plan, sweep: Sweep) -> Sweep:
    """Keeps the solve that has ended, and starts the next."""
    outcome, index, strengths = sweep.solve.outcome(), sweep.index + 1, sweep.strengths
    good, place, bracket = outcome.status == int(Status.CONVERGED), sweep.index, sweep.bracket
    strength = strengths[index]
    if bracket is not None:
        seeking = bracket.is_open
        bracket, is_null = run_if(
            seeking,
            lambda both: largest_strength.narrowed(plan.job, both[0], sweep.strength, sweep.solve),
            (bracket, ~seeking),
        )[0]
        # The null model, with h = 0, is the answer at the largest strength.
        good, place = good | seeking, jnp.where(seeking & ~is_null, len(strengths), place)
        strengths *= jnp.where(seeking & ~bracket.is_open, bracket.high, 1)
        index = first_that_holds(
            (jnp.isnan(bracket.high), len(strengths)), (bracket.is_open, 0), otherwise=index
        )
        strength = jnp.where(bracket.is_open, bracket.next, strengths[index])
    outcomes = jax.tree.map(
        lambda all, x: all.at[place].set(x, mode="drop"), sweep.outcomes, outcome
    )
    last = choose(good, outcome, sweep.last)
    return Sweep(
        solve=sweep.solve.resumed(_at(plan.job, strength), last),
        strength=strength,
        index=index,
        bracket=bracket,
        strengths=strengths,
        outcomes=outcomes,
        last=last,
        spent=sweep.spent + sweep.solve.evaluations,
    )
