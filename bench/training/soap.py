"""What `averaged_soap` costs beside AdamW and Muon: seconds to a loss, compilation and memory.

The tuned choices and the steps come from the log of `race.py`, which runs what it lacks. On
a CPU, set OPENBLAS_NUM_THREADS=1.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nesterov_optax as nag
from bench.timing import environment, interleave, print_table, timed
from bench.training import race
from bench.training.networks import CONTEXT, Transformer
from bench.training.step import MIB, Stepper, nbytes

PARTS = 20  # of a run, which take turns with those of the other runs
OPTIMIZERS = {
    "AdamW": optax.adamw(1e-3),
    "Muon": optax.contrib.muon(1e-3),
    "averaged_soap": nag.averaged_soap(1e-3),
}


def training(racer: race.Racer, run: race.Run) -> Iterator[Any]:
    """Compiles, and then yields after each part of the run."""
    data, batches = racer.network.training, racer.batches(run.seed, run.steps)
    carry = jax.jit(functools.partial(racer.start, run))()
    yield carry
    step = jax.jit(functools.partial(racer.step, run), donate_argnums=0)
    step = step.lower(carry, batches[0], data).compile()
    yield carry
    for part in np.array_split(batches, PARTS):
        for indices in part:
            carry = step(carry, indices, data)
        yield carry


def seconds_to_the_loss(title: str, arguments: argparse.Namespace) -> None:
    field = race.racers(title, arguments)
    runs = {
        name: field[name]
        .tuned()
        ._replace(steps=round(field[name].steps_to(field["AdamW"])), seed=1)
        for name in OPTIMIZERS
    }
    trainings = {name: training(field[name], run) for name, run in runs.items()}
    sizes = {name: nbytes(next(each)[1]) for name, each in trainings.items()}
    compiling = {name: timed(each.__next__)[1] for name, each in trainings.items()}
    parts = {name: each.__next__ for name, each in trainings.items()}
    seconds = {name: x.sum() for name, x in interleave(parts, PARTS, warm_up=False).items()}
    rows = [
        [
            name,
            f"{run.steps:,}",
            f"{1e3 * seconds[name] / run.steps:.2f}",
            f"{seconds[name]:.2f}",
            f"{seconds[name] / seconds['Muon']:.2f}",
            f"{compiling[name]:.1f}",
            f"{sizes[name] / MIB:.1f}",
        ]
        for name, run in runs.items()
    ]
    header = ["steps", "ms a step", "seconds", "over Muon's", "compiling, s", "state, MiB"]
    print_table(f"{title}, to AdamW's loss", ["optimizer", *header], rows)


def cost_of_an_update(width: int, layers: int) -> None:
    """Without the gradient. SOAP is timed over a whole wait, with its one turn."""
    shapes = jax.eval_shape(
        Transformer(256, width, layers).init, jax.random.key(0), jnp.zeros((1, CONTEXT), int)
    )
    gradients = optax.tree.random_like(jax.random.key(0), shapes)
    rows = []
    for name, optimizer in OPTIMIZERS.items():
        stepper, compiling = timed(functools.partial(Stepper.of, optimizer, gradients, 1))
        stepper()
        if name == "averaged_soap":  # as late in a run, where a turn comes every 50 steps
            late = optax.tree.set(stepper.carry[1], soap_count=jnp.int32(10**4))
            stepper.carry = stepper.carry[0], late
        milliseconds = np.array([1e3 * timed(stepper)[1] for _ in range(50)])
        times = (f"{x:.1f}" for x in (np.median(milliseconds), milliseconds.mean(), compiling))
        rows.append([name, *times, f"{nbytes(stepper.carry[1]) / nbytes(gradients):.1f}"])
        del stepper
    header = ["optimizer", "median, ms", "mean, ms", "init and compiling, s", "state over weights"]
    title = f"{layers} layers of width {width}, {nbytes(gradients) / MIB:,.0f} MiB"
    print_table(title, header, rows)


def main() -> None:
    parser = race.parser_of_races(__doc__, ["transformer", "wide", "mlp", "cnn"])
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 48])
    parser.add_argument("--width", type=int, default=64)
    arguments = parser.parse_args()
    print(environment())
    for title in arguments.networks:
        seconds_to_the_loss(title, arguments)
    for layers in arguments.layers:
        cost_of_an_update(arguments.width, layers)


if __name__ == "__main__":
    main()
