"""`minimize` and its peers on R's public data sets (the Rdatasets collection), at their defaults.

A fit is right if the solver says that it converged, and its standardized coefficients are within
10⁻⁴ of the reference, unless its row names another limit. A gradient with its value counts 1, as
does a product with the Hessian, and a bare value ½.
"""

import argparse
import collections
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import scipy.optimize

import nesterov_optax as nag
from bench.fitting import regressions
from bench.fitting.regressions import COLUMNS, MODELS, OBJECTIVES, Array, Fit
from bench.timing import environment, geometric_mean, print_table

OUTCOMES = RIGHT, FAILED, WRONG = "right", "failed, and said so", "silently wrong"
Solution = tuple[Any, Any, Any]  # the coefficients, whether it converged, and the evaluations


def with_minimize(fit: Fit, dtype: Any = None) -> Solution:
    loss, penalty = MODELS[fit.model]
    prox = {"l1": nag.prox.l1(fit.l1), "nonnegative": nag.prox.box(fit.lower, np.inf)}.get(penalty)
    data = (jnp.asarray(v) for v in (fit.x, fit.y, fit.weight, fit.ridge))
    result = nag.minimize(
        OBJECTIVES[loss], jnp.zeros(COLUMNS), *data, prox=prox, dtype=dtype, throw=False
    )
    return result.params, result.converged, result.evaluations


@functools.partial(jax.jit, static_argnums=0)
def _value_and_gradient(loss: str, w: Any, *data: Any) -> Any:
    return jax.value_and_grad(OBJECTIVES[loss])(w, *data)


def with_scipy(fit: Fit) -> Solution:
    """Each coefficient under an l1 penalty is split into a positive and a negative part."""
    data, split = jax.device_put((fit.x, fit.y, fit.weight, fit.ridge)), fit.l1 > 0
    join = np.c_[np.eye(COLUMNS), -np.eye(COLUMNS)[:, split]]
    cost = np.r_[fit.l1, fit.l1[split]]
    bounds = scipy.optimize.Bounds(np.r_[np.where(split, 0, fit.lower), np.zeros(split.sum())])

    def fun(parts: Array) -> tuple[float, Array]:
        value, gradient = _value_and_gradient(MODELS[fit.model][0], join @ parts, *data)
        return float(value) + cost @ parts, np.asarray(gradient) @ join + cost

    with np.errstate(invalid="ignore", over="ignore"):
        result = scipy.optimize.minimize(
            fun, np.zeros(len(cost)), jac=True, method="L-BFGS-B", bounds=bounds
        )
    return join @ result.x, result.success, result.nfev


@functools.partial(jax.jit, static_argnums=0)
def _proximal_gradient(loss: str, l1: Any, lower: Any, *data: Any) -> Solution:
    """Each step takes one gradient, and each of its trials one prox and one bare value."""
    trials = jax.new_ref(jnp.zeros(()))

    def prox(w: Any, _: Any, step: Any) -> Any:
        trials[...] += 1
        return jnp.maximum(jaxopt.prox.prox_lasso(w, l1, step), lower)

    solver = jaxopt.ProximalGradient(
        lambda w: OBJECTIVES[loss](w, *data),
        prox,
        maxiter=10_000,
        implicit_diff=False,
        unroll=False,
    )
    w, state = solver.run(jnp.zeros(COLUMNS), None)
    return w, state.error <= solver.tol, state.iter_num + trials[...] / 2


def with_jaxopt(fit: Fit) -> Solution:
    data = (fit.x, fit.y, fit.weight, fit.ridge)
    return _proximal_gradient(MODELS[fit.model][0], fit.l1, fit.lower, *data)


class Entrant(NamedTuple):
    name: str
    solve: Callable[[Fit], Solution]
    x64: bool
    allowed: float


OURS = (
    Entrant("`minimize`", with_minimize, False, 1e-4),
    Entrant("`minimize` with x64 on, judged at 10⁻⁶", with_minimize, True, 1e-6),
    Entrant(
        "`minimize(dtype=float32)`, judged at 10⁻²",
        functools.partial(with_minimize, dtype=jnp.float32),
        False,
        1e-2,
    ),
)
PEERS = (
    Entrant("SciPy's L-BFGS-B, float64, judged at 10⁻²", with_scipy, True, 1e-2),
    Entrant(
        "jaxopt's `ProximalGradient`, float64, 10,000 steps, judged at 10⁻²",
        with_jaxopt,
        True,
        1e-2,
    ),
)


def score(entrant: Entrant, fits: list[Fit]) -> list[object]:
    """The entrant's row. Our own misses are listed on the standard error stream."""
    jax.config.update("jax_enable_x64", entrant.x64)
    counts, evaluations = collections.Counter(), []
    for fit in fits:
        w, converged, spent = entrant.solve(fit)
        with np.errstate(invalid="ignore", over="ignore"):
            off = regressions.error(fit, w)
        outcome = FAILED if not converged else RIGHT if off <= entrant.allowed else WRONG
        counts[outcome] += 1
        evaluations.append(float(spent))
        if outcome != RIGHT and entrant in OURS:
            miss = f"{fit.table}, {fit.model}: {outcome}, error {off:.1e} after {spent}"
            print(f"{entrant.name}, {miss}", file=sys.stderr)
    return [entrant.name, *(counts[key] for key in OUTCOMES), f"{geometric_mean(evaluations):,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--others", action="store_true", help="`minimize` alone, on a third of the other tables"
    )
    which.add_argument("--only", nargs="+", metavar="PACKAGE/TABLE", help="run only these tables")
    options = parser.parse_args()
    names = regressions.other_tables() if options.others else options.only or regressions.TABLES
    fits = list(regressions.fits(names))
    print(environment())
    rows = [score(entrant, fits) for entrant in (OURS if options.others else OURS + PEERS)]
    header = [f"solver, of {len(fits)} fits", *OUTCOMES, "evaluations, geometric mean"]
    print_table(f"{len(names)} of R's public data sets (the Rdatasets collection)", header, rows)


if __name__ == "__main__":
    main()
