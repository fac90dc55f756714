"""The error of a float32 average after 10⁶ steps, against a float64 one of the same weights."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import nesterov_optax as nag
from bench.timing import environment, print_table

STEPS, ENTRIES = 10**6, 64
DECAYS = 0.999, 0.9999, 0.99999, None, 0.999999
JITTERS = 0.1, 0.01, 0.001, 0.0


def weights(count: Any, jitter: float) -> jax.Array:
    """They span a power of two, and settle by a tenth of their size over a tenth of the run."""
    settling = jnp.linspace(1, 2, ENTRIES, endpoint=False) * (
        1 + 0.1 * jnp.exp(-10 * count / STEPS)
    )
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), count), (ENTRIES,), "float32")
    return (settling * (1 + jitter * noise)).astype("float32")


def error(decay: float | None, jitter: float) -> float:
    optimizer = nag.average(optax.identity(), decay=decay)

    def step(count: Any, carry: Any) -> Any:
        params, state, exact = carry
        _, state = optimizer.update(params, state, params)
        params, kept = weights(count + 1, jitter), decay or nag.schedules.window()(count)
        return params, state, kept * exact + (1 - kept) * params.astype(float)

    start = weights(0, jitter)
    first = start, optimizer.init(start), start.astype(float)
    params, state, exact = jax.lax.fori_loop(0, STEPS, step, first)
    return float(abs(nag.eval_params(state, params) / exact - 1).max())


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rows = [[d or "the default", *(f"{error(d, x):.0e}" for x in JITTERS)] for d in DECAYS]
    print_table(environment(), ["`decay`", *(f"jitter {x:g}" for x in JITTERS)], rows)


if __name__ == "__main__":
    main()
