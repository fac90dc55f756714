"""The training methods: `sgd`, `heavy_ball` and `nesterov`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    ScalarOrSchedule,
    Schedule,
    schedule,
)
from nesterov_optax._core.trees import (
    DType,
    Scalar,
    Tree,
    cast,
    check_state,
    checked_gradients,
    float_arrays,
    scalar_dtype,
    trained,
    unzipped,
    working_dtype,
)
from nesterov_optax.prox.base import Prox, checked
from nesterov_optax.training import momentum_states as states
from nesterov_optax.training.accumulators import velocity_at_rest
from nesterov_optax.training.momentum_rules import HEAVY_BALL, NESTEROV, Rule, Step
from nesterov_optax.training.proximal import StepSizes, UnitState, with_prox
from nesterov_optax.training.weight_decay import plus, weight_decay_rule

Convention: TypeAlias = Literal["gradient", "displacement"]
_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


def _refuse_momentum(factory: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Explains a call written for `optax.sgd`, and keeps the signature that optax inspects."""

    @functools.wraps(factory)
    def refusing(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Returned:
        if len(args) > 1 or kwargs.keys() & {"momentum", "nesterov", "accumulator_dtype"}:
            raise TypeError(
                "`sgd` takes no momentum. Use `heavy_ball(learning_rate, momentum)`, or"
                " `nesterov(learning_rate, momentum)` for optax's `nesterov=True`."
            )
        return factory(*args, **kwargs)

    return refusing


@_refuse_momentum
def sgd(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    prox: Prox | None = None,
    decoupled: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent: the update is −η_k g.

    Args:
        learning_rate: η, a number or a schedule.
        weight_decay: Adds `weight_decay * params` to the gradient, as PyTorch does.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from
            the parameters to one. By default, all.
        prox: A penalty or constraint, applied after each update with the step η_k.
        decoupled: Changes nothing here, since there is no velocity to keep the decay out of.

    Returns:
        A transformation whose only state is a step count, and with `prox` the iterate.
    """
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    decay_terms = weight_decay_rule(weight_decay, mask)

    def init(params: Tree) -> states.SGDState:
        float_arrays(params, "params")
        return states.SGDState(jnp.zeros((), jnp.int32))

    def update(
        updates: Tree, state: states.SGDState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, states.SGDState]:
        gradients = float_arrays(updates, "gradients")
        if params is not None:
            gradients = checked_gradients(updates, trained(params, updates))
        rate = rate_at(state.sgd_count)

        def descend(gradient: jax.Array, term: jax.Array | None) -> jax.Array:
            decayed = plus(gradient, term)
            dtype = working_dtype(decayed.dtype)
            return (-cast(rate, dtype) * decayed.astype(dtype)).astype(gradient.dtype)

        updates = jax.tree.map(descend, gradients, decay_terms(gradients, params, state.sgd_count))
        return updates, states.SGDState(optax.safe_increment(state.sgd_count))

    plain = optax.GradientTransformationExtraArgs(init, update)
    if (prox := checked(prox)) is None:
        return plain
    sizes = StepSizes(lambda dtype: None, lambda count, unit: (rate_at(count), None))
    return with_prox(plain, prox, sizes, holds_lookahead=False)


def heavy_ball(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    convention: Convention = "gradient",
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    accumulator_dtype: DTypeLike | None = None,
    prox: Prox | None = None,
    decoupled: bool = False,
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
    rule, decay_terms = _rule(HEAVY_BALL, convention), weight_decay_rule(weight_decay, mask)
    return _method(rule, learning_rate, momentum, decay_terms, decoupled, accumulator_dtype, prox)


def nesterov(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    convention: Convention = "gradient",
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    accumulator_dtype: DTypeLike | None = None,
    prox: Prox | None = None,
    decoupled: bool = False,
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
        prox: A penalty or constraint, applied with the step η/(1 − β). `eval_params` then has its
            zeros and bounds exactly, and with exact gradients tends to the answer of `minimize`.
        decoupled: Adds `-learning_rate * weight_decay * params` to the update instead, as
            `optax.adamw` does, which keeps the decay out of the velocity.

    Returns:
        A transformation whose state holds one vector, `velocity`, and with `prox` both points.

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
    rule, decay_terms = _rule(NESTEROV, convention), weight_decay_rule(weight_decay, mask)
    return _method(rule, learning_rate, momentum, decay_terms, decoupled, accumulator_dtype, prox)


def _rule(rules: dict[str, Rule], convention: Convention) -> Rule:
    if convention not in rules:
        raise ValueError(f'`convention` must be "gradient" or "displacement", got {convention!r}.')
    return rules[convention]


def _method(
    rule: Rule,
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule,
    decay_terms: Callable[[Tree, Tree, jax.Array], Tree],
    decoupled: bool,
    accumulator_dtype: DTypeLike | None,
    prox: Prox | None,
) -> optax.GradientTransformationExtraArgs:
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    momentum_at = schedule("momentum", momentum, MOMENTUM)
    at_rest = velocity_at_rest(accumulator_dtype, momentum_at)

    def init(params: Tree) -> states.MomentumState:
        velocity = at_rest(float_arrays(params, "params"))
        return rule.state(jnp.zeros((), jnp.int32), velocity, jnp.zeros((), scalar_dtype(velocity)))

    def update(
        updates: Tree, state: states.MomentumState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, states.MomentumState]:
        check_state(state, rule.state)
        count, velocity, factor = state
        gradients = checked_gradients(updates, velocity)
        next_count = optax.safe_increment(count)
        step = Step(rate_at(count), momentum_at(count), momentum_at(next_count))
        step_in = functools.cache(lambda dtype: Step(*(cast(value, dtype) for value in step)))

        def advance(gradient: jax.Array, term: jax.Array | None, old: jax.Array) -> tuple[Any, Any]:
            gathered = gradient if decoupled else plus(gradient, term)
            dtype = working_dtype(gathered.dtype, old.dtype)
            step, gathered = step_in(dtype), gathered.astype(dtype)
            new = rule.velocity(step, gathered, old.astype(dtype)).astype(old.dtype)
            # From the rounded velocity: any other form makes XLA keep a full-size temporary.
            change = rule.update(step, gathered, new.astype(dtype))
            if decoupled and term is not None:
                change -= step.rate * term.astype(dtype)
            return change.astype(gradient.dtype), new

        pairs = jax.tree.map(advance, gradients, decay_terms(gradients, params, count), velocity)
        updates, velocity = unzipped(pairs, gradients)
        term = rule.factor(step_in(factor.dtype), lambda: cast(rate_at(next_count), factor.dtype))
        return updates, rule.state(next_count, velocity, jnp.asarray(term, factor.dtype))

    plain = optax.GradientTransformationExtraArgs(init, update)
    if (prox := checked(prox)) is None:
        return plain
    return with_prox(plain, prox, _step_sizes(rule, rate_at, momentum_at), rule.holds_lookahead)


def _step_sizes(rule: Rule, rate_at: Schedule, momentum_at: Schedule) -> StepSizes:
    """Under a schedule the velocity holds past rates, so η/(1 − β) itself would lose zeros."""

    def start(dtype: DType) -> UnitState:
        first, one = jnp.zeros((), jnp.int32), jnp.ones((), dtype)
        rate, momentum = cast(rate_at(first), dtype), cast(momentum_at(first), dtype)
        step = Step(rate, momentum, momentum)
        steady = rule.velocity(step, one, 0 * one) / (1 - momentum)
        return UnitState(steady, rule.factor(step, lambda: rate) * steady)

    def advance(count: jax.Array, unit: UnitState) -> tuple[Scalar, UnitState]:
        next_count, one = optax.safe_increment(count), jnp.ones_like(unit.unit_velocity)
        numbers = rate_at(count), momentum_at(count), momentum_at(next_count)
        step = Step(*(cast(number, one.dtype) for number in numbers))
        velocity = rule.velocity(step, one, unit.unit_velocity)
        term = rule.factor(step, lambda: cast(rate_at(next_count), one.dtype)) * velocity
        moved = (
            unit.unit_term - step.rate if rule.holds_lookahead else rule.update(step, one, velocity)
        )
        return -moved, UnitState(velocity, term)

    return StepSizes(start, advance)
