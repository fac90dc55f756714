"""What `average` and `accelerate` must know about the optimizer inside them."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import holds
from nesterov_optax.prox.base import HasProx


def refuse_prox(inner_state: Any, by: str) -> None:
    if holds(inner_state, HasProx):
        raise ValueError(
            f"`inner` has a `prox`, whose zeros and bounds {by} would not respect. Use that method"
            " alone, or give its leaves a group of their own in `optax.partition`."
        )


def refuse_bounds(inner: optax.GradientTransformation, by: str, advice: str) -> None:
    """`keep_params_nonnegative` has no state, so it is found among the functions of `inner`."""
    pending: list[Any] = [inner.update]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, tuple | list | dict):
            pending += node.values() if isinstance(node, dict) else node
        elif inspect.isfunction(node) and node.__module__.startswith("optax."):
            if node.__qualname__.startswith("keep_params_nonnegative."):
                raise ValueError(
                    f"`inner` has `keep_params_nonnegative`, whose bound {by} would cross. {advice}"
                )
            pending += inspect.getclosurevars(node).nonlocals.values()


def without_cached_values(jumped: jax.Array, inner_state: Any) -> Any:
    """A line search keeps the value where it ended. Infinity tells optax to compute it again."""

    def is_search(node: Any) -> bool:
        searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return isinstance(node, searches)

    def forget(node: Any) -> Any:
        return (
            node._replace(value=jnp.where(jumped, jnp.inf, node.value)) if is_search(node) else node
        )

    return jax.tree.map(forget, inner_state, is_leaf=is_search)
