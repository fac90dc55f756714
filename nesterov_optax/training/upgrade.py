"""`upgrade`: a state that any release saved, as today's optimizer takes it."""

import dataclasses
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nesterov_optax._core.containers import (
    as_dicts,
    by_address,
    children,
    is_leaf,
    nnx_if_model,
    unboxed,
)
from nesterov_optax._core.hyperparameters import checked_optimizer
from nesterov_optax._core.trees import Tree
from nesterov_optax.points.accessors import eval_params, gathered
from nesterov_optax.points.states import Request, recognized
from nesterov_optax.training.average_states import AverageState, Lag, PointAverageState


def upgrade(saved: Any, optimizer: Any, params: Tree, *, check: bool = True) -> Any:
    """Returns the state in a checkpoint of any release, for `optimizer` to go on from.

    Args:
        saved: The optimizer's whole state, restored without a target, as by orbax or
            `flax.serialization.msgpack_restore`. It may already be in today's format. For a file
            of 0.2.0 or earlier that cannot be read so, it is a function that takes a target in that
            format and restores it, such as `partial(eqx.tree_deserialise_leaves, path)`.
        optimizer: The same optimizer with the same wrappers, or an `nnx.Optimizer`.
        params: The parameters that were saved with that state, as `init` takes them, or the nnx
            model that holds them. An old average's θ is found from them.
        check: An average of 0.2.0 did not know θ if another transformation followed it. There θ
            starts again from `params`, with a warning. False trusts that none changed its updates.

    Returns:
        A state with the types and shardings of `optimizer.init(params)`. If `saved` is the whole
        `nnx.state` of an `nnx.Optimizer`, with its `step`, so is the result, for `nnx.update`.

    Raises:
        ValueError: If an array of `saved` has no place in that state, or one is missing.

    Examples:
        >>> from flax import serialization
        >>> opt = optax.MultiSteps(nag.averaged_adamw(0.1), 2)
        >>> saved = serialization.to_state_dict(opt.init(1.0))
        >>> print(type(nag.upgrade(saved, opt, 1.0)).__name__)
        MultiStepsState
    """
    is_nnx = hasattr(optimizer, "opt_state")
    if nnx := nnx_if_model(params):
        params = nnx.state(params, optimizer.wrt if is_nnx else nnx.Param)
    like = optimizer.opt_state if is_nnx else checked_optimizer("optimizer", optimizer).init(params)
    filler = _Filler(unboxed(params), _in_format_2(like), check)
    saved = recognized(saved(filler.old_state) if callable(saved) else saved)
    if is_nnx and isinstance(saved, dict) and "opt_state" in saved:
        whole = filler.filled({"opt_state": like, "step": optimizer.step}, saved, "saved")
        return sys.modules["flax.nnx"].state(whole)
    return filler.filled(like, saved, "saved")


def _in_format_2(state: Any) -> Any:
    """With the types and shapes that it had then."""

    def old(node: Any) -> Any:
        if not isinstance(node, PointAverageState):
            return node
        scalar, count, vector, _, inner_state = node
        return AverageState(count, vector, scalar, scalar, _in_format_2(inner_state))

    return jax.tree.map(old, state, is_leaf=lambda node: isinstance(node, PointAverageState))


@dataclasses.dataclass(frozen=True)
class _Filler:
    params: Tree
    old_state: Any  # unlike a checkpoint, it shows every link of a chain, and their order
    check: bool

    def filled(self, like: Any, saved: Any, name: str) -> Any:
        """`like`, with the arrays of `saved` in the places of its own."""
        if isinstance(saved, AverageState):
            saved = self._upgraded(saved)
        if isinstance(like, PointAverageState) and isinstance(saved, PointAverageState):
            like, saved = self._with_like_lags(like, saved)
        wanted, found = jax.tree.leaves(like), jax.tree.leaves(saved)
        if not wanted and not found:
            return like
        if not wanted or not found:
            raise _misfit(f"{name} {'is missing' if wanted else 'has no place in its state'}")
        if is_leaf(like) or is_leaf(saved):  # either may be in a box
            if not (is_leaf(as_dicts(like)) and is_leaf(saved)):
                raise _misfit(f"{name} has another structure")
            return jax.tree.map(lambda leaf: self._placed(saved, leaf, name), like)
        ours, theirs = children(like), children(saved)
        parts = {
            key: self.filled(ours.get(key), theirs.get(key), f"{name}/{key}")
            for key in theirs | ours
        }
        structure = jax.tree.structure(like, is_leaf=lambda child: child is not like)
        return jax.tree.unflatten(structure, [parts[key] for key in ours])

    def _upgraded(self, saved: AverageState) -> PointAverageState:
        try:
            jax.eval_shape(lambda x: eval_params(x, self.params, check=self.check), self.old_state)
        except ValueError as refusal:
            warnings.warn(
                "The saved average did not know its point, so that starts again from `params`."
                f" `eval_params` refused it: {refusal}",
                stacklevel=1,
            )
            return saved.upgraded(None)
        here = gathered(by_address(self.params), saved.layout())
        return saved.upgraded(saved.locate(here, Request(lookahead=False, check=False)))

    def _with_like_lags(
        self, like: PointAverageState, saved: PointAverageState
    ) -> tuple[PointAverageState, PointAverageState]:
        """Both have one if either has a momentum."""
        if like.average_lag and not saved.average_lag:
            return like, saved.with_lag(gathered(by_address(self.params), saved.layout()))
        if like.average_lag or np.any(children(saved.average_lag).get("average_momentum", 0)):
            scalar = like.average_weight  # without a momentum now, y has yet to reach z
            return like._replace(average_lag=Lag(like.average_point, scalar, scalar)), saved
        return like, saved._replace(average_lag=None)

    def _placed(self, saved: Any, like: Any, name: str) -> Any:
        like = like if isinstance(like, jax.ShapeDtypeStruct) else jnp.asarray(like)
        shape, sharding = np.shape(saved), _fixed_sharding(like)
        if shape != like.shape:  # replicas have a scalar each, along the leading axes of `params`
            param = jax.tree.leaves(self.params)[0]
            if like.shape or shape != np.shape(param)[: len(shape)]:
                raise _misfit(f"{name} has shape {shape}, not {like.shape}")
            if isinstance(sharding := _fixed_sharding(param), NamedSharding):
                sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: len(shape)]))
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        # An array that `init` leaves free must not stay tied to the device that it was restored to.
        array = (
            saved if isinstance(saved, jax.Array) and (sharding or is_key) else np.asarray(saved)
        )
        return jax.device_put(
            array if is_key else array.astype(like.dtype), sharding, may_alias=False
        )


def _fixed_sharding(leaf: Any) -> Any:
    """None for an array that is free to move, or for a shape whose devices are not known."""
    sharding = getattr(leaf, "sharding", None)
    is_on_mesh = isinstance(getattr(sharding, "mesh", None), Mesh)
    return sharding if getattr(leaf, "committed", is_on_mesh) else None


def _misfit(detail: str) -> ValueError:
    return ValueError(
        f"`saved` does not fit `optimizer`: {detail}. Pass the optimizer's state alone, and build"
        " the optimizer with the same method, chain and wrappers as the run that saved it. With"
        " nnx, pass the `nnx.Optimizer`, which knows the variables that it trains."
    )
