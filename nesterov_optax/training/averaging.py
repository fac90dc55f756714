"""`average`: primal averaging around any optax optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    ScalarOrSchedule,
    checked_optimizer,
    is_traced,
    schedule,
)
from nesterov_optax._core.trees import (
    DType,
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    float_arrays,
    scalar_dtype,
    unzipped,
    widened,
    zeros,
)
from nesterov_optax._core.vectors import combine, shifted
from nesterov_optax.points import Request
from nesterov_optax.schedules import window
from nesterov_optax.training import wrapping


class AverageState(NamedTuple):
    """d = θ − z is −`average_decay` times `average_velocity`. The scalars are the last step's.

    An update can be written without the old velocity, but not without the old d. So XLA can
    overwrite the first in place, and would have to copy the second.
    """

    average_count: jax.Array
    average_velocity: Tree
    average_decay: jax.Array
    average_momentum: jax.Array
    inner_state: Any

    def layout(self) -> Tree:
        return self.average_velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        if request.lookahead:
            return params
        if request.scale is not None and request.check:
            raise ValueError(
                "`reduce_on_plateau` after an average rescales the updates that it has already"
                " counted. Chain it inside the `inner` of `average` instead."
            )
        factor = -(1 - self.average_momentum) * self.average_decay
        return shifted(params, factor, self.average_velocity)


def displaced(state: Any, is_moved: jax.Array, extra: Tree) -> Any:
    """Tells the averages in `state` that their last update moved `params` further, by `extra`."""
    extras = dict(jax.tree.leaves_with_path(extra))

    def told(node: Any) -> Any:
        if not isinstance(node, AverageState):
            return node
        gain = jnp.where(is_moved, 1 / (1 - node.average_momentum * node.average_decay), 0)
        velocity = jax.tree.map_with_path(
            lambda path, leaf: combine((1, leaf), (gain, extras[path])), node.average_velocity
        )
        return node._replace(average_velocity=velocity)

    return jax.tree.map(told, state, is_leaf=lambda node: isinstance(node, AverageState))


class Averaging:
    """The recurrence, one leaf at a time, for `average` and `averaged_adamw`."""

    def __init__(self, momentum: ScalarOrSchedule, decay: ScalarOrSchedule | None) -> None:
        self._momentum_at = schedule("momentum", momentum, MOMENTUM)
        self._decay_at = schedule("decay", window() if decay is None else decay, MOMENTUM)
        self.only_watches = not (callable(momentum) or is_traced(momentum) or np.asarray(momentum))

    def init(self, params: Tree, inner_state: Any) -> AverageState:
        velocity = jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), widened(params))
        decay, momentum = (jnp.zeros((), scalar_dtype(velocity)) for _ in range(2))
        return AverageState(jnp.zeros((), jnp.int32), velocity, decay, momentum, inner_state)

    def counted(self, state: AverageState) -> AverageState:
        """`state` with the scalars of the coming step."""
        count, dtype = optax.safe_increment(state.average_count), state.average_decay.dtype
        return state._replace(
            average_count=count,
            average_decay=jnp.asarray(self._decay_at(state.average_count), dtype),
            average_momentum=jnp.asarray(self._momentum_at(count), dtype),
        )

    def step(
        self,
        old: AverageState,
        new: AverageState,
        velocity: jax.Array,
        moves: tuple[jax.Array, jax.Array],
        param: jax.Array | None,
        dtype: DType,
    ) -> tuple[jax.Array, jax.Array]:
        """A leaf's update, in `dtype`, and its velocity. `moves` has u once for each of them."""
        wanted, move = (move.astype(velocity.dtype) for move in moves)
        velocity = combine((old.average_decay, velocity), (1, move))
        update, held_back = moves[0], new.average_momentum * new.average_decay
        if not self.only_watches:
            momentum = old.average_momentum
            update = wanted = combine((1 - momentum, wanted), (momentum - held_back, velocity))
        update = update.astype(dtype)
        if param is not None and param.dtype.itemsize < 4:
            # Half precision rounds much of an update away. Count only the move that was made.
            lost = _applied(param, update, velocity.dtype) - wanted
            velocity += combine((1 / (1 - held_back), lost))
        return update, velocity


def _applied(param: jax.Array, update: jax.Array, dtype: DType) -> jax.Array:
    """How far `optax.apply_updates` will move `param`. XLA may drop a plain conversion."""
    finfo: Any = jnp.finfo  # which has no annotations
    start = param.astype(dtype)
    # With float32's exponent, since `reduce_precision` would flush float16's subnormals.
    end: jax.Array = jax.lax.reduce_precision(
        start + update.astype(dtype), 8, finfo(param.dtype).nmant
    )
    return end - start


def average(
    inner: optax.GradientTransformation,
    *,
    momentum: ScalarOrSchedule = 0.0,
    decay: ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an average θ of the point z that `inner` moves. `eval_params` gives θ.

    `params` holds y, where the gradient is taken. With u the update of `inner`:

        z ← z + u        θ ← β_k θ + (1 − β_k) z        y = μθ + (1 − μ)z

    Args:
        inner: Any optimizer without a prox. It is given y as its `params`, and the extra arguments
            of `update`.
        momentum: μ in [0, 1), a number or a schedule. At 0, training is that of `inner`, bit for
            bit. Above 0, it is Nesterov's momentum, and that of `inner` should be lowered.
        decay: β in [0, 1), a number or a schedule. The default, k/(k + 9), averages about the last
            tenth of a run of any length, and `schedules.window` another share.

    Returns:
        A transformation whose state adds one vector, of at least float32, to that of `inner`.

    Examples:
        >>> opt = nag.average(optax.sgd(1.0), decay=lambda k: k / (k + 1))
        >>> params, state = 0.0, opt.init(0.0)
        >>> for gradient in (-1.0, -1.0, -4.0):
        ...     updates, state = opt.update(gradient, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"y = {params:.1f}, θ = {nag.eval_params(state, params):.1f}")  # (1 + 2 + 6)/3
        y = 6.0, θ = 3.0

    References:
        Defazio et al., Smoothing DiLoCo with primal averaging for faster training of LLMs, 2025.
        Defazio et al., The road less scheduled, 2024.
    """
    inner, averaging = checked_optimizer("inner", inner), Averaging(momentum, decay)
    if not averaging.only_watches:
        wrapping.refuse_bounds(inner, "`momentum`", "Leave `momentum` at 0.")

    def init(params: Tree) -> AverageState:
        arrays, inner_state = float_arrays(params, "params"), inner.init(params)
        wrapping.refuse_prox(inner_state, "an average")
        return averaging.init(arrays, inner_state)

    def update(
        updates: Tree, state: AverageState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, AverageState]:
        check_state(state, AverageState)
        gradients = checked_gradients(updates, state.average_velocity)
        here = jax.tree.map(lambda _: None, gradients)
        if params is not None or any(x.dtype.itemsize < 4 for x in jax.tree.leaves(gradients)):
            here = params = checked_params(params, gradients, "In half precision, `average`")
        moves, inner_state = inner.update(gradients, state.inner_state, params, **extra_args)
        new = averaging.counted(state)

        def step(velocity: jax.Array, move: jax.Array, param: jax.Array | None) -> Any:
            return averaging.step(state, new, velocity, (move, move), param, move.dtype)

        pairs = jax.tree.map(step, state.average_velocity, moves, here)
        updates, velocity = unzipped(pairs, gradients)
        if not averaging.only_watches:
            inner_state = wrapping.without_cached_values(new.average_momentum > 0, inner_state)
        return updates, new._replace(average_velocity=velocity, inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
