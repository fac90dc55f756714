"""Masked weight decay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.hyperparameters import NONNEGATIVE, ScalarOrSchedule, is_traced, schedule
from nesterov_optax._core.trees import Tree, cast, checked_params, working_dtype


def weight_decay_rule(
    weight_decay: ScalarOrSchedule | None, mask: Any
) -> Callable[[Tree, Tree, jax.Array], Tree]:
    """Returns `(gradients, params, count) -> weight_decay * params`, with None for a 0 leaf."""
    if isinstance(mask, bool | np.generic | np.ndarray | jax.Array):
        # This is what a mask function returns once it has been called on a step count.
        raise ValueError(
            "`mask` must be a tree of booleans or a function that returns one, got a single"
            " value. `optax.inject_hyperparams` takes a function for a schedule unless it is given"
            ' `static_args=("mask",)`. To decay every leaf or none, leave `mask` out.'
        )
    strength_at = schedule("weight_decay", 0 if weight_decay is None else weight_decay, NONNEGATIVE)

    def terms(gradients: Tree, params: Tree, count: jax.Array) -> Tree:
        strength = strength_at(count)
        if isinstance(strength, float) and strength == 0:
            return jax.tree.map(lambda _: None, gradients)
        params = checked_params(params, gradients, "`weight_decay`")

        def term(selected: Any, gradient: jax.Array, param: jax.Array) -> jax.Array | None:
            if not (is_traced(selected) or np.asarray(selected)):
                return None
            dtype = working_dtype(gradient.dtype, param.dtype)
            decay = cast(strength, dtype) * param.astype(dtype)
            return jnp.where(selected, decay, 0) if is_traced(selected) else decay

        return jax.tree.map(term, _selection(mask, params), gradients, params)

    return terms


def kernels(params: Tree) -> Tree:
    """The mask of the leaves with two or more axes."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def plus(leaf: jax.Array, term: jax.Array | None) -> jax.Array:
    """Adds a leaf of `weight_decay_rule`'s result."""
    if term is None:
        return leaf
    dtype = working_dtype(leaf.dtype, term.dtype)
    return leaf.astype(dtype) + term.astype(dtype)


def _selection(mask: Any, params: Tree) -> Tree:
    """One boolean for each leaf of `params`."""
    if mask is None:
        mask = True
    # A callable pytree of booleans, such as an equinox module, is a mask and not a function.
    elif callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    for flag in jax.tree.leaves(mask):
        if np.ndim(flag) or not (is_traced(flag) or np.asarray(flag).item() in (True, False)):
            raise ValueError(f"`mask` selects whole leaves: give each a boolean, not {flag!r}.")
    try:
        return jax.tree.broadcast(mask, params)
    except ValueError as error:
        raise ValueError(
            f"`mask` must have the structure of `params`, or of a prefix of it. {error}"
        ) from None
