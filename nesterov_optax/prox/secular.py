"""The secular equation, to which a Euclidean norm leads once each entry has its own scale."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import ratio, root
from nesterov_optax.prox.base import Axis, largest_of, total_of


def secular_root(sizes: Tree, poles: Tree, axis: Axis) -> jax.Array:
    """The least s ≥ 0 with ‖sizes/(s + poles)‖ ≤ 1, for non-negative trees.

    Newton's method on the norm's reciprocal rises to it steadily (Moré and Sorensen, 1983).
    """

    def improved(s: jax.Array, sizes: Tree, poles: Tree) -> jax.Array:
        shares = jax.tree.map(lambda a, b: ratio(a, s + b, 0.0) ** 2, sizes, poles)
        squared = total_of(shares, axis)
        slope = total_of(jax.tree.map(lambda q, b: ratio(q, s + b, 0.0), shares, poles), axis)
        return s + ratio((root(squared) - 1) * squared, slope, 0.0)

    fixed = jax.lax.stop_gradient((sizes, poles))

    def rise(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        s = jnp.maximum(carry[0], improved(carry[0], *fixed))
        return s, jnp.any(s > carry[0])

    # Below this, one entry alone is too large.
    start = jnp.maximum(largest_of(jax.tree.map(jnp.subtract, *fixed), axis), 0)
    s, _ = jax.lax.while_loop(lambda carry: carry[1], rise, (start, ~jnp.all(jnp.isnan(start))))
    # Each step at the root doubles the order to which its derivatives are right.
    refined = improved(improved(s, sizes, poles), sizes, poles)
    return jnp.where((s > 0) & (refined > 0), refined, s)
