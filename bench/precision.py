"""What solving in float64 costs a caller whose x64 flag is off.

First a large problem with float32 data, with and without `dtype`. Then each way of calling, which
`--against` compares with another checkout that has the flag on. A first call gets a fresh process.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import nesterov_optax as nag
from bench.checkouts import package_in, parser_with_checkout
from bench.problems import logistic, mean_squares
from bench.timing import environment, in_fresh_process, interleave, peak_bytes, print_table, timed
from nesterov_optax._core.tracing import enable_x64

ROWS, COLUMNS = 100_000, 500
PROCESSES = 3


def large(dtype: Any) -> list[str]:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROWS, COLUMNS), np.float32)
    signs = np.sign(x[:, :10].sum(1) + 3 * generator.standard_normal(ROWS, np.float32))
    data = jax.block_until_ready(jax.device_put((x, signs)))

    def solve() -> nag.Result:
        return nag.minimize(logistic, jnp.zeros(COLUMNS), *data, dtype=dtype)

    before = peak_bytes()
    result, first = timed(solve)
    growth = (peak_bytes() - before) / 1e6
    later = np.median([timed(solve)[1] for _ in range(3)])
    return [f"{result.evaluations}", f"{first:.1f}", f"{later:.1f}", f"{growth:,.0f}"]


def calls(package: Any) -> dict[str, Callable[[], Any]]:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(500, 40))
    y, start = x[:, :5].sum(1) + generator.normal(size=500), jnp.zeros(40)
    frame, series, strengths = pd.DataFrame(x), pd.Series(y), jnp.linspace(0.05, 0.5, 4)
    prox = package.prox

    def lasso(strength: Any, data: Any = (x, y)) -> jax.Array:
        return package.minimize(mean_squares, start, *data, prox=prox.l1(strength)).params

    compiled, slope = jax.jit(lasso), jax.grad(lambda strength: lasso(strength).sum())
    median = [(lambda w: y - x @ w, prox.pinball(0.5))]
    return {
        "plain": lambda: lasso(0.1),
        "pandas": lambda: lasso(0.1, (frame, series)),
        "`jit`": lambda: compiled(0.1),
        "`vmap`": lambda: jax.vmap(lasso)(strengths),
        "`grad`": lambda: slope(0.1),
        "`path`": lambda: package.path(mean_squares, start, x, y, prox=prox.l1(1.0)),
        "`terms`": lambda: package.minimize(None, start, terms=median),
    }


def first_call(directory: Path | None, name: str) -> float:
    jax.config.update("jax_enable_x64", directory is not None)
    return timed(calls(package_in(directory))[name])[1]


def later_calls(checkouts: list[Path | None], name: str) -> Any:
    def job(directory: Path | None) -> Callable[[], Any]:
        def call() -> Any:
            with enable_x64(directory is not None):
                return own()

        with enable_x64(directory is not None):
            own = calls(package_in(directory))[name]
        return call

    seconds = interleave({str(directory): job(directory) for directory in checkouts}, 101)
    return np.median([*seconds.values()], axis=1)


def main() -> None:
    against = parser_with_checkout(__doc__).parse_args().against
    print(environment())
    print_table(
        f"Logistic regression on {ROWS:,} × {COLUMNS} in float32",
        ["`dtype`", "evaluations", "first call, s", "later calls, s", "growth of peak RSS, MB"],
        [[f"`{dtype}`", *in_fresh_process(large, dtype)] for dtype in (None, "float32")],
    )
    checkouts, rows = [None, against] if against else [None], []
    for name in calls(nag):
        firsts = [
            [in_fresh_process(first_call, directory, name) for directory in checkouts]
            for _ in range(PROCESSES)
        ]
        ours, *others = np.c_[np.median(firsts, axis=0), later_calls(checkouts, name)]
        ratios = [f"{ratio:.2f}" for other in others for ratio in ours / other]
        rows.append([name, f"{ours[0]:.1f}", f"{1e3 * ours[1]:.1f}", *ratios])
    header = ["call", "first, s", "later, ms"]
    header += ["first, ours / its", "later, ours / its"] if against else []
    print_table("A regression on 500 × 40", header, rows)


if __name__ == "__main__":
    main()
