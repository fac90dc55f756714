"""The entry point: checks a call, compiles it once, and reports its outcome."""

import functools
from collections.abc import Callable
from typing import Any

import optax

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, number, whole_number
from nesterov_optax._core.trees import Scalar, Tree, inexact_arrays, widened
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.convex.method import ConvexMethod, Rule
from nesterov_optax.prox.base import Prox, checked
from nesterov_optax.solve import driver
from nesterov_optax.solve.failure import raising
from nesterov_optax.solve.layout import Layout
from nesterov_optax.solve.objective import traced_objective
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.result import Result
from nesterov_optax.solve.state import Task

_LARGEST_BUDGET = 2**28  # which leaves room in an int32 for the count of evaluations
_METHOD_HELP = (
    "`method` must be `auto_fista`, `fista` or `pogm`, waiting to be called with `prox=`, as in"
    " `method=functools.partial(nag.fista, 0.1)`."
)


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    *args: Any,
    prox: Prox | None = None,
    method: Callable[..., optax.GradientTransformation] = auto_fista,
    tol: Scalar | None = None,
    max_steps: int = 10_000,
    has_aux: bool = False,
    throw: bool = True,
    progress: bool = False,
) -> Result:
    """Minimizes `fun(params, *args)` plus the penalty or constraint `prox`, in one compiled loop.

    The parameters may be in any units: it scales them, runs `method`, and finishes by Newton's
    method. It works under `jit`, `vmap` and `grad`. Derivatives with respect to `args`, closed-over
    arrays and the prox's numbers come from the solution's fixed point, and take no memory per step.

    Args:
        fun: f, smooth and with a real scalar value. It is traced at every call, so what it
            closes over is read anew, and compiled once for each thing that it does.
        params: The start, any pytree. It is projected onto the constraint, and integers and
            half precision are taken as floats of at least single precision.
        *args: Further arguments of `fun`. Python integers and strings are compiled in.
        prox: h, an operator from `nesterov_optax.prox`.
        method: A convex method, which is called with `prox=`, such as
            `functools.partial(fista, 0.1)`.
        tol: The largest relative distance to the answer that counts as converged. By default it is
            eps^¾, and 3√eps once Newton's corrections are rounding noise.
        max_steps: The budget, of the method's steps and the iterations of Newton's corrections.
        has_aux: Whether `fun` returns a pair of the value and anything else.
        throw: If false, a failure is reported in `status` alone, with no host callback.
        progress: Whether to show a tqdm bar.

    Returns:
        The solution and how it was reached.

    Raises:
        ConvergenceError: If the solve fails and `throw` is true. Under `jit` or `vmap` it is JAX's
            runtime error, with the same message.
        BadStartError: A `ConvergenceError` for an objective that is not finite at the start.

    Examples:
        >>> target = jnp.array([3.0, -0.5])
        >>> fun = lambda x: jnp.sum((x - target) ** 2) / 2
        >>> print(nag.minimize(fun, jnp.zeros(2), prox=nag.prox.l1(1.0)).params.round(4))
        [2. 0.]
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, got a {type(fun).__name__}.")
    params = widened(inexact_arrays(params, "params"))
    if optax.tree.size(params) == 0:
        raise ValueError("`params` holds no numbers to optimize.")
    rule = _rule_of(method, checked(prox))
    if tol is not None:
        tol = number("tol", tol, NONNEGATIVE)
    if not is_traced(max_steps):
        max_steps = min(whole_number("max_steps", max_steps, 0), _LARGEST_BUDGET)

    prox = None if prox is None else prox.resolved(params)
    layout = Layout.of(params)
    problem = Problem(layout, traced_objective(fun, params, args, has_aux), prox)
    result, marks = driver.solve(Task(problem, rule, tol, max_steps), params, progress)
    return raising(result, layout, marks) if throw else result


def _rule_of(method: Any, prox: Prox | None) -> Rule:
    if isinstance(method, functools.partial) and "prox" in method.keywords:
        raise TypeError("Pass `prox` to `minimize`, which hands it on to `method`.")
    try:
        built = method(prox=prox)
    except TypeError as error:
        raise TypeError(f"{_METHOD_HELP} Calling it failed: {error}") from error
    if not isinstance(built, ConvexMethod):
        raise TypeError(_METHOD_HELP)
    return built.rule
