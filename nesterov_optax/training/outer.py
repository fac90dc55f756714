"""`accelerate`: Nesterov momentum around any optax optimizer."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    ScalarOrSchedule,
    checked_optimizer,
    is_traced,
    schedule,
    whole_number,
)
from nesterov_optax._core.tracing import after, run_if
from nesterov_optax._core.trees import (
    Tree,
    cast,
    check_state,
    checked_gradients,
    checked_params,
    copied,
    float_arrays,
    widened,
)
from nesterov_optax._core.vectors import combine
from nesterov_optax.points.accessors import locate
from nesterov_optax.points.owners import owners_in
from nesterov_optax.points.states import Request, Tolerance, known_by
from nesterov_optax.training import replicas, wrapping
from nesterov_optax.training.accumulators import velocity_at_rest
from nesterov_optax.training.momentum_rules import NESTEROV, Step

_RULE = NESTEROV["gradient"]


@known_by("outer_anchor")
class AccelerateState(NamedTuple):
    outer_count: jax.Array
    steps_into_period: jax.Array
    outer_anchor: Tree
    outer_velocity: Tree
    inner_state: Any

    def tolerance(self) -> Tolerance:
        owners = owners_in(self.inner_state, check=False)
        is_averaged = owners and not any(owner.counts_on_its_updates for owner in owners)
        return Tolerance.ANYTHING if is_averaged else Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.outer_anchor

    def locate(self, params: Tree, request: Request) -> Tree:
        return locate(self.inner_state, params, request)


def accelerate(
    inner: optax.GradientTransformation,
    *,
    period: int = 20,
    learning_rate: ScalarOrSchedule = 0.5,
    momentum: ScalarOrSchedule = 0.75,
    axis_name: Hashable | None = None,
    accumulator_dtype: DTypeLike | None = None,
    skip_nonfinite: bool = True,
    lockstep: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` as usual, and takes an outer Nesterov step after every `period` of its steps.

    With the anchor a, where the period began, and the point w that `inner` has reached:

        d = a − w        b ← μ_k b + d        a ← a − η_k (d + μ_{k+1} b)        params ← a

    The inner state is never reset. `inner.update` must be pure, as optax requires: the last step of
    a period evaluates it twice, which lets XLA fuse all the other steps.

    Args:
        inner: Any optimizer without a prox or a bound. It gets the extra arguments of `update`.
        period: The number of inner steps to an outer one.
        learning_rate: η, a number or a schedule over outer steps.
        momentum: μ in [0, 1), a number or a schedule over outer steps.
        axis_name: A mapped axis over which d is averaged, the only communication. This is DiLoCo.
            Replicas that start apart have their mean for the first anchor.
        accumulator_dtype: The dtype of b. By default the parameters', and at least float32.
        skip_nonfinite: With `axis_name`, a replica whose gradient is not finite skips its inner
            step, and still counts it toward the period. An `optax.apply_if_finite` in `inner` takes
            this over.
        lockstep: Under `shard_map`, the replicas compare their counts at every step, and one whose
            state was rolled back rejoins the others. Under `vmap` they always do.

    Returns:
        A transformation whose `update` needs `params`. Its state adds two vectors to that of
        `inner`, and calls b `outer_velocity`. The accessors answer for `inner`.

    Examples:
        >>> opt = nag.accelerate(optax.sgd(0.1), period=1, learning_rate=1.0, momentum=0.9)
        >>> updates, state = opt.update(1.0, opt.init(1.0), 1.0)
        >>> print(f"{updates:.2f}")  # the first update of nesterov(0.1, 0.9)
        -0.19

    References:
        Douillard et al., DiLoCo: Distributed low-communication training of language models, 2023.
    """
    inner = checked_optimizer("inner", inner)
    wrapping.refuse_bounds(inner, "the outer step", "Chain it after `accelerate`.")
    if not is_traced(period):
        period = whole_number("period", period, 1)
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    momentum_at = schedule("momentum", momentum, MOMENTUM)
    at_rest = velocity_at_rest(accumulator_dtype, momentum_at)

    def init(params: Tree) -> AccelerateState:
        anchor = copied(widened(float_arrays(params, "params")))
        inner_state = inner.init(params)
        wrapping.refuse_prox(inner_state, "the outer step")
        if skip_nonfinite and replicas.are_separate(axis_name):
            # Skipping makes even its counts differ between replicas, and `scan` wants one type.
            either = replicas.is_finite(anchor, axis_name)
            inner_state = optax.tree.where(either, inner_state, inner_state)
        outer_count, steps_into_period = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return AccelerateState(outer_count, steps_into_period, anchor, at_rest(anchor), inner_state)

    def update(
        updates: Tree, state: AccelerateState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, AccelerateState]:
        check_state(state, AccelerateState)
        gradients = checked_gradients(updates, state.outer_anchor)
        widen = functools.partial(optax.tree.cast_like, other_tree=state.outer_anchor)
        here = checked_params(params, gradients, "`accelerate`")
        count, steps, anchor, old, inner_state = state

        # Weights are often loaded after `init`, so the first anchor is taken from the first call.
        anchor, _ = run_if((count == 0) & (steps == 0), lambda _: copied(widen(here)), anchor)
        is_taken = missed = None
        if axis_name is not None:
            replicas.refuse_outer_skipping(axis_name)
            if skip_nonfinite and not replicas.skips_by_itself(inner_state):
                is_taken = replicas.is_finite(gradients, axis_name)
            if lockstep or not replicas.are_separate(axis_name):
                count, steps, (anchor, old) = replicas.caught_up(
                    count, steps, (anchor, old), axis_name
                )
                missed = count > state.outer_count
        next_count, ends = optax.safe_increment(count), steps + 1 >= period

        def inner_step(gradients: Tree) -> Any:
            stepped = inner.update(gradients, inner_state, here, **extra_args)
            if is_taken is None:
                return stepped
            skipped = optax.tree.zeros_like(stepped[0]), inner_state
            return optax.tree.where(is_taken, stepped, optax.tree.cast_like(skipped, stepped))

        def drift_from(start: Tree) -> Tree:
            # Evaluated afresh: handing the inner step in would write it to memory at every call.
            drift = combine((1, start), (-1, widen(here)), (-1, widen(inner_step(gradients)[0])))
            if missed is not None:  # its point belongs to an earlier period
                drift = jax.tree.map(lambda leaf: jnp.where(missed, 0, leaf), drift)
            return drift if axis_name is None else jax.lax.pmean(drift, axis_name)

        if axis_name is not None:
            anchor = replicas.agreed(ends & (count == 0), anchor, axis_name)
        numbers = Step(rate_at(count), momentum_at(count), momentum_at(next_count))
        anchor, velocity, gathered = _outer_step(ends, anchor, old, drift_from, numbers)
        step, stepped_state = inner_step(after(gathered, gradients))

        jumps = ends if missed is None else ends | missed
        jump = optax.tree.sub(anchor, widen(here))
        stepped_state = wrapping.without_cached_values(jumps, stepped_state)
        jump, step = (optax.tree.cast_like(tree, gradients) for tree in (jump, step))
        return optax.tree.where(jumps, jump, step), AccelerateState(
            outer_count=jnp.where(ends, next_count, count),
            steps_into_period=jnp.where(ends, 0, steps + 1),
            outer_anchor=anchor,
            outer_velocity=velocity,
            inner_state=stepped_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _outer_step(
    ends: jax.Array,
    anchor: Tree,
    old: Tree,
    drift_from: Callable[[Tree], Tree],
    numbers: Step,
) -> tuple[Tree, Tree, jax.Array]:
    """The anchor and the velocity, which change if the period `ends`, and a token for `after`.

    The rule is linear, and d is b⁺ less what b⁺ would be without it. So the anchor takes b's part
    of the update, then b becomes b⁺, and the anchor takes the rest. In that order each stage
    overwrites one vector, and XLA needs no temporary for d.
    """

    def step_for(leaf: jax.Array) -> Step:
        return Step(*(cast(number, leaf.dtype) for number in numbers))

    def of_old(a: jax.Array, b: jax.Array) -> jax.Array:
        step, nothing = step_for(a), jnp.zeros((), a.dtype)
        return _RULE.update(step, -_RULE.velocity(step, nothing, b.astype(a.dtype)), nothing)

    def of_new(a: jax.Array, b: jax.Array) -> jax.Array:
        return _RULE.update(step_for(a), b.astype(a.dtype), b.astype(a.dtype))

    def moved(point: Tree, part: Callable[..., jax.Array], velocity: Tree, sign: int = 1) -> Tree:
        return combine((1, point), (sign, jax.tree.map(part, point, velocity)))

    def gather(stored: Tree) -> Tree:
        def of_leaf(d: jax.Array, b: jax.Array) -> jax.Array:
            return _RULE.velocity(step_for(d), d, b.astype(d.dtype)).astype(b.dtype)

        return jax.tree.map(of_leaf, drift_from(moved(advanced, of_old, stored, -1)), stored)

    advanced, _ = run_if(ends, lambda a: moved(a, of_old, old), anchor)
    velocity, gathered = run_if(ends, gather, old)
    anchor, _ = run_if(ends, lambda a: moved(a, of_new, velocity), advanced)
    return anchor, velocity, gathered
