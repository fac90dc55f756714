"""One solve, with or without terms, as the driver and a path run it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax.solve.call.history import Log
from nesterov_optax.solve.core import round
from nesterov_optax.solve.core.state import Algebra, Run
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.derivatives.outcome import result_of
from nesterov_optax.solve.diagnosis import examination
from nesterov_optax.solve.job import Doubt, Job, Outcome
from nesterov_optax.solve.result import RUNNING, History, Result, Status
from nesterov_optax.solve.terms import multipliers
from nesterov_optax.solve.terms.multipliers import Outer


class Single(NamedTuple):
    run: Run
    outer: Outer | None  # if there are terms
    log: Log | None

    @staticmethod
    def start(job: Job, params: Tree) -> "Single":
        problem = job.task.problem
        x = problem.layout.pack(params)
        if problem.operator is not None:  # for its checks of shapes
            jax.eval_shape(problem.operator.apply, problem.layout.unpack(x), 0.0)
        job = job.prepared(x)
        run, outer = multipliers.start(job, x) if job.terms else (round.start(job.task, x), None)
        single = Single(run, outer, Log.empty(x.dtype) if job.history else None)
        return single._logged(not job.terms)

    def resumed(self, job: Job, last: Outcome) -> "Single":
        """A solve from the end of `last`, with what is known of a problem like this one."""
        job = job.prepared(last.x)
        if self.outer is None:
            return Single(round.start(job.task, last.x, self.run), None, None)
        return Single(*multipliers.resumed(job, last, self.run, self.outer), None)

    @property
    def running(self) -> jax.Array:
        return (self.outer or self.run).status == RUNNING

    @property
    def needs(self) -> tuple[jax.Array, jax.Array]:
        """What an algebra must serve."""
        return self.run.needs_krylov, self.run.overflowed

    @property
    def evaluations(self) -> jax.Array:
        return self.run.evaluations + (0 if self.outer is None else self.outer.evaluations)

    @property
    def is_doubtful(self) -> jax.Array:
        return self.outcome().doubt.is_raised

    def progress(self, job: Job) -> tuple[Any, jax.Array, jax.Array]:
        return job.task.max_steps, self.run.steps, (self.outer or self.run).residual

    def advanced(self, job: Job, algebra: Algebra) -> "Single":
        """After one more round."""
        job = job.prepared(self.run.start).with_task(algebra=algebra)
        if self.outer is None:
            after = self._replace(run=round.one_round(job.task, self.run))
            return after._logged(after.running)
        after = Single(*multipliers.advanced(job, self.run, self.outer), self.log)
        assert after.outer is not None
        return after._logged(after.running & (after.outer.count > self.outer.count))

    def _logged(self, wanted: Any) -> "Single":
        if self.log is None:
            return self
        run, outer = self.run, self.outer
        value = run.point.value if outer is None else outer.value
        entry = History(run.steps, self.evaluations, value, (outer or run).residual)
        return self._replace(log=self.log.added(entry, wanted))

    def outcome(self) -> Outcome:
        run, outer = self.run, self.outer
        status, probe = (outer or run).status, run.probe
        doubt = Doubt(
            is_raised=run.doubtful | (run.start.dtype == jnp.float32),
            start=run.start,
            start_value=run.start_value,
            size=run.size,
            direction=probe.direction,
            curvature=probe.curvature,
            unsettled=run.unsettled,
            concave=run.concave,
            perfect=jnp.zeros((), bool),
        )
        doubt = doubt if outer is None else multipliers.doubt(doubt, run, outer)
        return Outcome(
            x=run.point.x,
            scale=run.scale,
            smoothings=() if outer is None else outer.smoothings,
            residual=(outer or run).residual,
            steps=run.steps,
            evaluations=self.evaluations,
            status=status,
            blamed=run.start.filled(False, bool),
            doubt=doubt._replace(is_raised=doubt.is_raised & (status != int(Status.NONFINITE))),
        )

    def ending(self) -> tuple[Outcome, Log | None]:
        return self.outcome(), self.log

    @staticmethod
    def examined(job: Job, ending: tuple[Outcome, Log | None]) -> tuple[Outcome, Log | None]:
        return examination.examined(job, ending[0]), ending[1]

    @staticmethod
    def finished(job: Job, ending: tuple[Outcome, Log | None]) -> tuple[Result, Vector]:
        outcome, log = ending
        result = result_of(job, outcome)
        if log is not None:
            last = History(result.steps, result.evaluations, result.value, result.residual)
            result = result._replace(history=log.added(jax.lax.stop_gradient(last)).entries)
        return job.reported.cast(result), outcome.blamed
