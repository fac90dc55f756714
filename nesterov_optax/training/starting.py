"""Starts a momentum method with a velocity, in either convention."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree, check_alike, inexact_arrays
from nesterov_optax._core.vectors import combine, dot
from nesterov_optax.points.accessors import eval_params
from nesterov_optax.points.states import is_ours, method_states
from nesterov_optax.training.momentum_states import MomentumState


def in_motion(
    optimizer: optax.GradientTransformation, iterate: Tree, velocity: Tree
) -> tuple[Tree, Any]:
    """The `params` and state of a run that has come to `iterate` by the displacement `velocity`.

    A state holds neither η nor β, so two trial steps from the origin measure them.
    """
    velocity = inexact_arrays(velocity, "velocity")
    check_alike(velocity, "velocity", iterate, "`params`", "It is their last displacement.")
    state, zeros = optimizer.init(iterate), optax.tree.zeros_like(iterate)
    ones, own = optax.tree.ones_like(iterate), _momentum_state(state)

    def holding(stored: Tree, factor: Any) -> Any:
        stored = optax.tree.cast_like(stored, own.velocity)
        moving = type(own)(own.count, stored, jnp.asarray(factor, own[2].dtype))
        return jax.tree.map(lambda x: moving if is_ours(x) else x, state, is_leaf=is_ours)

    def size(tree: Tree) -> jax.Array:
        return dot(optax.tree.cast_like(tree, ones), ones)

    moved, pushed = optimizer.update(ones, state, zeros)
    # The displacement for each unit of the stored velocity: −η or 1.
    unit = size(eval_params(pushed, moved)) / size(_momentum_state(pushed).velocity)
    coasted = optimizer.update(zeros, holding(ones, 0), zeros)[1]
    momentum = size(_momentum_state(coasted).velocity) / size(ones)
    is_own_unit = "displacement" in own._fields[2]  # even at a rate of 0
    unit = jnp.ones_like(unit) if is_own_unit else unit
    if not is_traced(unit) and not abs(unit) > 0:
        raise ValueError("`velocity` needs an optimizer whose first step moves.")
    state = holding(combine((1 / unit, velocity)), momentum * unit)
    # Nesterov's `params` are the look-ahead, which is as far ahead of θ as θ is behind them.
    return optax.tree.sub(iterate, eval_params(state, zeros)), state


def _momentum_state(state: Any) -> MomentumState:
    found = method_states(state)
    if len(found) != 1 or not isinstance(found[0], MomentumState):
        raise ValueError("`velocity` needs one `nesterov` or `heavy_ball`, without a `prox`.")
    return found[0]
