"""`upgrade`: a state that any release saved, as today's optimizer takes it."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.containers import (
    Address,
    address,
    as_dicts,
    children,
    is_leaf,
    nnx_if_model,
    unboxed,
)
from nesterov_optax._core.hyperparameters import checked_optimizer
from nesterov_optax._core.trees import Tree
from nesterov_optax.points.accessors import gathered
from nesterov_optax.points.states import Request, recognized
from nesterov_optax.training.average_states import AverageState, Lag, PointAverageState


def upgrade(saved: Any, optimizer: Any, params: Tree) -> Any:
    """Returns the state in a checkpoint of any release, for `optimizer` to go on from.

    Args:
        saved: The optimizer's whole state, restored without a target, as by orbax or
            `flax.serialization.msgpack_restore`. It may already be in today's format.
        optimizer: The same optimizer with the same wrappers, or an `nnx.Optimizer`.
        params: The parameters that were saved with that state, as `init` takes them, or the nnx
            model that holds them. An old average's θ is found from them.

    Returns:
        A state with the types and shardings of `optimizer.init(params)`. For the saved `nnx.state`
        of an `nnx.Optimizer`, it is what `nnx.update(optimizer, ·)` takes.

    Raises:
        ValueError: If an array of `saved` has no place in that state, or one is missing.

    Examples:
        >>> from flax import serialization
        >>> opt = optax.MultiSteps(nag.averaged_adamw(0.1), 2)
        >>> saved = serialization.to_state_dict(opt.init(1.0))
        >>> print(type(nag.upgrade(saved, opt, 1.0)).__name__)
        MultiStepsState
    """
    saved, is_nnx = recognized(saved), hasattr(optimizer, "opt_state")
    if nnx := nnx_if_model(params):
        params = nnx.state(params, optimizer.wrt if is_nnx else nnx.Param)
    like = optimizer.opt_state if is_nnx else checked_optimizer("optimizer", optimizer).init(params)
    given = {address(path): leaf for path, leaf in jax.tree.leaves_with_path(unboxed(params))}
    if is_nnx and isinstance(saved, dict) and "opt_state" in saved:
        whole = _filled({"opt_state": like, "step": optimizer.step}, saved, given, "saved")
        return sys.modules["flax.nnx"].state(whole)
    return _filled(like, saved, given, "saved")


def _filled(like: Any, saved: Any, params: dict[Address, Any], name: str) -> Any:
    """`like`, with the arrays of `saved` in the places of its own."""
    if isinstance(like, PointAverageState) and isinstance(saved, AverageState | PointAverageState):
        like, saved = _matched(like, saved, params)
    wanted, found = jax.tree.leaves(like), jax.tree.leaves(saved)
    if not wanted and not found:
        return like
    if not wanted or not found:
        raise _misfit(f"{name} {'is missing' if wanted else 'has no place in its state'}")
    if is_leaf(like) or is_leaf(saved):  # either may be in a box
        if not (is_leaf(as_dicts(like)) and is_leaf(saved)):
            raise _misfit(f"{name} has another structure")
        return jax.tree.map(lambda leaf: _placed(saved, leaf, name), like)
    ours, theirs = children(like), children(saved)
    parts = {
        key: _filled(ours.get(key), theirs.get(key), params, f"{name}/{key}")
        for key in theirs | ours
    }
    structure = jax.tree.structure(like, is_leaf=lambda child: child is not like)
    return jax.tree.unflatten(structure, [parts[key] for key in ours])


def _matched(
    like: PointAverageState, saved: AverageState | PointAverageState, params: dict[Address, Any]
) -> tuple[PointAverageState, PointAverageState]:
    """Both in today's format, and with a lag if either has a momentum."""
    here = gathered(params, saved.layout())
    if isinstance(saved, AverageState):
        saved = saved.upgraded(saved.locate(here, Request(lookahead=False, check=False)))
    if like.average_lag:
        return like, saved.with_lag(here)
    if np.any(children(saved.average_lag).get("average_momentum", 0)):  # y has yet to reach z
        scalar = like.average_weight
        return like._replace(average_lag=Lag(like.average_point, scalar, scalar)), saved
    return like, saved._replace(average_lag=None)


def _placed(saved: Any, like: Any, name: str) -> Any:
    """It may have more leading axes, as the counts of replicas do."""
    like, shape = jnp.asarray(like), np.shape(saved)
    if shape[len(shape) - like.ndim :] != like.shape:
        raise _misfit(f"{name} has shape {shape}, not {like.shape}")
    sharding = like.sharding if like.committed and shape == like.shape else None
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    # An array that `init` leaves free must not stay tied to the device that it was restored to.
    array = saved if isinstance(saved, jax.Array) and (sharding or is_key) else np.asarray(saved)
    return jax.device_put(array if is_key else array.astype(like.dtype), sharding, may_alias=False)


def _misfit(detail: str) -> ValueError:
    return ValueError(
        f"`saved` does not fit `optimizer`: {detail}. Pass the optimizer's state alone, and build"
        " the optimizer with the same method, chain and wrappers as the run that saved it."
    )
