"""The training methods: `sgd`, `heavy_ball` and `nesterov`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from nesterov_optax import _momentum_states as states
from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    ScalarOrSchedule,
    is_traced,
    schedule,
)
from nesterov_optax._core.trees import (
    DType,
    Scalar,
    Tree,
    cast,
    check_state,
    checked_gradients,
    epsilon,
    float_arrays,
    is_complex,
    scalar_dtype,
    working_dtype,
    zeros,
)
from nesterov_optax._weight_decay import weight_decay_rule

Convention: TypeAlias = Literal["gradient", "displacement"]
_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


class _Step(NamedTuple):
    """The hyperparameters of step k."""

    rate: Scalar
    momentum: Scalar
    next_momentum: Scalar


class _Rule(NamedTuple):
    """One method in one convention: `g` is the gradient and `v` the velocity."""

    state: type[states.MomentumState]
    velocity: Callable[[_Step, jax.Array, jax.Array], jax.Array]
    update: Callable[[_Step, jax.Array, jax.Array], jax.Array]  # from the new velocity
    factor: Callable[[_Step, Callable[[], Scalar]], Scalar]  # of the new velocity in y − θ


_HEAVY_BALL = {
    "gradient": _Rule(
        states.HeavyBallGradientState,
        velocity=lambda step, g, v: step.momentum * v + g,
        update=lambda step, g, v: -step.rate * v,
        factor=lambda step, next_rate: -next_rate() * step.next_momentum,
    ),
    "displacement": _Rule(
        states.HeavyBallDisplacementState,
        velocity=lambda step, g, v: step.momentum * v - step.rate * g,
        update=lambda step, g, v: v,
        factor=lambda step, next_rate: step.next_momentum,
    ),
}
_NESTEROV = {
    "gradient": _HEAVY_BALL["gradient"]._replace(
        state=states.NesterovGradientState,
        update=lambda step, g, v: -step.rate * (g + step.next_momentum * v),
        factor=lambda step, next_rate: -step.rate * step.next_momentum,
    ),
    "displacement": _HEAVY_BALL["displacement"]._replace(
        state=states.NesterovDisplacementState,
        update=lambda step, g, v: -step.rate * g + step.next_momentum * v,
    ),
}


def _refuse_momentum(factory: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Explains a call written for `optax.sgd`, and keeps the signature that optax inspects."""

    @functools.wraps(factory)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Returned:
        if len(args) > 1 or kwargs.keys() & {"momentum", "nesterov", "accumulator_dtype"}:
            raise TypeError(
                "`sgd` takes no momentum. Use `heavy_ball(learning_rate, momentum)`, or"
                " `nesterov(learning_rate, momentum)` for optax's `nesterov=True`."
            )
        return factory(*args, **kwargs)

    return checked


@_refuse_momentum
def sgd(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent: the update is −η_k g.

    Args:
        learning_rate: η, a number or a schedule.
        weight_decay: Adds `weight_decay * params` to the gradient, as PyTorch does.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from
            the parameters to one. By default, all.

    Returns:
        A transformation whose only state is a step count.
    """
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    add_decay = weight_decay_rule(weight_decay, mask)

    def init(params: Tree) -> states.SGDState:
        float_arrays(params, "params")
        return states.SGDState(jnp.zeros((), jnp.int32))

    def update(
        updates: Tree, state: states.SGDState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, states.SGDState]:
        if params is None:
            gradients = float_arrays(updates, "gradients")
        else:
            gradients = checked_gradients(updates, float_arrays(params, "params"))
        rate = rate_at(state.sgd_count)

        def descend(gradient: jax.Array, decayed: jax.Array) -> jax.Array:
            dtype = working_dtype(decayed.dtype)
            return (-cast(rate, dtype) * decayed.astype(dtype)).astype(gradient.dtype)

        updates = jax.tree.map(descend, gradients, add_decay(gradients, params, state.sgd_count))
        return updates, states.SGDState(optax.safe_increment(state.sgd_count))

    return optax.GradientTransformationExtraArgs(init, update)


def heavy_ball(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    convention: Convention = "gradient",
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Polyak's momentum. `params` holds the iterate θ.

        "gradient":      v ← β_k v + g        update = −η_k v
        "displacement":  v ← β_k v − η_k g    update = v

    With gradients taken at `lookahead_params`, this is the textbook form of Nesterov's method.
    The arguments are those of `nesterov`.

    Returns:
        A transformation whose state holds one vector, `velocity`.

    Examples:
        >>> opt = nag.heavy_ball(0.1, 0.9)
        >>> params, state = 1.0, opt.init(1.0)
        >>> for _ in range(2):  # the gradient of θ²/2 is θ
        ...     updates, state = opt.update(params, state)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{params:.2f}")
        0.72
    """
    return _momentum_method(
        _HEAVY_BALL, learning_rate, momentum, convention, weight_decay, mask, accumulator_dtype
    )


def nesterov(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    convention: Convention = "gradient",
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Nesterov's momentum. `params` holds the look-ahead y, and `eval_params` gives θ.

        "gradient":      v ← β_k v + g        update = −η_k (g + β_{k+1} v)
        "displacement":  v ← β_k v − η_k g    update = −η_k g + β_{k+1} v

    Args:
        learning_rate: η, a number or a schedule.
        momentum: β in [0, 1), a number or a schedule.
        convention: `"gradient"` is that of optax and PyTorch, `"displacement"` that of the
            textbooks and Keras. They agree while η is constant.
        weight_decay: Adds `weight_decay * params` to the gradient, as PyTorch does.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from
            the parameters to one. By default, all.
        accumulator_dtype: The velocity's dtype. By default the parameters', and at least float32.

    Returns:
        A transformation whose state holds one vector, `velocity`.

    Examples:
        >>> opt = nag.nesterov(0.1, 0.9)
        >>> params, state = 1.0, opt.init(1.0)
        >>> for _ in range(2):  # the gradient of θ²/2 is θ
        ...     updates, state = opt.update(params, state)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"y = {params:.4f}, θ = {nag.eval_params(state, params):.4f}")
        y = 0.5751, θ = 0.7290

    References:
        Sutskever, Martens, Dahl and Hinton, On the importance of initialization and momentum in
        deep learning, 2013.
    """
    return _momentum_method(
        _NESTEROV, learning_rate, momentum, convention, weight_decay, mask, accumulator_dtype
    )


def _momentum_method(
    rules: dict[str, _Rule],
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule,
    convention: Convention,
    weight_decay: ScalarOrSchedule | None,
    mask: Any,
    accumulator_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    if convention not in rules:
        raise ValueError(f'`convention` must be "gradient" or "displacement", got {convention!r}.')
    rule = rules[convention]
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    momentum_at = schedule("momentum", momentum, MOMENTUM)
    accumulator = _checked_accumulator(accumulator_dtype)
    add_decay = weight_decay_rule(weight_decay, mask)

    def check_decays(dtype: DType) -> None:
        first = momentum_at(jnp.zeros((), jnp.int32))
        if not is_traced(first) and 1 - float(first) < epsilon(dtype) / 2:
            raise ValueError(
                f"`momentum`={first:.9g} cannot decay a {dtype} velocity: each product rounds back"
                " to where it was. Use a wider `accumulator_dtype` or a lower momentum."
            )

    if accumulator is not None:
        check_decays(accumulator)

    def start_velocity(param: jax.Array) -> jax.Array:
        dtype = working_dtype(param.dtype) if accumulator is None else accumulator
        if is_complex(param.dtype):
            dtype = working_dtype(dtype, np.complex64)
        return zeros(param, dtype)

    def init(params: Tree) -> states.MomentumState:
        velocity = jax.tree.map(start_velocity, float_arrays(params, "params"))
        for dtype in {leaf.dtype for leaf in jax.tree.leaves(velocity)}:
            check_decays(dtype)
        return rule.state(jnp.zeros((), jnp.int32), velocity, jnp.zeros((), scalar_dtype(velocity)))

    def update(
        updates: Tree, state: states.MomentumState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, states.MomentumState]:
        check_state(state, rule.state)
        count, velocity, factor = state
        gradients = checked_gradients(updates, velocity)
        next_count = optax.safe_increment(count)
        step = _Step(rate_at(count), momentum_at(count), momentum_at(next_count))
        step_in = functools.cache(lambda dtype: _Step(*(cast(value, dtype) for value in step)))

        def advance(gradient: jax.Array, decayed: jax.Array, old: jax.Array) -> tuple[Any, Any]:
            dtype = working_dtype(decayed.dtype, old.dtype)
            decayed = decayed.astype(dtype)
            new = rule.velocity(step_in(dtype), decayed, old.astype(dtype)).astype(old.dtype)
            # From the rounded velocity: any other form makes XLA keep a full-size temporary.
            change = rule.update(step_in(dtype), decayed, new.astype(dtype))
            return change.astype(gradient.dtype), new

        pairs = jax.tree.map(advance, gradients, add_decay(gradients, params, count), velocity)
        updates = jax.tree.map(lambda _, pair: pair[0], gradients, pairs)
        velocity = jax.tree.map(lambda _, pair: pair[1], gradients, pairs)
        term = rule.factor(step_in(factor.dtype), lambda: cast(rate_at(next_count), factor.dtype))
        return updates, rule.state(next_count, velocity, jnp.asarray(term, factor.dtype))

    return optax.GradientTransformationExtraArgs(init, update)


def _checked_accumulator(accumulator_dtype: Any) -> DType | None:
    if accumulator_dtype is None:
        return None
    if isinstance(accumulator_dtype, jax.Array | np.ndarray | np.generic):
        raise ValueError(
            "`accumulator_dtype` must be a dtype, got an array. `optax.inject_hyperparams` takes a"
            ' dtype for a schedule unless it is given `static_args=("accumulator_dtype",)`.'
        )
    try:
        dtype: DType = jax.dtypes.canonicalize_dtype(accumulator_dtype)
    except TypeError as error:
        raise TypeError(f"`accumulator_dtype` must be a dtype such as float32: {error}.") from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"`accumulator_dtype` must be a real floating-point type such as float32, got {dtype}."
            " Complex leaves get its complex counterpart."
        )
    return dtype
