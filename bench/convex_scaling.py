"""A convex step's time and memory at ten times the size, and scikit-learn on the lasso."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from bench.convex import compiled_run, ours, solvers_for, target_of, work_needed
from bench.problems import Penalty, Problem, l1, ten_problems
from bench.timing import environment, interleave, print_table, spread

STEPS = 20
SIZES = (10**5, 10**6)


def separable(size: int, penalty: Penalty) -> Problem:
    """Its gradient is one pass over memory, so the solver's own cost shows."""
    curvatures = np.logspace(0, 4, size)
    return Problem(
        lambda x, d: jnp.sum(d * (x - 1) ** 2) / 2, np.zeros(size), (curvatures,), penalty
    )


def scaling() -> None:
    rows = []
    for label, penalty in {"none": Penalty(), "l1": l1(10.0)}.items():
        problems = {size: separable(size, penalty) for size in SIZES}
        for name, make in solvers_for(problems[SIZES[0]]).items():
            jobs = {str(size): compiled_run(make, p, STEPS) for size, p in problems.items()}
            small, large = interleave(jobs, 7).values()
            vectors = [
                f"{job.func.memory_analysis().temp_size_in_bytes / (8 * size):.1f}"
                for size, job in zip(SIZES, jobs.values(), strict=True)
            ]
            milliseconds = f"{1e3 * np.median(large) / STEPS:.1f}"
            rows.append(
                [label, name, milliseconds, spread(large / small, 1), " and ".join(vectors)]
            )
    header = ["prox", "solver", "ms a step at 10⁶", "time over that at 10⁵", "memory, in vectors"]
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
        "ours": compiled_run(ours, problem, work_needed(ours, problem, target)[0]),
        "scikit-learn": functools.partial(fit, low, False),
        "scikit-learn, precompute=True": functools.partial(fit, low, True),
    }
    seconds = interleave(jobs, 15)
    rows = [[name, spread(1e3 * s, 1), spread(s / seconds["ours"])] for name, s in seconds.items()]
    print_table(f"The lasso problem, {low} sweeps", ["solver", "ms", "time / ours"], rows)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(environment())
    scaling()
    against_scikit_learn()


if __name__ == "__main__":
    main()
