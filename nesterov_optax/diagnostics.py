"""Stability limits, curvature, and the path that an optimizer takes."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from nesterov_optax._core import arguments, programs
from nesterov_optax._core.containers import nnx_if_model
from nesterov_optax._core.hyperparameters import (
    MOMENTUM,
    NONNEGATIVE,
    POSITIVE,
    checked_optimizer,
    is_traced,
    numbers,
    whole_number,
)
from nesterov_optax._core.trees import (
    Tree,
    epsilon,
    from_real_parts,
    holds,
    inexact_arrays,
    real_parts,
    widened,
)
from nesterov_optax._core.vectors import norm
from nesterov_optax.points.accessors import eval_params, lookahead_params
from nesterov_optax.points.states import method_states
from nesterov_optax.prox.base import HasProx, Listener
from nesterov_optax.solve.objective import checked_objective, traced_objective
from nesterov_optax.training.starting import in_motion

Method: TypeAlias = Literal["sgd", "heavy_ball", "nesterov"]

_DENSE_SIZE = 16  # LOBPCG needs room for its search space
_MAX_ITERATIONS = 1000


def _check_method(method: str) -> None:
    if method not in get_args(Method):
        raise ValueError(f"`method` must be one of {get_args(Method)}, got {method!r}.")


def effective_learning_rate(learning_rate: ArrayLike, momentum: ArrayLike) -> Any:
    """Returns η/(1 − β): the step per unit of gradient once momentum has built up on a slope."""
    rate = numbers("learning_rate", learning_rate, NONNEGATIVE)
    return rate / (1 - numbers("momentum", momentum, MOMENTUM))


def max_stable_learning_rate(
    curvature: ArrayLike, momentum: ArrayLike = 0.9, method: Method = "nesterov"
) -> Any:
    """Returns the rate at which a method begins to diverge on a quadratic.

        "sgd": 2/L        "heavy_ball": 2(1 + β)/L        "nesterov": 2(1 + β)/((1 + 2β)L)

    Nesterov's limit is the lowest of the three.

    Args:
        curvature: L, the Hessian's largest eigenvalue. `sharpness` measures it.
        momentum: β, which `"sgd"` ignores.
        method: Whose limit to give.

    Examples:
        >>> print(f"{nag.max_stable_learning_rate(50):.4f}")
        0.0271
    """
    _check_method(method)
    curvature = numbers("curvature", curvature, POSITIVE)
    beta = numbers("momentum", momentum, MOMENTUM)
    limits = {
        "sgd": 2 + 0 * beta,
        "heavy_ball": 2 * (1 + beta),
        "nesterov": 2 * (1 + beta) / (1 + 2 * beta),
    }
    return limits[method] / curvature


def optimal_hyperparameters(
    min_curvature: ArrayLike, max_curvature: ArrayLike, method: Method = "nesterov"
) -> tuple[Any, Any]:
    """Returns the `(learning_rate, momentum)` that converges fastest on a quadratic.

    With curvatures from μ to L, and κ = L/μ:

        "sgd":         η = 2/(L + μ)          β = 0
        "heavy_ball":  η = 4/(√L + √μ)²       β = ((√κ − 1)/(√κ + 1))²
        "nesterov":    η = 4/(3L + μ)         β = (√(3κ + 1) − 2)/(√(3κ + 1) + 2)

    These lie close to the stability limit, so off a quadratic use a lower rate.
    """
    _check_method(method)
    low = numbers("min_curvature", min_curvature, POSITIVE)
    high = numbers("max_curvature", max_curvature, POSITIVE)
    if is_traced(misordered := low > high):
        low = jnp.where(misordered, jnp.nan, low)
    elif np.any(misordered):
        raise ValueError(f"`min_curvature` must not exceed `max_curvature`, got {low} and {high}.")
    condition = high / low
    if method == "sgd":
        return 2 / (high + low), 0 * condition
    if method == "heavy_ball":
        return 4 / (high**0.5 + low**0.5) ** 2, ((condition**0.5 - 1) / (condition**0.5 + 1)) ** 2
    root = (3 * condition + 1) ** 0.5
    return 4 / (3 * high + low), (root - 2) / (root + 2)


def sharpness(fun: Callable[..., Any], params: Tree, *args: Any) -> jax.Array:
    """Returns the largest eigenvalue of the Hessian of `fun(params, *args)`, which may be negative.

    It runs LOBPCG on Hessian-vector products, in the memory of a few dozen copies of `params`, and
    works under `jit`. It takes at most 1,000 iterations. Its error is relative to the eigenvalue of
    largest magnitude, so a hugely negative one calls for float64. Of an equinox model, it varies
    the floating-point arrays, and of an nnx model the `Param`s.

    Examples:
        >>> print(nag.sharpness(lambda x: x[0] ** 2 - 5 * x[1] ** 2, jnp.zeros(2)))
        2.0
    """
    fun, params = _of_weights(fun, params)
    params = widened(inexact_arrays(params, "params"))
    if optax.tree.size(params) == 0:
        raise ValueError("`params` holds no numbers, so there is no Hessian.")
    objective = traced_objective(fun, params, args)
    return _compiled_sharpness(jax.tree.structure(objective))(params, objective)


def _of_weights(fun: Callable[..., Any], params: Tree) -> tuple[Callable[..., Any], Tree]:
    """Holds fixed a model's other leaves, such as its functions, statistics and random keys."""
    if nnx := nnx_if_model(params):
        graph, weights, rest = nnx.split(params, nnx.Param, ...)
        combine = functools.partial(nnx.merge, graph, copy=True)  # `fun` may change its statistics
    elif (equinox := sys.modules.get("equinox")) and holds(params, equinox.Module):
        weights, rest = equinox.partition(params, equinox.is_inexact_array)
        combine = equinox.combine
    else:
        return fun, params
    return lambda weights, *args: fun(combine(weights, rest), *args), weights


@functools.lru_cache(maxsize=arguments.CACHED_PROGRAMS)
def _compiled_sharpness(structure: Any) -> Callable[..., jax.Array]:
    def measure(params: Tree, objective: programs.Program) -> jax.Array:
        point, unravel = ravel_pytree(real_parts(params))
        gradient = jax.grad(lambda x: objective(from_real_parts(unravel(x), params))[0])
        _, product = jax.linearize(gradient, point)
        return _top_eigenvalue(jax.vmap(product, in_axes=1, out_axes=1), point.size, point.dtype)

    return jax.jit(measure)


def _top_eigenvalue(times: Callable[[jax.Array], jax.Array], size: int, dtype: Any) -> jax.Array:
    if size <= _DENSE_SIZE:
        return jnp.max(jnp.linalg.eigvalsh(times(jnp.eye(size, dtype=dtype))))
    start = jax.random.normal(jax.random.key(0), (size, 1), dtype)
    # LOBPCG assumes a positive answer of moderate size. In this unit, the Rayleigh quotient of
    # `start` is at least −1, so adding 2 gives it one.
    unit = norm(times(start)) / norm(start)
    divisor = jnp.where(unit > 0, unit, 1)
    tol = epsilon(dtype) ** 0.75 / (10 * size)  # it multiplies its tolerance by that divisor
    values, _, _ = lobpcg_standard(
        lambda x: times(x) / divisor + 2 * x, start, _MAX_ITERATIONS, tol
    )
    return jnp.asarray((values[0] - 2) * unit)


class Trajectory(NamedTuple):
    """A run, with a row for the start and one for each step. Rows lead in every leaf.

    Attributes:
        params: The iterate θ.
        lookahead: The look-ahead y.
        gradient: The gradient that the optimizer was given: at y for `nesterov`, at θ for
            `heavy_ball`. It is conjugated for complex parameters.
        value: The objective at θ, with the penalty of a `prox`, as `minimize` reports it.
    """

    params: Tree
    lookahead: Tree
    gradient: Tree
    value: jax.Array


def trajectory(
    optimizer: optax.GradientTransformation,
    fun: Callable[..., Any],
    params: Tree,
    *args: Any,
    steps: int,
    velocity: Tree = None,
) -> Trajectory:
    """Runs any optax optimizer on `fun(params, *args)` in one `scan`, and records its path.

    The optimizer is offered `value`, `grad` and `value_fn`, which line searches need. For one
    that is not ours, both points are its parameters.

    `velocity` starts `nesterov` or `heavy_ball` in motion. It is the textbook's v₀, the signed
    displacement that led to `params`, in either convention.

    Raises:
        ValueError: If the rows cannot fit in memory, or where `eval_params` refuses.

    Examples:
        >>> run = nag.trajectory(nag.nesterov(0.1), lambda x: x**2 / 2, 1.0, steps=2)
        >>> print(run.params.round(4), run.lookahead.round(4))
        [1.    0.9   0.729] [1.     0.81   0.5751]
    """
    optimizer = checked_optimizer("optimizer", optimizer)
    steps, params = whole_number("steps", steps, 0), inexact_arrays(params, "params")
    _check_fits(steps, params)
    objective = checked_objective(fun, args)
    if velocity is None:
        state = optimizer.init(params)
    else:
        params, state = in_motion(optimizer, params, velocity)
    state, listeners = _listened_to(state)
    check = bool(method_states(state))

    def value_of(params: Tree) -> jax.Array:
        return objective(params)[0]

    def step(carry: tuple[Tree, Any], _: None) -> tuple[tuple[Tree, Any], Trajectory]:
        params, state = carry
        value, gradient = jax.value_and_grad(value_of)(params)
        gradient = optax.tree.conj(gradient)
        iterate = eval_params(state, params, check=check)
        lookahead = lookahead_params(state, params, check=check)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=value_of
        )
        total = value_of(iterate) + jnp.asarray(_penalty(listeners, iterate), value.dtype)
        row = Trajectory(iterate, lookahead, gradient, total)
        return (optax.apply_updates(params, updates), state), row

    return jax.lax.scan(step, (params, state), length=steps + 1)[1]


def _listened_to(state: Any) -> tuple[Any, list[Listener]]:
    """`state`, with a listener for each method that has a prox."""
    nodes, structure = jax.tree.flatten(state, is_leaf=lambda node: isinstance(node, HasProx))
    nodes = [Listener() if isinstance(node, HasProx) else node for node in nodes]
    return jax.tree.unflatten(structure, nodes), [x for x in nodes if isinstance(x, Listener)]


def _penalty(listeners: list[Listener], params: Tree) -> Any:
    """The sum of the methods' penalties, each on the leaves that it updates."""
    leaves = dict(jax.tree.leaves_with_path(params))
    return sum(
        heard.prox.value(jax.tree.map_with_path(lambda path, _: leaves[path], heard.places))
        for heard in listeners
        if heard.prox is not None
    )


def _check_fits(steps: int, params: Tree) -> None:
    row = 3 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params)) + 4
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if memory is None and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if memory is not None and (steps + 1) * row > memory:
        raise ValueError(
            f"`steps`={steps:,} needs {(steps + 1) * row / 2**30:,.1f} GiB of memory for the"
            f" trajectory, and there are {memory / 2**30:,.1f}. Take fewer steps."
        )
