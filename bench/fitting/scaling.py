"""Time and memory of a step and of a solve at ten times the size, and scikit-learn on the lasso."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from bench.fitting.convex import target_of, work_needed
from bench.fitting.problems import Penalty, Problem, evaluations_of, l1, ten_problems
from bench.fitting.solvers import auto_fista, compiled_run, solvers_for
from bench.timing import (
    environment,
    in_fresh_process,
    interleave,
    peak_bytes,
    print_table,
    spread,
    timed,
)

STEPS = 20
SIZES = (10**5, 10**6)
PENALTIES = {"none": Penalty(), "l1": l1(10.0)}


def separable(size: int, penalty: Penalty) -> Problem:
    """Its gradient is one pass over memory, so the solver's own cost shows."""
    curvatures = np.logspace(0, 4, size)
    return Problem(
        lambda x, d: jnp.sum(d * (x - 1) ** 2) / 2, np.zeros(size), (curvatures,), penalty
    )


def chain(size: int, penalty: Penalty) -> Problem:
    """Smoothing along a chain: a condition number of 101, under units that span 10⁴."""

    def fun(x: Any, units: Any, signal: Any) -> jax.Array:
        z = units * x
        return (jnp.sum((z - signal) ** 2) + 25 * jnp.sum(jnp.diff(z) ** 2)) / 2

    generator = np.random.default_rng(0)
    data = (10 ** generator.uniform(0, 4, size), generator.normal(size=size))
    return Problem(fun, np.zeros(size), data, penalty)


def temporary_vectors(jobs: dict[str, functools.partial[Any]]) -> str:
    sizes = {int(n): job.func.memory_analysis().temp_size_in_bytes for n, job in jobs.items()}
    return " and ".join(f"{temporary / (8 * n):.1f}" for n, temporary in sizes.items())


def peak_growth(size: int, label: str) -> int:
    """The bytes that a plain call, with its compilation, adds to this process's peak RSS."""
    jax.config.update("jax_enable_x64", True)
    solve = chain(size, PENALTIES[label]).minimizer()
    before = peak_bytes()
    jax.block_until_ready(solve())
    return peak_bytes() - before


def whole_solves() -> None:
    rows = []
    for label, penalty in PENALTIES.items():
        jobs = {str(size): chain(size, penalty).compiled_minimizer() for size in SIZES}
        # A solve takes so long that it is timed once.
        results, seconds = zip(*map(timed, jobs.values()), strict=True)
        each = [1e3 * s / int(r.evaluations) for r, s in zip(results, seconds, strict=True)]
        growth = [in_fresh_process(peak_growth, size, label) for size in SIZES]
        rows.append(
            [
                label,
                " and ".join(map(evaluations_of, results)),
                " and ".join(f"{milliseconds:.2f}" for milliseconds in each),
                f"{seconds[1] / seconds[0]:.1f}",
                temporary_vectors(jobs),
                " and ".join(f"{g / (8 * n):.0f}" for g, n in zip(growth, SIZES, strict=True)),
                f"{(growth[1] - growth[0]) / (8 * (SIZES[1] - SIZES[0])):.0f}",
            ]
        )
    header = [
        "prox",
        "evaluations",
        "ms an evaluation",
        "ratio of times",
        "XLA's temporary vectors",
    ]
    header += ["peak RSS growth with compilation, in vectors", "its slope, in vectors"]
    print_table("`minimize` on a chain of 10⁵ and 10⁶ parameters", header, rows)


def scaling() -> None:
    rows = []
    for label, penalty in PENALTIES.items():
        problems = {size: separable(size, penalty) for size in SIZES}
        for name, make in solvers_for(problems[SIZES[0]]).items():
            jobs = {str(size): compiled_run(make, p, STEPS) for size, p in problems.items()}
            small, large = interleave(jobs, 7).values()
            milliseconds = f"{1e3 * np.median(large) / STEPS:.1f}"
            rows.append(
                [label, name, milliseconds, spread(large / small, 1), temporary_vectors(jobs)]
            )
    header = ["prox", "solver", "ms a step at 10⁶", "time relative to 10⁵", "memory, in vectors"]
    print_table("Ten times the size", header, rows)


def against_scikit_learn() -> None:
    problem = ten_problems()["lasso"]
    target, (features, response) = target_of(problem), problem.data
    features = np.asfortranarray(features)

    def fit(sweeps: int, precompute: bool) -> np.ndarray:
        model = Lasso(3e-3, fit_intercept=False, tol=0, max_iter=sweeps, precompute=precompute)
        return model.fit(features, response).coef_

    # It is given exactly the sweeps that it needs, as we are given our steps.
    low, high = 1, 2**14
    while low < high:
        middle = (low + high) // 2
        reached = problem.objective(fit(middle, True)) <= target
        low, high = (low, middle) if reached else (middle + 1, high)
    jobs = {
        "`auto_fista`": compiled_run(
            auto_fista, problem, work_needed(auto_fista, problem, target)[0]
        ),
        "`minimize`, with its stopping rule": problem.minimizer(),
        "scikit-learn": functools.partial(fit, low, False),
        "scikit-learn, precompute=True": functools.partial(fit, low, True),
    }
    seconds = interleave(jobs, 15)
    rows = [
        [name, spread(1e3 * s, 1), spread(s / seconds["`auto_fista`"])]
        for name, s in seconds.items()
    ]
    print_table(f"The lasso problem, {low} sweeps", ["solver", "ms", "time / `auto_fista`"], rows)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(environment())
    scaling()
    whole_solves()
    against_scikit_learn()


if __name__ == "__main__":
    main()
