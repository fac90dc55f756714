"""What solving in float64 costs on float32 data, with x64 off. Each row gets a fresh process."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nesterov_optax as nag
from bench.fitting.problems import logistic
from bench.timing import environment, in_fresh_process, peak_bytes, print_table, timed

ROWS, COLUMNS = 100_000, 500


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


def main() -> None:
    print(environment())
    print_table(
        f"Logistic regression on {ROWS:,} × {COLUMNS} in float32",
        ["`dtype`", "evaluations", "first call, s", "later calls, s", "growth of peak RSS, MB"],
        [[f"`{dtype}`", *in_fresh_process(large, dtype)] for dtype in (None, "float32")],
    )


if __name__ == "__main__":
    main()
