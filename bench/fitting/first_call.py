"""A first call in a fresh process with x64 on, the next one, and a first with a cache on disk."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.fitting.checkouts import package_in, parser_with_checkout
from bench.fitting.problems import Problem, l1, logistic_problem, mean_squares, regression
from bench.timing import environment, in_fresh_process, print_table, timed

ENTRIES = 300

Job = Callable[[], Any]


def data(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, columns))
    return x, x[:, :5].sum(1) + generator.normal(size=rows)


def logistic(columns: int, package: ModuleType) -> Job:
    x, y = data(1000, columns)
    return logistic_problem(x, np.sign(y), 1e-3).minimizer(package)


def lasso(rows: int, columns: int, package: ModuleType) -> Job:
    return regression(*data(rows, columns), l1(0.1)).minimizer(package)


def jitted_lasso(package: ModuleType) -> Job:
    return jax.jit(lasso(100, 20, package))


def quadratic(leaves: int, package: ModuleType) -> Job:
    def fun(params: Any, curvatures: Any) -> jax.Array:
        return sum(jnp.sum(d * (x - 1) ** 2) for x, d in zip(params, curvatures, strict=True)) / 2

    start, curvatures = np.zeros(ENTRIES), np.logspace(0, 2, ENTRIES)
    problem = Problem(fun, np.split(start, leaves), (np.split(curvatures, leaves),), l1(2.0))
    return problem.minimizer(package)


def lasso_path(rows: int, columns: int, package: ModuleType) -> Job:
    arguments = mean_squares, np.zeros(columns), *data(rows, columns)
    return functools.partial(package.path, *arguments, prox=package.prox.l1(1.0), strengths=20)


def quantile_regression(package: ModuleType) -> Job:
    terms = [(lambda w, x, y: y - x @ w, package.prox.pinball(0.9))]
    return functools.partial(package.minimize, None, np.zeros(20), *data(2000, 20), terms=terms)


def fused_lasso(package: ModuleType) -> Job:
    _, signal = data(1000, 5)
    terms = [(jnp.diff, package.prox.l1(1.0))]
    return lambda: package.minimize(lambda x: jnp.sum((x - signal) ** 2), 0 * signal, terms=terms)


CALLS: dict[str, Callable[[ModuleType], Job]] = {
    "logistic regression, 20 entries": functools.partial(logistic, 20),
    "lasso, 20 entries": functools.partial(lasso, 100, 20),
    "the same under `jit`, with `throw=False`": jitted_lasso,
    "logistic regression, 300 entries": functools.partial(logistic, ENTRIES),
    "lasso, 2,000 entries": functools.partial(lasso, 200, 2000),
    "quadratic with l1, 300 entries": functools.partial(quadratic, 1),
    "the same in 100 leaves": functools.partial(quadratic, 100),
    "lasso path, 20 entries": functools.partial(lasso_path, 100, 20),
    "lasso path, 2,000 entries": functools.partial(lasso_path, 200, 2000),
    "quantile regression, 20 entries": quantile_regression,
    "fused lasso as a term, 1,000 entries": fused_lasso,
}


def two_calls(directory: Path | None, name: str, cache: str) -> tuple[float, float]:
    """The seconds of each."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    job = CALLS[name](package_in(directory))
    result, first = timed(job)
    if not np.all(result.converged):
        raise RuntimeError(f"The solve failed with status {result.status}.")
    return first, timed(job)[1]


def main() -> None:
    against = parser_with_checkout(__doc__).parse_args().against
    print(environment())

    def row(name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as cache:
            first, second = in_fresh_process(two_calls, None, name, f"{cache}/ours")
            cached, _ = in_fresh_process(two_calls, None, name, f"{cache}/ours")
            cells = [name, f"{first:.1f}", f"{1e3 * second:.0f}", f"{cached:.1f}"]
            if against:
                theirs, _ = in_fresh_process(two_calls, against, name, f"{cache}/theirs")
                cells.append(f"{theirs:.1f} ({theirs / first:.1f}×)")
        return cells

    header = ["call", "first call, s", "second call, ms", "first call with the cache, s"]
    header += ["the other checkout's first call, s"] if against else []
    print_table("First calls", header, map(row, CALLS))


if __name__ == "__main__":
    main()
