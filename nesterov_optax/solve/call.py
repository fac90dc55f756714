"""Checks the arguments that `minimize` and `path` share, and traces their functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, number, whole_number
from nesterov_optax._core.trees import Tree, inexact_arrays, scalar_dtype, widened
from nesterov_optax.convex.method import ConvexMethod, Rule
from nesterov_optax.prox.base import Prox, checked
from nesterov_optax.solve.layout import Layout
from nesterov_optax.solve.objective import traced_objective
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.state import Task
from nesterov_optax.solve.terms import traced_terms

_BUDGET = 10_000
_BUDGET_WITH_TERMS = 500_000  # a few dozen outer iterations, of which the last are ill-conditioned
_LARGEST_BUDGET = 2**28  # which leaves room in an int32 for the count of evaluations
_METHOD_HELP = (
    "`method` must be `auto_fista`, `fista` or `pogm`, waiting to be called with `prox=`, as in"
    " `method=functools.partial(nag.fista, 0.1)`."
)


def checked_start(params: Tree) -> Tree:
    params = widened(inexact_arrays(params, "params"))
    if optax.tree.size(params) == 0:
        raise ValueError("`params` holds no numbers to optimize.")
    return params


def task_of(
    fun: Callable[..., Any] | None,
    params: Tree,
    args: tuple[Any, ...],
    *,
    prox: Prox | None,
    terms: Any,
    method: Any,
    tol: Any,
    max_steps: Any,
    has_aux: bool,
    throw: bool,
) -> Task:
    if fun is None and not terms:
        raise TypeError("`fun` is None, so the objective must be in `terms`, but there are none.")
    if fun is not None and not callable(fun):
        raise TypeError(f"`fun` must be a function of the parameters, got a {type(fun).__name__}.")
    rule = _rule_of(method, checked(prox))
    if terms and rule.fixed_rate:
        raise ValueError(
            "A `method` with a fixed step size cannot solve `terms`, whose curvature grows with"
            " each outer iteration. Leave `method` out."
        )
    if tol is not None:
        tol = number("tol", tol, NONNEGATIVE)
    if max_steps is None:
        max_steps = _BUDGET_WITH_TERMS if terms else _BUDGET
    elif not is_traced(max_steps):
        max_steps = min(whole_number("max_steps", max_steps, 0), _LARGEST_BUDGET)

    prox = None if prox is None else prox.resolved(params)
    if fun is None:
        objective = traced_objective(lambda x: jnp.zeros((), scalar_dtype(x)), params, (), has_aux)
    else:
        objective = traced_objective(fun, params, args, has_aux)
    terms = traced_terms(terms, params, args)
    problem = Problem(Layout.of(params), objective, prox)
    return Task(problem, rule, tol, max_steps, terms, throw=throw and bool(terms))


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
