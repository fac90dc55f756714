"""`from_optax`: carrying a run of `optax.sgd` over to one of our momentum methods."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import checked_optimizer
from nesterov_optax._core.trees import widened
from nesterov_optax.training.momentum_states import MomentumState


def from_optax(state: Any, method: Any, steps: int) -> Any:
    """Returns `state` with each state of a momentum `optax.sgd` replaced by that of `method`.

    Whatever the wrappers around it hold, such as accumulated gradients, is kept.

    Args:
        state: The old optimizer's whole state.
        method: The `heavy_ball` or `nesterov` that takes the place of `optax.sgd`, without
            wrappers. For an `optax.partition`, it may be a dict from labels to methods. A group
            that the dict does not name is left as it is.
        steps: The number of updates that `optax.sgd` has made. Under a schedule optax counts them,
            and its count is used.

    Examples:
        >>> old = optax.sgd(0.1, 0.9, nesterov=True)
        >>> updates, state = old.update(1.0, old.init(1.0))
        >>> state = nag.from_optax(state, nag.nesterov(0.1, 0.9), steps=1)
        >>> print(f"{nag.eval_params(state, 1.0 + updates):.2f}")
        0.90
    """

    def is_replaced(node: Any) -> bool:
        is_divided = isinstance(method, Mapping) and isinstance(node, optax.PartitionState)
        return is_divided or _trace_at(node) is not None

    def replace(node: Any) -> Any:
        if not is_replaced(node):
            return node
        if (start := _trace_at(node)) is not None:
            ours = _converted(node[start:], checked_optimizer("method", method), steps)
            return (*node[:start], ours) if start else ours
        if unknown := method.keys() - node.inner_states.keys():
            raise ValueError(f"`method` names {unknown}, which are not labels of the partition.")
        groups = {name: from_optax(node.inner_states[name], method[name], steps) for name in method}
        return node._replace(inner_states=node.inner_states | groups)

    if not any(map(is_replaced, jax.tree.leaves(state, is_leaf=is_replaced))):
        raise ValueError(
            f"`state` (a {type(state).__name__}) holds no momentum of `optax.sgd`. Of a partition,"
            " name only the groups that have one. Restore a checkpoint with the old optimizer's"
            " `init(params)` as its target."
        )
    return jax.tree.map(replace, state, is_leaf=is_replaced)


def _trace_at(node: Any) -> int | None:
    """Where the momentum is in a chain. `method` takes the place of that link and the rest."""
    links = enumerate(node) if type(node) is tuple else ()
    return next((place for place, link in links if isinstance(link, optax.TraceState)), None)


def _converted(old: Any, method: optax.GradientTransformation, steps: int) -> Any:
    """One step from rest, with optax's trace as the gradient, gives the state that follows it."""
    trace, rate = widened(old[0].trace), old[-1]
    rest = method.init(trace)
    if not isinstance(rest, MomentumState):
        raise ValueError(
            "`method` must be a `heavy_ball` or `nesterov`, without a `prox` or wrappers. The"
            " wrappers' states are taken from `state`."
        )
    count = jnp.asarray(rate.count if isinstance(rate, optax.ScaleByScheduleState) else steps, "i")
    before = rest._replace(count=jnp.maximum(count - 1, 0))
    return method.update(trace, before, optax.tree.zeros_like(trace))[1]._replace(count=count)
