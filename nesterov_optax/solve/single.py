"""One solve, with or without terms, as the driver and a path run it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax.solve import loop, multipliers, plateau
from nesterov_optax.solve.history import Log
from nesterov_optax.solve.multipliers import Rounds
from nesterov_optax.solve.outcome import Outcome, result_of
from nesterov_optax.solve.resolution import Doubt
from nesterov_optax.solve.result import RUNNING, History, Result
from nesterov_optax.solve.state import Phase, Run, Task, prepared
from nesterov_optax.solve.vector import Vector

Report: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], None]


class Single(NamedTuple):
    run: Run
    rounds: Rounds | None  # if there are terms
    diverging: Vector  # the entries that diverge, if any do

    @staticmethod
    def start(task: Task, params: Tree) -> "Single":
        x = task.problem.layout.pack(params)
        if task.problem.operator is not None:  # for its checks of shapes
            jax.eval_shape(task.problem.operator.apply, task.problem.layout.unpack(x), 0.0)
        task, log = prepared(task, x), Log.empty(x.dtype) if task.history else None
        run = loop.start(task, x, None, None if task.terms else log)
        rounds = multipliers.start(task, run.start, log) if task.terms else None
        return Single(run, rounds, x.filled(False, bool))

    def resumed(self, task: Task, x: Vector, last: Outcome) -> "Single":
        """A solve from `x`, with what `last` has learned about a problem like this one."""
        run = loop.start(prepared(task, x), x, last.scale)
        rounds = self.rounds and multipliers.resumed(self.rounds, last.smoothings)
        return Single(run, rounds, self.diverging)

    @property
    def running(self) -> jax.Array:
        if self.rounds is None:
            return self.run.phase != int(Phase.DONE)
        return self.rounds.status == RUNNING

    @property
    def evaluations(self) -> jax.Array:
        return self.run.evaluations + (0 if self.rounds is None else self.rounds.evaluations)

    def advanced(self, task: Task, until: jax.Array, report: Report | None) -> "Single":
        """Runs until it is done, or has spent `until` evaluations."""
        task = prepared(task, self.run.start)

        def show(run: Run, rounds: Rounds | None = None) -> None:
            if report is not None:
                now = Single(run, rounds, self.diverging)
                report(task.max_steps, now.outcome().steps, now.outcome().residual, now.running)

        if self.rounds is None:
            return self._replace(run=loop.advance(task, self.run, until, show))
        return Single(
            *multipliers.advance(task, self.run, self.rounds, until, show), self.diverging
        )

    @property
    def is_doubtful(self) -> jax.Array:
        """Whether it may have ended on a plateau."""
        return plateau.is_needed(
            self.run if self.rounds is None else multipliers.whole(self.run, self.rounds)
        )

    def examined(self, task: Task) -> "Single":
        task = prepared(task, self.run.start)
        if self.rounds is None:
            run, diverging = plateau.examine(task, self.run)
            return Single(run, None, diverging)
        whole = multipliers.whole(self.run, self.rounds)
        run, diverging = plateau.examine(multipliers.round_of(task, self.rounds), whole)
        # Without curvature in f there is no asymptote, and rounding could pass for one.
        status = jnp.where(self.rounds.first.curved.any(), run.status, self.rounds.status)
        return Single(run, self.rounds._replace(status=status), diverging)

    def outcome(self) -> Outcome:
        run, rounds = self.run, self.rounds
        perfect = jnp.zeros((), bool) if rounds is None else rounds.schedule.inner.perfect
        return Outcome(
            x=run.point.x,
            gradient=run.point.gradient,
            scale=run.scale,
            smoothings=() if rounds is None else rounds.smoothings,
            residual=(rounds or run).residual,
            steps=run.steps,
            evaluations=self.evaluations,
            status=(rounds or run).status,
            diverging=self.diverging,
            doubt=Doubt.of(run, perfect) if run.start.dtype == jnp.float32 else None,
        )

    def finished(self, task: Task) -> tuple[Result, Vector]:
        result, log = result_of(task, self.outcome()), (self.rounds or self.run).log
        if log is not None:
            last = History(result.steps, result.evaluations, result.value, result.residual)
            result = result._replace(history=log.added(jax.lax.stop_gradient(last)).entries)
        return task.reported.cast(result), self.diverging
