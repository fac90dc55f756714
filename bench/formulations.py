"""Other ways to write Nesterov's step in plain JAX, against the limit of five passes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bench.step import LARGE, MOMENTUM, RATE, Stepper, tree
from bench.timing import environment, interleave, print_table, spread

Pair = tuple[jax.Array, jax.Array]
BLOCK = 2**15  # three such blocks fit in a core's cache


def new_velocity(p: jax.Array, v: jax.Array, g: jax.Array) -> Pair:
    v = MOMENTUM * v + g
    return p - RATE * (g + MOMENTUM * v), v


def old_velocity(p: jax.Array, v: jax.Array, g: jax.Array) -> Pair:
    return p - RATE * ((1 + MOMENTUM) * g + MOMENTUM**2 * v), MOMENTUM * v + g


def variadic_reduce(p: jax.Array, v: jax.Array, g: jax.Array) -> Pair:
    """A reduction is the one operation with two outputs that might keep them in one loop."""
    both = tuple(x[None] for x in new_velocity(p, v, g))
    return lax.reduce(both, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))


def blocked(p: jax.Array, v: jax.Array, g: jax.Array) -> Pair:
    """Both fusions on one block at a time, so that the second reads from the cache."""

    def one_block(index: jax.Array, carry: Pair) -> Pair:
        start = index * BLOCK
        new = new_velocity(*(lax.dynamic_slice_in_dim(x, start, BLOCK) for x in (*carry, g)))
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice(x, y, (start,)), carry, new)

    return lax.fori_loop(0, len(p) // BLOCK, one_block, (p, v))


def packed(p: jax.Array, v: jax.Array, g: jax.Array) -> Pair:
    """One output: `p` carries the velocity as its imaginary part."""
    return lax.complex(*new_velocity(p.real, p.imag, g)), v


def stepper(form: Callable[..., Pair], gradients: list[jax.Array]) -> Stepper:
    def step(*trees: list[jax.Array]) -> tuple[list[jax.Array], ...]:
        return tuple(map(list, zip(*map(form, *trees), strict=True)))

    params = [jnp.ones_like(g, "complex64" if form is packed else None) for g in gradients]
    return Stepper(step, params, optax.tree.zeros_like(gradients), gradients, repeats=3)


def main() -> None:
    gradients = tree(LARGE, 0)
    forms = (new_velocity, old_velocity, variadic_reduce, blocked, packed)
    jobs = {form.__name__.replace("_", " "): stepper(form, gradients) for form in forms}
    seconds = interleave(jobs | {"sgd": Stepper.of(optax.sgd(RATE), gradients, 3)}, rounds=30)
    one_pass = np.array(seconds["sgd"]) / 3
    rows = [[name, spread(seconds[name] / one_pass, 1), jobs[name].temporary_mib] for name in jobs]
    print_table(environment(), ["formulation", "time, in passes", "temporary, MiB"], rows)


if __name__ == "__main__":
    main()
