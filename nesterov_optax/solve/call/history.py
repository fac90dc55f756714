"""Keeps the value and the residual at each check, in arrays of a fixed length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import DType
from nesterov_optax.solve.result import History

LENGTH = 4096  # a solve seldom has a hundred checks; beyond this many, each overwrites the last


class Log(NamedTuple):
    entries: History
    filled: jax.Array

    @staticmethod
    def empty(dtype: DType) -> "Log":
        counts, numbers = jnp.full(LENGTH, -1, jnp.int32), jnp.full(LENGTH, jnp.nan, dtype)
        return Log(History(counts, counts, numbers, numbers), jnp.zeros((), jnp.int32))

    def added(self, entry: History, wanted: Any = True) -> "Log":
        index = jnp.where(wanted, jnp.minimum(self.filled, LENGTH - 1), LENGTH)

        def put(column: jax.Array, number: jax.Array) -> jax.Array:
            return column.at[index].set(number.astype(column.dtype), mode="drop")

        entries = jax.tree.map(put, self.entries, entry)
        return Log(entries, self.filled + jnp.asarray(wanted, jnp.int32))


def trimmed(history: History) -> History:
    """Without its padding, where that is known."""
    if is_traced(history.steps):
        return history
    # On the host, since each new length would otherwise be compiled.
    kept = jax.device_get(history)
    return History(*(jax.device_put(column[kept.steps >= 0]) for column in kept))
