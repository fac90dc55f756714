"""`accelerate`: Nesterov momentum around any optax optimizer."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from nesterov_optax import points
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
    Scalar,
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    copied,
    float_arrays,
    holds,
    scalar_dtype,
    widened,
)
from nesterov_optax._core.vectors import combine
from nesterov_optax.training import replicas, wrapping
from nesterov_optax.training.accumulators import velocity_at_rest
from nesterov_optax.training.averaging import AverageState, displaced


class AccelerateState(NamedTuple):
    outer_count: jax.Array
    steps_into_period: jax.Array
    outer_anchor: Tree
    outer_velocity: Tree
    inner_state: Any

    def layout(self) -> Tree:
        return self.outer_anchor

    def locate(self, params: Tree, request: points.Request) -> Tree:
        if request.scale is not None and request.check:
            raise ValueError(
                "`reduce_on_plateau` after `accelerate` rescales the jump to its anchor. Chain it"
                " inside `inner` instead."
            )
        return points.locate(self.inner_state, params, request._replace(scale=None))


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
            The replicas must start from equal parameters.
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
            if skip_nonfinite and replicas.may_skip(inner_state):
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

        numbers = rate_at(count), momentum_at(count), momentum_at(next_count)
        anchor, velocity, gathered = _outer_step(ends, anchor, old, drift_from, numbers)
        step, stepped_state = inner_step(after(gathered, gradients))

        jumps = ends if missed is None else ends | missed
        jump = optax.tree.sub(anchor, widen(here))
        stepped_state = wrapping.without_cached_values(jumps, stepped_state)
        if holds(stepped_state, AverageState):
            stepped_state = displaced(stepped_state, jumps, optax.tree.sub(jump, widen(step)))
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
    numbers: tuple[Scalar, Scalar, Scalar],
) -> tuple[Tree, Tree, jax.Array]:
    """The anchor and the velocity, which change if the period `ends`, and a token for `after`.

    Since d = b⁺ − μb, the step is a ← (a + ημb) − η(1 + μ)b⁺. In that order each stage overwrites
    one vector, and XLA needs no temporary for d.
    """
    rate, decay, next_decay = (jnp.asarray(number, scalar_dtype(anchor)) for number in numbers)
    widen = functools.partial(optax.tree.cast_like, other_tree=anchor)
    advanced, _ = run_if(ends, lambda a: combine((1, a), (rate * decay, widen(old))), anchor)

    def gather(stored: Tree) -> Tree:
        drift = drift_from(combine((1, advanced), (-rate * decay, widen(stored))))
        return optax.tree.cast_like(combine((decay, widen(stored)), (1, drift)), stored)

    velocity, gathered = run_if(ends, gather, old)
    back = -rate * (1 + next_decay)
    anchor, _ = run_if(ends, lambda a: combine((1, a), (back, widen(velocity))), advanced)
    return anchor, velocity, gathered
