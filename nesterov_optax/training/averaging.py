"""`average`: primal averaging around any optax optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    ScalarOrSchedule,
    checked_optimizer,
    schedule,
)
from nesterov_optax._core.tracing import behind
from nesterov_optax._core.trees import (
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    float_arrays,
    scalar_dtype,
    widened,
    zeros,
)
from nesterov_optax._core.vectors import between, combine
from nesterov_optax.schedules import window
from nesterov_optax.training import wrapping
from nesterov_optax.training.average_states import (
    AverageState,  # noqa: F401 (a pickle of format 2 looks for it here)
    Lag,
    PointAverageState,
)


class Averaging:
    """The recurrence, for `average` and `averaged_adamw`. Its steps take leaves or whole trees."""

    def __init__(self, momentum: ScalarOrSchedule, decay: ScalarOrSchedule | None) -> None:
        self._momentum_at = schedule("momentum", momentum, MOMENTUM)
        self._decay_at = schedule("decay", window() if decay is None else decay, MOMENTUM)
        # An array may be an injected one, whose value can change while the state's shape cannot.
        self.may_have_momentum = bool(
            callable(momentum) or isinstance(momentum, jax.Array) or momentum
        )

    def init(self, params: Tree, inner_state: Any) -> PointAverageState:
        def nothing() -> Tree:
            return jax.tree.map(lambda leaf: zeros(leaf, leaf.dtype), widened(params))

        count, weight = jnp.zeros((), jnp.int32), -jnp.ones((), scalar_dtype(params))
        decay, momentum = jnp.zeros_like(weight), jnp.zeros_like(weight)
        lag = Lag(nothing(), decay, momentum) if self.may_have_momentum else None
        return PointAverageState(weight, count, nothing(), lag, inner_state)

    def counted(self, state: PointAverageState) -> PointAverageState:
        """`state` with the scalars of the coming step."""
        count, dtype = optax.safe_increment(state.average_count), state.average_weight.dtype
        decay, momentum = self._decay_at(state.average_count), self._momentum_at(count)
        # A Python number is subtracted before it is rounded, which keeps a long window's length.
        fresh, decay, momentum = (jnp.asarray(x, dtype) for x in (1 - decay, decay, momentum))
        lag = state.average_lag
        return state._replace(
            average_count=count,
            average_weight=fresh / (fresh + (1 - momentum) * decay) if lag else fresh,
            average_lag=lag and lag._replace(average_decay=decay, average_momentum=momentum),
        )

    def checked(
        self, updates: Tree, state: Any, params: Tree, name: str
    ) -> tuple[Tree, Tree, PointAverageState]:
        """The arguments of an `update`. The state may come from a run without a momentum."""
        check_state(state, PointAverageState)
        gradients = checked_gradients(updates, state.average_point)
        params = checked_params(params, gradients, name)
        return gradients, params, state.with_lag(params) if self.may_have_momentum else state


def lagged(old: Lag, new: Lag, velocity: Tree, moves: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    """The update of y, and the new velocity. `moves` has u once for each of them."""
    wanted, move = (optax.tree.cast_like(move, velocity) for move in moves)
    velocity = combine((old.average_decay, velocity), (1, move))
    momentum, held_back = old.average_momentum, new.average_momentum * new.average_decay
    return combine((1 - momentum, wanted), (momentum - held_back, velocity)), velocity


def average(
    inner: optax.GradientTransformation,
    *,
    momentum: ScalarOrSchedule = 0.0,
    decay: ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an average θ of the point z that `inner` moves. `eval_params` gives θ.

    `params` holds y, where the gradient is taken. With u the update of `inner`:

        z ← z + u        θ ← β_k θ + (1 − β_k) z        y = μθ + (1 − μ)z

    θ is kept as the moving average of y that this implies, so it follows the `params` that the loop
    really had, whatever clipped, masked or rounded them:

        θ ← γθ + (1 − γ)y        γ = β(1 − μ)/(1 − μβ)

    Args:
        inner: Any optimizer without a prox. It is given y as its `params`, and the extra arguments
            of `update`.
        momentum: μ in [0, 1), a number or a schedule. At 0, training is that of `inner`, bit for
            bit. Above 0, it is Nesterov's momentum, and that of `inner` should be lowered.
        decay: β in [0, 1), a number or a schedule. The default, k/(k + 9), averages about the last
            tenth of a run of any length, and `schedules.window` another share.

    Returns:
        A transformation whose `update` needs `params`. Its state adds one vector of at least
        float32 to that of `inner`, and with a `momentum` two.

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
    if averaging.may_have_momentum:
        wrapping.refuse_bounds(inner, "`momentum`", "Chain it after `average`.")

    def init(params: Tree) -> PointAverageState:
        arrays, inner_state = float_arrays(params, "params"), inner.init(params)
        wrapping.refuse_prox(inner_state, "an average")
        return averaging.init(arrays, inner_state)

    def update(
        updates: Tree, state: PointAverageState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, PointAverageState]:
        gradients, params, old = averaging.checked(updates, state, params, "`average`")
        updates, inner_state = inner.update(gradients, old.inner_state, params, **extra_args)
        new = averaging.counted(old)
        lag = new.average_lag
        if lag and old.average_lag:
            velocity = lag.average_velocity
            change, velocity = lagged(old.average_lag, lag, velocity, (updates, updates))
            updates = optax.tree.cast_like(change, updates)
            lag = lag._replace(average_velocity=velocity)
            inner_state = wrapping.without_cached_values(lag.average_momentum > 0, inner_state)
        point = between(old.average_point, params, old.weight())
        updates = jax.tree.map(behind, point, updates)
        return updates, new._replace(average_point=point, average_lag=lag, inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
