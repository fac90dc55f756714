"""What the first call of `minimize` costs in a fresh process, in float64, with its compilation."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.checkouts import package_in, parser_with_checkout
from bench.problems import Problem, l1, regression
from bench.timing import environment, in_fresh_process, interleave, print_table, timed

PROCESSES = 3
ENTRIES = 300
LEAVES = (1, 30, 100)


def small_lasso() -> Problem:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(100, 20))
    return regression(x, x[:, :5].sum(1) + generator.normal(size=100), l1(0.1))


def quadratic(leaves: int) -> Problem:
    def fun(params: Any, curvatures: Any) -> jax.Array:
        return sum(jnp.sum(d * (x - 1) ** 2) for x, d in zip(params, curvatures, strict=True)) / 2

    start, curvatures = np.zeros(ENTRIES), np.logspace(0, 2, ENTRIES)
    return Problem(fun, np.split(start, leaves), (np.split(curvatures, leaves),), l1(2.0))


def first_call(directory: Path | None, leaves: int | None) -> float:
    """Its seconds on the quadratic or, without `leaves`, on the lasso."""
    jax.config.update("jax_enable_x64", True)
    problem = small_lasso() if leaves is None else quadratic(leaves)
    result, seconds = timed(problem.minimizer(package_in(directory)))
    if not result.converged:
        raise RuntimeError(f"The solve failed with status {result.status}.")
    return seconds


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    against = parser_with_checkout(__doc__).parse_args().against
    checkouts = {"ours": None} | ({"the other checkout": against} if against else {})
    print(environment())
    firsts = [
        [in_fresh_process(first_call, d, None) for d in checkouts.values()]
        for _ in range(PROCESSES)
    ]
    repeats = interleave(
        {key: small_lasso().minimizer(package_in(d)) for key, d in checkouts.items()}, 101
    )
    rows = [
        ["100 × 20 lasso, first call", *(f"{s:.2f} s" for s in np.median(firsts, axis=0))],
        [
            "100 × 20 lasso, repeated call",
            *(f"{1e3 * np.median(s):.2f} ms" for s in repeats.values()),
        ],
    ]
    for leaves in LEAVES:
        # A checkout that compiles each leaf on its own would take minutes.
        cells = [
            f"{in_fresh_process(first_call, d, leaves):.2f} s" if d is None or leaves == 1 else ""
            for d in checkouts.values()
        ]
        shape = "1 leaf" if leaves == 1 else f"{leaves} leaves"
        rows.append([f"quadratic with l1, {ENTRIES} entries in {shape}, first call", *cells])
    print_table("First calls", ["call", *checkouts], rows)


if __name__ == "__main__":
    main()
