"""The secular equation, to which a Euclidean norm leads once each entry has its own scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import ratio, root
from nesterov_optax.prox.base import Axis, largest_of, total_of


class Grouping(NamedTuple):
    """Reductions over each group, whose results broadcast against its entries."""

    total: Callable[[Tree], jax.Array]
    largest: Callable[[Tree], jax.Array]


def along(axis: Axis) -> Grouping:
    return Grouping(lambda tree: total_of(tree, axis), lambda tree: largest_of(tree, axis))


def secular_root(sizes: Tree, poles: Tree, groups: Grouping) -> jax.Array:
    """For each group, the least s ≥ 0 with ‖sizes/(s + poles)‖ ≤ 1. Both trees are non-negative.

    Newton's method on the norm's reciprocal rises to it steadily (Moré and Sorensen, 1983).
    """

    def improved(s: jax.Array, sizes: Tree, poles: Tree) -> jax.Array:
        shares = jax.tree.map(lambda a, b: ratio(a, s + b, 0.0) ** 2, sizes, poles)
        squared = groups.total(shares)
        slope = groups.total(jax.tree.map(lambda q, b: ratio(q, s + b, 0.0), shares, poles))
        return s + ratio((root(squared) - 1) * squared, slope, 0.0)

    fixed = jax.lax.stop_gradient((sizes, poles))

    def rise(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        s = jnp.maximum(carry[0], improved(carry[0], *fixed))
        return s, jnp.any(s > carry[0])

    # Below this, one entry alone is too large.
    start = jnp.maximum(groups.largest(jax.tree.map(jnp.subtract, *fixed)), 0)
    s, _ = jax.lax.while_loop(lambda carry: carry[1], rise, (start, ~jnp.all(jnp.isnan(start))))
    # Each step at the root doubles the order to which its derivatives are right.
    refined = improved(improved(s, sizes, poles), sizes, poles)
    return jnp.where((s > 0) & (refined > 0), refined, s)
