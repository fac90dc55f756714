"""Checks of a method's arguments. Its numbers may be tracers or schedules too."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax._core.trees import Scalar, is_complex

Schedule: TypeAlias = Callable[[Any], Any]
ScalarOrSchedule: TypeAlias = Scalar | Schedule


class Range(NamedTuple):
    """The values that an argument may take, and how a message describes them."""

    holds: Callable[[Any], Any]
    description: str


NONNEGATIVE = Range(lambda x: (x >= 0) & (x < math.inf), "finite and at least 0")
POSITIVE = Range(lambda x: (x > 0) & (x < math.inf), "finite and above 0")
MOMENTUM = Range(lambda x: (x >= 0) & (x < 1), "in [0, 1), such as 0.9")
SHARE = Range(lambda x: (x > 0) & (x <= 0.5), "in (0, 0.5], such as 0.1")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def number(name: str, value: Any, allowed: Range) -> Scalar:
    """Returns `value` as a Python float within `allowed`, or as a real tracer."""
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    if np.ndim(value) != 0:
        raise ValueError(
            f"`{name}` must be a scalar, got shape {np.shape(value)}. Use `jax.vmap` to try"
            " several values, or `optax.partition` to give leaves their own."
        )
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
            raise ValueError(
                f"`{name}` is a {value.dtype} array, too coarse for a hyperparameter (0.999 is 1"
                " in bfloat16). Pass a float32 one. `optax.inject_hyperparams` casts to the"
                " parameters' dtype unless it is given `hyperparam_dtype=jnp.float32`."
            )
        if is_traced(value):
            # With complex parameters, `inject_hyperparams` makes every number complex.
            return value.real if is_complex(value.dtype) else value
    concrete = complex(value)
    if concrete.imag or not allowed.holds(concrete.real):
        raise ValueError(f"`{name}` must be {allowed.description}, got {value}.")
    return concrete.real


def numbers(name: str, value: Any, allowed: Range) -> Any:
    """Returns `value` as a float or an array within `allowed`. A tracer outside it becomes NaN."""
    if isinstance(value, list | tuple):
        try:
            value = (jnp if any(map(is_traced, jax.tree.leaves(value))) else np).asarray(value)
        except (TypeError, ValueError):
            raise ValueError(
                f"`{name}` holds parts of unlike shapes, so it is not one array. For a number per"
                " leaf, use `prox.by_leaf`."
            ) from None
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        advice = " For a number per leaf, use `prox.by_leaf`." if isinstance(value, Mapping) else ""
        raise TypeError(f"`{name}` must be a real number or array, got {value!r}.{advice}")
    if is_traced(array):
        return jnp.where(allowed.holds(array), array, jnp.nan)
    concrete = np.asarray(array, np.float64)
    if not np.all(allowed.holds(concrete)):
        raise ValueError(f"`{name}` must be {allowed.description}, got {value}.")
    if concrete.ndim == 0:
        return float(concrete)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else concrete


def schedule(name: str, value: ScalarOrSchedule, allowed: Range) -> Callable[[Any], Scalar]:
    """Returns `value` as a function of the step count. A schedule is checked at step 0."""
    if not callable(value):
        constant = number(name, value, allowed)
        return lambda count: constant
    number(f"{name}(0)", value(jnp.zeros((), jnp.int32)), allowed)
    return lambda count: jnp.asarray(value(count))


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Returns `value` as a Python int of at least `minimum`."""
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be a concrete integer, got {value!r}.") from None
    if whole < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {whole}.")
    return whole


def checked_optimizer(name: str, optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`{name}` must be an optimizer, such as `nesterov(0.1)` or `optax.adamw(1e-3)`, got"
            f" {optimizer!r}."
        )
    if isinstance(optimizer, optax.MultiSteps):  # which takes extra arguments, but does not say so
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
