"""`largest` of two like trees at once. On a CPU, a short leaf takes one kernel, not six."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import Tree, scalar_dtype
from nesterov_optax._core.vectors import largest

_SHORT = 2048  # the shared kernel is sequential, so longer leaves keep XLA's own reduction


@jax.custom_jvp
def largest_of_each(a: Tree, b: Tree) -> list[jax.Array]:
    """`[largest(a), largest(b)]`."""
    dtype = scalar_dtype(a)
    tops = [jnp.zeros((), dtype)] * 2
    for leaves in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        tops = _maxima(tops, [top.astype(dtype) for top in _of_leaves(leaves)])
    return tops


@largest_of_each.defjvp
def _largest_of_each_jvp(primals: Any, tangents: Any) -> Any:
    # JAX's own rule for a reduction with several outputs fails when some of them are constant.
    return jax.jvp(lambda a, b: [largest(a), largest(b)], primals, tangents)


def _of_leaves(leaves: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
    if any(x.ndim == 0 or x.size > _SHORT or any(jax.typeof(x).sharding.spec) for x in leaves):
        return [largest(x) for x in leaves]
    moduli = [jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)) for x in leaves]
    starts = [np.zeros((), x.dtype) for x in moduli]
    return list(jax.lax.reduce(moduli, starts, _maxima, range(leaves[0].ndim)))


def _maxima(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
    return [jnp.maximum(x, y) for x, y in zip(a, b, strict=True)]
