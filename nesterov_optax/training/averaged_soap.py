"""`averaged_soap`: SOAP's direction inside Nesterov's averaging."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import (
    NONNEGATIVE,
    Range,
    ScalarOrSchedule,
    number,
    schedule,
)
from nesterov_optax._core.trees import Scalar, Tree, scalar_dtype, widened
from nesterov_optax._core.vectors import combine
from nesterov_optax.schedules import window
from nesterov_optax.training.averaging import average
from nesterov_optax.training.soap import scale_by_soap
from nesterov_optax.training.weight_decay import kernels, plus, weight_decay_rule

_NOMINAL_STEP = 100  # where the rate is `learning_rate`, which puts it on the scale of AdamW's
_ANNEALING = Range(lambda x: (x >= 0) & (x <= 1), "in [0, 1], such as 0.4")


def _scale_by_annealed_rate(
    learning_rate: ScalarOrSchedule,
    warmup_steps: Scalar,
    annealing: Scalar,
    weight_decay: ScalarOrSchedule,
    mask: Any,
) -> optax.GradientTransformation:
    """Turns a direction into an update, with the weight decay, in at least float32."""
    rate_at = schedule("learning_rate", learning_rate, NONNEGATIVE)
    warmup_steps = number("warmup_steps", warmup_steps, NONNEGATIVE)
    annealing = number("annealing", annealing, _ANNEALING)
    decay_terms = weight_decay_rule(weight_decay, kernels if mask is None else mask)

    def init(params: Tree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(directions: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        count, dtype = optax.safe_increment(state.count), scalar_dtype(directions)
        numbers = count, rate_at(state.count), warmup_steps, annealing
        step, rate, warmup, power = (jnp.asarray(x, dtype) for x in numbers)
        annealed = (jnp.maximum(step, warmup) / _NOMINAL_STEP) ** -power
        rate = rate * annealed * step / jnp.maximum(step, warmup)

        def move(direction: jax.Array, term: Any) -> Any:
            decayed = plus(widened(direction), combine((annealed, term)))
            return combine((-rate, decayed)).astype(direction.dtype)

        terms = decay_terms(directions, params, state.count)
        return jax.tree.map(move, directions, terms), optax.ScaleByScheduleState(count)

    return optax.GradientTransformation(init, update)


def averaged_soap(
    learning_rate: ScalarOrSchedule,
    *,
    momentum: ScalarOrSchedule = 0.65,
    decay: ScalarOrSchedule | None = None,
    weight_decay: ScalarOrSchedule = 0.25,
    mask: Any = None,
    warmup_steps: Scalar = 15,
    annealing: Scalar = 0.4,
    b2: Scalar = 0.999,
    factor_decay: Scalar = 0.95,
    block_size: int | None = None,
    memory: Scalar = 0.07,
    tilt: Scalar = 0.14,
) -> optax.GradientTransformationExtraArgs:
    """`average` around SOAP's direction, with its own schedule. Evaluate and ship `eval_params`.

    With d from `scale_by_soap(trust_ratio=True)`, at step k = 1, 2, …:

        a = (max(k, warmup_steps)/100)^−annealing
        u = −η·a·min(k/warmup_steps, 1)·(d + a·weight_decay·y)

    Nothing depends on the length of the run, so it can be stopped or extended at any step.

    Args:
        learning_rate: η, the rate at step 100. Start from 0.01. It needs no schedule, but one
            multiplies the method's own.
        momentum: μ in [0, 1), as in `average`.
        decay: β in [0, 1), as in `average`. By default, `schedules.window(0.25)`.
        weight_decay: Decoupled. It falls with the rate, which keeps the size of the weights steady.
            Pass 0 for weights that must grow far beyond 1, as in a regression on raw data.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from
            the parameters to one. By default, those with two or more axes.
        warmup_steps: The steps over which the rate rises.
        annealing: The power of k by which it then falls. With both at 0, the rate is η.
        b2: As in `scale_by_soap`. With a low one, the biases of rare classes drift down.
        factor_decay: As in `scale_by_soap`.
        block_size: As in `scale_by_soap`.
        memory: As in `scale_by_soap`.
        tilt: As in `scale_by_soap`.

    Returns:
        A transformation whose `update` needs `params`. Its state is that of `scale_by_soap`, and
        two vectors of at least float32.

    Examples:
        >>> opt, params = nag.averaged_soap(0.01), jnp.ones((2, 3))
        >>> state = opt.init(params)
        >>> for _ in range(150):  # the gradient of ‖θ‖²/2 is θ
        ...     updates, state = opt.update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{abs(nag.eval_params(state, params)).max():.1f}")
        0.0
    """
    inner = optax.chain(
        scale_by_soap(
            b2=b2,
            factor_decay=factor_decay,
            block_size=block_size,
            memory=memory,
            tilt=tilt,
            trust_ratio=True,
        ),
        _scale_by_annealed_rate(learning_rate, warmup_steps, annealing, weight_decay, mask),
    )
    return average(inner, momentum=momentum, decay=window(0.25) if decay is None else decay)
