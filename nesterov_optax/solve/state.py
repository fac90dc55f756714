"""What a solve carries from one phase to the next. It is never stored."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from nesterov_optax._core.precision.choice import Precision
from nesterov_optax.convex.method import Rule
from nesterov_optax.solve.history import Log
from nesterov_optax.solve.krylov import Krylov
from nesterov_optax.solve.problem import Point, Problem
from nesterov_optax.solve.reported import Reported
from nesterov_optax.solve.scaling import Scale
from nesterov_optax.solve.terms import Term
from nesterov_optax.solve.vector import Vector

_State = TypeVar("_State")


class Phase(enum.IntEnum):
    """In the order of a round: a stage of the method's steps, then Newton's corrections."""

    NEXT_ROUND = enum.auto()
    RESTART = enum.auto()  # the method, at a new point or in a new scale
    ACCELERATE = enum.auto()  # a stage of it
    BEGIN_VERIFY = enum.auto()  # sets up the verification
    EVALUATE = enum.auto()  # the objective at a trial point, for one of the next three
    ACCEPT_STAGE = enum.auto()  # keeps or undoes a stage
    SEARCH = enum.auto()  # along Newton's correction
    VERIFY = enum.auto()  # tests both sides of a candidate solution
    SCALE = enum.auto()
    PREPARE = enum.auto()  # Newton's system, for the correction or the probe
    SOLVE = enum.auto()
    DONE = enum.auto()


class InnerGoal(NamedTuple):
    """How well one round of the method of multipliers is to be solved."""

    gain: jax.Array  # in value: a correction that promises less ends it
    min_curvature: jax.Array  # the least curvature to allow for, in scaled units
    inner_steps: jax.Array  # of the method
    newton_budget: jax.Array  # the iterations of Newton's corrections after them, if any
    deadline: jax.Array  # the count of steps at which both are spent
    probed: jax.Array  # whether it measures the least curvature, as the last round must
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """What stays the same during a solve."""

    problem: Problem
    rule: Rule
    tol: Any
    max_steps: Any
    precision: Precision = dataclasses.field(metadata={"static": True})
    reported: Reported = dataclasses.field(metadata={"static": True})
    terms: tuple[Term, ...] = ()
    inner: Any = None  # an `InnerGoal`, if the objective is an augmented Lagrangian
    # Whether float32 has rounded the data, so that columns depend on each other only that exactly.
    rounded: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether the solve's float32 cannot tell the data apart, as a response of 10⁷ ± 1.
    blurred: bool = dataclasses.field(default=False, metadata={"static": True})
    history: bool = dataclasses.field(default=False, metadata={"static": True})
    throw: bool = dataclasses.field(default=False, metadata={"static": True})  # in derivatives

    def replace(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)


def prepared(task: Task, x: Vector) -> Task:
    problem = task.problem.prepared(x)
    return task.replace(problem=problem, max_steps=jnp.asarray(task.max_steps, jnp.int32))


class Stage(NamedTuple):
    """Consecutive steps of the method, in the units that it works in."""

    lookahead: Vector
    state: Any
    best: Vector  # where it ends, in the user's units
    lowest: jax.Array
    stale: jax.Array  # whether the point or the scale has changed, so that the method restarts
    length: jax.Array
    remaining: jax.Array
    midway: Any = None  # `lowest` after half of it, on an augmented Lagrangian


class Line(NamedTuple):
    """The arc prox_t(origin + t·bias + α·step), which keeps zeros and bounds exact.

    In the search t = α, so that the arc starts at the point.
    """

    origin: Vector
    bias: Vector  # the subgradient of h there, which the prox takes off again
    step: Vector
    subgradient: Vector  # of f + h at the origin
    kink: jax.Array  # the least α at which an entry meets a zero or a bound
    length: jax.Array  # α
    tries: jax.Array
    moved: jax.Array  # the last α that was accepted, or 0


class End(NamedTuple):
    length: jax.Array
    value: jax.Array
    slope: jax.Array


class Bracket(NamedTuple):
    """Around the lowest point of a line."""

    origin: End
    low: End
    high: End


class Trial(NamedTuple):
    """A point of the line."""

    point: Point
    h_subgradient: Vector  # there
    slope: jax.Array  # of f + h there, times the way from the origin
    first_slope: jax.Array  # likewise at the origin
    tangent: jax.Array  # the rise of f from the current point, if it were linear


class Correction(NamedTuple):
    """What the last Newton system showed. Lengths are in the scaled norm."""

    distance: jax.Array  # the stopping rule's numerator
    size: jax.Array  # its denominator
    gradient_norm: jax.Array  # the norm of the gradient mapping
    gain: jax.Array  # the most that the value may still fall, on an augmented Lagrangian
    forcing: jax.Array  # the share of `gradient_norm` that the system may leave unsolved
    cg_residual: jax.Array  # the norm of the system's residual
    least_curvature: jax.Array  # the least curvature along the corrections, in this scale
    unconverged: Vector  # the entries that it changes by more than a small relative amount
    below_rounding: jax.Array  # whether rounding could explain all of the predicted decrease
    small: jax.Array  # whether it is near enough to the tolerance for the probe
    same_active_set: jax.Array  # whether the active set is the same at its end
    active_set_changed: jax.Array  # whether it is not, although it is small and probed
    descended: jax.Array  # whether the search lowered the value
    cut_short: jax.Array  # whether the search took little of it
    final: jax.Array  # whether it ends the solve, once verified
    polished: jax.Array  # corrections that were taken although the residual was within its target
    travelled: jax.Array  # since the scale was last checked, relative to the size


class Probe(NamedTuple):
    """The free direction of least curvature, from a solve with a random right-hand side."""

    wanted: jax.Array  # whether the next or current solve is the probe
    valid: jax.Array
    direction: Vector  # in u
    curvature: jax.Array
    flat: jax.Array  # whether that curvature is not positive
    complete: jax.Array  # whether its solve was, which on an augmented Lagrangian it need not be


class Sides(NamedTuple):
    """What the verification has seen along the probe's direction."""

    rising: jax.Array  # whether the objective rose at every point, for each side
    parabolic: jax.Array  # whether every slope was the one that the curvature predicts
    greatest: jax.Array  # of each side's outward slopes


class Progress(NamedTuple):
    """Records (the least value and residual so far), and the rounds in a row that set none."""

    value: jax.Array
    residual: jax.Array
    recent: jax.Array  # whether this round has set one
    idle: jax.Array
    cuts: jax.Array  # steps of this round that the search cut short
    misses: jax.Array  # corrections in a row that set none


class Run(NamedTuple):
    phase: jax.Array
    then: jax.Array  # the phase that follows EVALUATE
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    start: Vector
    start_value: jax.Array
    point: Point
    h_subgradient: Vector  # estimated there, in u: it picks the active set
    scale: Scale
    size: jax.Array  # ‖u‖ when the point was last measured
    residual: jax.Array
    free: Vector  # the entries that the prox left free then
    concave: jax.Array  # whether a solve has met negative curvature
    stage: Stage
    line: Line
    bracket: Any  # a `Bracket`, if the search is exact
    trial: Trial
    krylov: Krylov
    correction: Correction
    probe: Probe
    sides: Sides
    progress: Progress
    log: Log | None


def select(*cases: tuple[Any, Any], otherwise: Any) -> jax.Array:
    """The phase or status beside the first condition that holds."""
    chosen = jnp.asarray(int(otherwise) if isinstance(otherwise, int) else otherwise, jnp.int32)
    for condition, value in reversed(cases):
        chosen = jnp.where(condition, int(value) if isinstance(value, int) else value, chosen)
    return chosen


def repeat(
    condition: Callable[[_State], jax.Array], act: Callable[[_State], _State], state: _State
) -> _State:
    """A loop in place of a branch, which under `vmap` would run whether it is needed or not."""

    def pinned(state: _State) -> _State:
        # XLA would hoist most of the work out of a loop that seldom turns, and so always run it.
        inside = jax.lax.optimization_barrier(state)
        changed: _State = jax.tree.map(
            lambda a, b, old: old if a is b else a, act(inside), inside, state
        )
        return changed

    return jax.lax.while_loop(condition, pinned, state)
