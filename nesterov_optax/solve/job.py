"""What a call asks for, and where its solve ended."""

import dataclasses
from typing import Any, NamedTuple

import jax

from nesterov_optax._core.precision.choice import Precision
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.state import Algebra, Task
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.reported import Reported
from nesterov_optax.solve.terms.envelope import Smoothing, augmented
from nesterov_optax.solve.terms.term import Term

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    task: Task
    terms: tuple[Term, ...]
    precision: Precision = dataclasses.field(metadata=_STATIC)
    reported: Reported = dataclasses.field(metadata=_STATIC)
    # Each takes over where the one before falls short.
    algebras: tuple[Algebra, ...] = dataclasses.field(metadata=_STATIC)
    # Whether float32 has rounded the data, so that columns depend on each other only that exactly.
    rounded: bool = dataclasses.field(metadata=_STATIC)
    # Whether the solve's float32 cannot tell the data apart, as a response of 10⁷ ± 1.
    blurred: bool = dataclasses.field(metadata=_STATIC)
    throw: bool = dataclasses.field(metadata=_STATIC)  # in derivatives
    history: bool = dataclasses.field(default=False, metadata=_STATIC)

    def replace(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, **changes)

    def with_task(self, **changes: Any) -> "Job":
        return self.replace(task=self.task.replace(**changes))

    def prepared(self, x: Vector) -> "Job":
        max_steps = jax.numpy.asarray(self.task.max_steps, "int32")
        return self.with_task(problem=self.task.problem.prepared(x), max_steps=max_steps)

    def smoothed(self, smoothings: tuple[Smoothing, ...]) -> Problem:
        """The problem that the core solves."""
        problem = self.task.problem
        return augmented(problem, self.terms, smoothings) if self.terms else problem


class Doubt(NamedTuple):
    """What an examination needs to know of the solve."""

    is_raised: jax.Array
    start: Vector
    start_value: jax.Array
    size: jax.Array  # ‖u‖
    direction: Vector  # of least curvature
    curvature: jax.Array  # along it, or 0 if it is flat
    unsettled: Vector  # the entries that still move, or have lost their curvature
    concave: jax.Array  # whether negative curvature was seen
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms


class Outcome(NamedTuple):
    x: Vector
    scale: Scale
    smoothings: tuple[Smoothing, ...]
    residual: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    blamed: Vector  # the entries that diverge, or that have lost their effect
    doubt: Doubt
