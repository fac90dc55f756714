"""What `average` and `accelerate` must know about the optimizer inside them."""

import functools
import gc
import types
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import holds
from nesterov_optax.prox.base import HasProx

_HOLDERS = tuple, list, dict, types.CellType, types.MethodType, functools.partial, optax.MultiSteps


def refuse_prox(inner_state: Any, by: str) -> None:
    if holds(inner_state, HasProx):
        raise ValueError(
            f"`inner` has a `prox`, whose zeros and bounds {by} would not respect. Use that method"
            " alone, or give its leaves a group of their own in `optax.partition`."
        )


def refuse_bounds(inner: optax.GradientTransformation, by: str, advice: str) -> None:
    """`keep_params_nonnegative` has no state, so its code is sought among what `inner` holds."""
    bound = optax.keep_params_nonnegative().update.__code__
    pending: list[Any] = [inner.update]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, _HOLDERS):
            pending += gc.get_referents(node)
        elif isinstance(node, types.FunctionType):
            if node.__code__ is bound:
                raise ValueError(
                    f"`inner` has `keep_params_nonnegative`, whose bound {by} would cross. {advice}"
                )
            pending += node.__closure__ or ()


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
