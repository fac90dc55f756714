"""Masked weight decay that joins the gradient, as in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nesterov_optax._core.hyperparameters import NONNEGATIVE, ScalarOrSchedule, schedule
from nesterov_optax._core.trees import Tree, cast, checked_params, working_dtype


def weight_decay_rule(
    weight_decay: ScalarOrSchedule | None, mask: Any
) -> Callable[[Tree, Tree, jax.Array], Tree]:
    """Returns `(gradients, params, count) -> gradients + weight_decay * params`."""
    if isinstance(mask, bool | np.generic | np.ndarray | jax.Array):
        # This is what a mask function returns once it has been called on a step count.
        raise ValueError(
            "`mask` must be a tree of booleans or a function that returns one, got a single"
            " value. `optax.inject_hyperparams` takes a function for a schedule unless it is given"
            ' `static_args=("mask",)`. To decay every leaf or none, leave `mask` out.'
        )
    strength_at = schedule("weight_decay", 0 if weight_decay is None else weight_decay, NONNEGATIVE)

    def add_decay(gradients: Tree, params: Tree, count: jax.Array) -> Tree:
        strength = strength_at(count)
        if isinstance(strength, float) and strength == 0:
            return gradients
        params = checked_params(params, gradients, "`weight_decay`")

        def decay(selected: bool, gradient: jax.Array, param: jax.Array) -> jax.Array:
            if not selected:
                return gradient
            dtype = working_dtype(gradient.dtype, param.dtype)
            return gradient.astype(dtype) + cast(strength, dtype) * param.astype(dtype)

        return jax.tree.map(decay, _selection(mask, params), gradients, params)

    return add_decay


def _selection(mask: Any, params: Tree) -> Tree:
    """One boolean for each leaf of `params`."""
    if mask is None:
        mask = True
    # A callable pytree of booleans, such as an equinox module, is a mask and not a function.
    elif callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    for flag in jax.tree.leaves(mask):
        if np.ndim(flag) or flag not in (True, False):
            raise ValueError(f"`mask` selects whole leaves: give each a boolean, not {flag!r}.")
    try:
        return jax.tree.map(lambda flag, part: jax.tree.map(lambda _: flag, part), mask, params)
    except ValueError as error:
        raise ValueError(
            f"`mask` must have the structure of `params`, or of a prefix of it. {error}"
        ) from None
