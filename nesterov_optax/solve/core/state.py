"""What a solve carries from one round to the next. It is never stored."""

import dataclasses
from typing import Any, NamedTuple

import jax

from nesterov_optax.convex.method import Rule
from nesterov_optax.solve.core.dense.factors import Factor
from nesterov_optax.solve.core.problem import Point, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.vector import Vector


@dataclasses.dataclass(frozen=True)
class Algebra:
    """How a compiled round solves Newton's system."""

    capacity: int  # the entries whose Hessian it holds: all, a working set, or none
    krylov: bool  # whether it has conjugate gradients

    def serves(self, needs_krylov: Any, overflowed: Any) -> Any:
        return self.capacity == 0 or (self.krylov | ~needs_krylov) & ~overflowed


class Goal(NamedTuple):
    """Ends a solve by its value, for an objective whose minimizer need not be well determined."""

    gain: jax.Array  # a correction that promises less ends it
    stage: jax.Array  # the method's steps before the first correction
    curvature: jax.Array  # the least to allow for, until that is measured
    strict: jax.Array  # whether it must be measured
    perfect: jax.Array  # whether the value is 0 but for rounding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """What stays the same during a solve."""

    problem: Problem
    rule: Rule | None  # None if no stage runs
    tol: Any
    max_steps: Any
    algebra: Algebra = dataclasses.field(metadata={"static": True})
    goal: Goal | None = None

    @property
    def has_stages(self) -> bool:
        """A working set has none, since they would free the entries outside it."""
        return self.rule is not None and self.algebra.capacity in (0, self.problem.layout.size)

    def replace(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)


class Probe(NamedTuple):
    """Newton's system solved for a random target, which brings out the least curved direction."""

    direction: Vector  # in u, of length 1
    response: Vector  # the change of the gradient along it, by the Hessian in use
    unit: jax.Array  # the size of that change in each entry
    curvature: jax.Array  # λ: 0 if rounding could explain it, and infinite if nothing is free
    valid: jax.Array  # whether it was finished, and near the present point


class Correction(NamedTuple):
    """Newton's step, in u."""

    end: Vector  # with exact zeros and bounds
    step: Vector  # Δ
    subgradient: Vector  # of h, at the end
    slope: jax.Array  # of f + h along Δ, at the point
    curvature: jax.Array  # of f along Δ
    size: jax.Array  # ‖u‖
    length: jax.Array  # ‖Δ‖
    distance: jax.Array  # the most that the answer may be away, or infinity
    gain: jax.Array  # the most that the value may still fall, or infinity
    uncurved: jax.Array  # whether f has no curvature in a free entry


class Trial(NamedTuple):
    """Where a correction has led or, for the last one, the point of the check."""

    point: Point
    share: jax.Array  # of the correction
    lost: jax.Array  # the share of the gain that the quadratic model promised in vain
    accepted: jax.Array
    evaluations: jax.Array


class Model(NamedTuple):
    """The Hessian that is held, and its factorization."""

    slots: jax.Array  # the entries of the working set, and past them an index out of range
    hessian: jax.Array  # in u, on the slots
    stale: jax.Array
    step_size: jax.Array  # at which gradient steps on it are stable
    damping: jax.Array
    factor: Factor  # of Newton's system
    factored: jax.Array  # the free entries and the damping that it was made for
    rejections: jax.Array  # steps in a row
    refutations: jax.Array  # times in a row that the last check has failed


class Pace(NamedTuple):
    """What sets the work of the next stage, and of conjugate gradients."""

    stage: jax.Array  # the steps of the next stage
    due: jax.Array  # whether the next round has one
    late_gain: jax.Array  # over the second half of the last
    travelled: jax.Array  # since the scale was measured, relative to ‖u‖
    has_slid: jax.Array  # along a level line
    free: Vector  # the entries that the prox left free in the last round
    target: jax.Array  # the norm of the last system's right-hand side
    unsolved: jax.Array  # and of its residual
    curvature: jax.Array  # the least along which a correction has gone


class Run(NamedTuple):
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    start: Vector
    start_value: jax.Array
    point: Point
    scale: Scale
    size: jax.Array  # ‖u‖ at the last correction
    length: jax.Array  # of the last correction
    was_exact: jax.Array  # whether that was solved, undamped and taken
    descended: jax.Array  # whether it lowered the value
    residual: jax.Array
    record: jax.Array  # the least length so far
    lowest: jax.Array  # the least value so far
    idle: jax.Array  # rounds since the last record in length or value
    was_refuted: jax.Array  # whether the check of a last correction has ever failed
    concave: jax.Array  # whether negative curvature has been seen
    needs_krylov: jax.Array  # whether the Hessian that is held will not do
    overflowed: jax.Array  # whether more entries are free than the working set holds
    doubtful: jax.Array  # whether it ended where f is no parabola, so that it must be examined
    unsettled: Vector  # the entries that still move, or have lost their curvature
    probe: Probe
    model: Model | None
    pace: Pace
