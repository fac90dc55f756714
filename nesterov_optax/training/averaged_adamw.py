"""`averaged_adamw`: AdamW whose first moment is replaced by primal averaging."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    ScalarOrSchedule,
    number,
    schedule,
)
from nesterov_optax._core.tracing import InTurn, behind
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    check_state,
    float_arrays,
    unzipped,
    widened,
    zeros,
)
from nesterov_optax._core.vectors import between, combine, root, squared
from nesterov_optax.training.average_states import PointAverageState
from nesterov_optax.training.averaging import Averaging, lagged
from nesterov_optax.training.weight_decay import plus, weight_decay_rule


class SecondMomentState(NamedTuple):
    second_moment: Tree


def averaged_adamw(
    learning_rate: ScalarOrSchedule,
    *,
    momentum: ScalarOrSchedule = 0.8,
    decay: ScalarOrSchedule | None = None,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`average` around AdamW without its first moment. Evaluate and ship `eval_params`.

        s ← b2·s + (1 − b2)|g|²        u = −η_k (g/(√(s/(1 − b2^(k+1))) + eps) + weight_decay·y)

    The average takes the place of a decaying rate, so a run can be stopped or extended at any step.

    Args:
        learning_rate: η, a number or a schedule. Warm it up, and then hold it.
        momentum: μ in [0, 1): how far the gradient's point lies from z toward θ.
        decay: β in [0, 1), as in `average`. By default θ averages the last tenth of the run.
        b2: The decay of the second moment s.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled, as in `optax.adamw`.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from
            the parameters to one. By default, all.

    Returns:
        A transformation whose `update` needs `params`. Its state holds three vectors of at least
        float32: s, θ and, unless `momentum` is 0, a velocity.

    Examples:
        >>> opt = nag.averaged_adamw(0.1)
        >>> params, state = 1.0, opt.init(1.0)
        >>> for _ in range(3):  # the gradient of θ²/2 is θ
        ...     updates, state = opt.update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"y = {params:.3f}, θ = {nag.eval_params(state, params):.3f}")
        y = 0.730, θ = 0.734
    """
    averaging = Averaging(momentum, decay)
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    b2, eps = number("b2", b2, MOMENTUM), number("eps", eps, NONNEGATIVE)
    decay_terms = weight_decay_rule(weight_decay, mask)

    def init(params: Tree) -> PointAverageState:
        params = float_arrays(params, "params")
        moments = jax.tree.map(lambda leaf: zeros(leaf.real, leaf.real.dtype), widened(params))
        return averaging.init(params, SecondMomentState(moments))

    def update(
        updates: Tree, state: PointAverageState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, PointAverageState]:
        gradients, params, old = averaging.checked(updates, state, params, "`averaged_adamw`")
        check_state(old.inner_state, SecondMomentState)
        new, turn, dtype = averaging.counted(old), InTurn(), old.average_weight.dtype
        rate = jnp.asarray(rate_at(old.average_count), dtype)
        filled = 1 - jnp.asarray(b2, dtype) ** new.average_count.astype(dtype)
        weight, lag = old.weight(), new.average_lag

        def step(
            given: jax.Array, param: jax.Array, term: Any, point: Any, moment: Any, velocity: Any
        ) -> Any:
            point = between(point, param, turn.wait(weight, point))
            gradient = given.astype(point.dtype)
            moment = combine((behind(point, b2), moment), (1 - b2, squared(gradient)))

            def move(size: jax.Array) -> Any:
                divisor = (size + jnp.asarray(eps, size.dtype)).astype(gradient.dtype)
                return combine((-rate, plus(gradient / divisor, term)))

            change = move(combine((jax.lax.rsqrt(filled), root(moment))))
            if lag and old.average_lag:
                # The root again, in another way. XLA would store a shared one, at 3× the time.
                moves = change, move(root(combine((1 / filled, moment))))
                change, velocity = lagged(old.average_lag, lag, velocity, moves)
            turn.finish(velocity if lag else moment)
            return change.astype(given.dtype), point, moment, velocity

        terms = decay_terms(gradients, params, old.average_count)
        velocity = lag.average_velocity if lag else jax.tree.map(lambda _: None, gradients)
        vectors = old.average_point, old.inner_state.second_moment, velocity
        stepped = jax.tree.map(step, gradients, params, terms, *vectors)
        updates, point, moments, velocity = unzipped(stepped, gradients, 4)
        return updates, new._replace(
            average_point=point,
            average_lag=lag and lag._replace(average_velocity=velocity),
            inner_state=SecondMomentState(moments),
        )

    return optax.GradientTransformationExtraArgs(init, update)
