"""`accelerate`: Nesterov momentum around any optax optimizer."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax import points
from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    ScalarOrSchedule,
    is_traced,
    schedule,
    whole_number,
)
from nesterov_optax._core.tracing import after, run_if
from nesterov_optax._core.trees import (
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    copied,
    float_arrays,
    scalar_dtype,
    widened,
    zeros,
)
from nesterov_optax._core.vectors import combine
from nesterov_optax.prox.base import HasProx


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
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` as usual, and takes an outer Nesterov step after every `period` of its steps.

    With the anchor a, where the period began, and the point w that `inner` has reached:

        d = a − w        b ← μ_k b + d        a ← a − η_k (d + μ_{k+1} b)        params ← a

    The inner state is never reset. `inner.update` must be pure, as optax requires: the last step of
    a period evaluates it twice, which lets XLA fuse all the other steps.

    Args:
        inner: Any optimizer without a prox. Extra arguments of `update` are passed on to it.
        period: The number of inner steps to an outer one.
        learning_rate: η, a number or a schedule over outer steps.
        momentum: μ in [0, 1), a number or a schedule over outer steps.
        axis_name: A mapped axis over which d is averaged, the only communication. This is DiLoCo.
            The replicas must start from equal parameters.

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
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"`inner` must be an optimizer, such as `optax.adamw(1e-3)`, got {inner!r}."
        )
    inner = optax.with_extra_args_support(inner)
    if not is_traced(period):
        period = whole_number("period", period, 1)
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    momentum_at = schedule("momentum", momentum, MOMENTUM)

    def init(params: Tree) -> AccelerateState:
        anchor = copied(widened(float_arrays(params, "params")))
        velocity = jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), anchor)
        inner_state = inner.init(params)
        _refuse_prox(inner_state)
        outer_count, steps_into_period = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return AccelerateState(outer_count, steps_into_period, anchor, velocity, inner_state)

    def update(
        updates: Tree, state: AccelerateState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, AccelerateState]:
        check_state(state, AccelerateState)
        gradients = checked_gradients(updates, state.outer_anchor)
        here = checked_params(params, gradients, "`accelerate`")
        widen = functools.partial(optax.tree.cast_like, other_tree=state.outer_anchor)
        count, next_count = state.outer_count, optax.safe_increment(state.outer_count)
        ends = state.steps_into_period + 1 >= period

        rate, decay = (jnp.asarray(at(count), scalar_dtype(here)) for at in (rate_at, momentum_at))
        next_decay = jnp.asarray(momentum_at(next_count), rate.dtype)

        def inner_step(gradients: Tree) -> Any:
            return inner.update(gradients, state.inner_state, params, **extra_args)

        # Weights are often loaded after `init`, so the first anchor is taken from the first call.
        is_first = (count == 0) & (state.steps_into_period == 0)
        anchor, _ = run_if(is_first, lambda _: copied(widen(here)), state.outer_anchor)

        # Since d = b⁺ − μb, the outer step is a ← (a + ημb) − η(1 + μ)b⁺. In that order each
        # stage overwrites one vector, and XLA needs no temporary for d.
        old = state.outer_velocity
        lent, _ = run_if(ends, lambda a: combine((1, a), (rate * decay, old)), anchor)

        def gather(velocity: Tree) -> Tree:
            # Evaluated afresh: handing the inner step in would write it to memory at every call.
            moved = widen(inner_step(gradients)[0])
            drift = combine((1, lent), (-1, widen(here)), (-rate * decay, velocity), (-1, moved))
            if axis_name is not None:
                drift = jax.lax.pmean(drift, axis_name)
            return combine((decay, velocity), (1, drift))

        velocity, gathered = run_if(ends, gather, old)
        anchor, _ = run_if(
            ends, lambda a: combine((1, a), (-rate * (1 + next_decay), velocity)), lent
        )
        step, inner_state = inner_step(after(gathered, gradients))

        jump = optax.tree.cast_like(optax.tree.sub(anchor, widen(here)), gradients)
        return optax.tree.where(ends, jump, optax.tree.cast_like(step, gradients)), AccelerateState(
            outer_count=jnp.where(ends, next_count, count),
            steps_into_period=jnp.where(ends, 0, state.steps_into_period + 1),
            outer_anchor=anchor,
            outer_velocity=velocity,
            inner_state=_without_cached_values(ends, inner_state),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _without_cached_values(jumped: jax.Array, inner_state: Any) -> Any:
    """A line search keeps the value where it ended. Infinity tells optax to compute it again."""

    def is_search(node: Any) -> bool:
        searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return isinstance(node, searches)

    def forget(node: Any) -> Any:
        return (
            node._replace(value=jnp.where(jumped, jnp.inf, node.value)) if is_search(node) else node
        )

    return jax.tree.map(forget, inner_state, is_leaf=is_search)


def _refuse_prox(inner_state: Any) -> None:
    def is_marker(node: Any) -> bool:
        return isinstance(node, HasProx)

    if any(map(is_marker, jax.tree.leaves(inner_state, is_leaf=is_marker))):
        raise ValueError(
            "`inner` has a `prox`, whose zeros and bounds the outer step would not respect. Use the"
            " convex method alone: it is already accelerated."
        )
