"""Optimizers racing on networks, by the validation loss of the point that one would save.

Each has its choices tuned on one seed, and is then judged on three others. The text is that of
Debian's `bible-kjv`, unless --text names a file. It is meant for a GPU.
"""

import argparse
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from bench.timing import environment, print_table
from bench.training import search
from bench.training.contenders import LADDERS, Setting, contenders
from bench.training.networks import FASHION_MNIST, NETWORKS, Network
from bench.training.search import SEEDS, TUNING_SEED, Choice

SHARES = (0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # a shorter run has its own cooldown
RATE_FACTORS = (0.25, 0.5, 1, 2, 4)
LANES = 1 if jax.default_backend() == "cpu" else 15  # runs side by side, under `vmap`


class Run(NamedTuple):
    choice: Choice
    steps: int
    seed: int


class Racer:
    """One contender on one network."""

    def __init__(self, title: str, network: Network, name: str, log: search.Log) -> None:
        self.network, self._log, self._contender = network, log, contenders(network)[name]
        self._key = f"{title} on {hashlib.sha256(network.source).hexdigest()[:12]}, {name}"
        self.lengths = [round(share * network.steps) for share in SHARES]
        self._lanes = (
            jax.jit(jax.vmap(self.start)),
            jax.jit(jax.vmap(self.step, (0, 0, 0, None)), donate_argnums=1),
            jax.jit(lambda carry, *data: jax.lax.map(lambda c: self.validate(c, *data), carry)),
        )

    def _optimizer(self, run: Run) -> optax.GradientTransformation:
        method = self._contender.build(Setting(self.network, run.choice, run.steps))
        return optax.chain(optax.clip_by_global_norm(self.network.clip_norm), method)

    def start(self, run: Run) -> Any:
        params = self.network.start(jax.random.key(run.seed))
        return params, self._optimizer(run).init(params)

    def step(self, run: Run, carry: Any, indices: jax.Array, training: Any) -> Any:
        (params, state), batch = carry, jax.tree.map(lambda field: field[indices], training)
        gradients = jax.grad(self.network.loss)(params, batch)
        updates, state = self._optimizer(run).update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def validate(self, carry: Any, held_out: Any, training: Any) -> jax.Array:
        saved = self._contender.saved(carry[1][1], carry[0])
        return self.network.validation_loss(saved, held_out, training)

    def batches(self, seed: int, steps: int) -> np.ndarray:
        """The examples of each step. Each epoch has its own order."""
        generator, needed = np.random.default_rng(seed), steps * self.network.batch
        examples = len(jax.tree.leaves(self.network.training)[0])
        epochs = [generator.permutation(examples) for _ in range(1 + needed // examples)]
        return np.concatenate(epochs)[:needed].reshape(steps, -1).astype(np.int32)

    def _trained(self, runs: list[Run]) -> Iterator[tuple[Run, float]]:
        (start, step, validate), network = self._lanes, self.network
        padded = (runs * LANES)[:LANES]  # so that all calls share a program
        lanes = jax.device_put(jax.tree.map(lambda *x: np.array(x, np.float32), *padded))
        lanes = lanes._replace(seed=lanes.seed.astype(np.int32))
        longest, carry = max(run.steps for run in runs), start(lanes)
        batches = np.stack([self.batches(run.seed, longest) for run in padded], 1)
        for taken, indices in enumerate(batches, 1):
            carry = step(lanes, carry, indices, network.training)
            if ended := [lane for lane, run in enumerate(runs) if run.steps == taken]:
                losses = np.asarray(validate(carry, network.held_out, network.training))
                yield from ((runs[i], float(np.nan_to_num(losses[i], nan=np.inf))) for i in ended)

    def losses(self, runs: Sequence[Run]) -> np.ndarray:
        def key(run: Run) -> str:
            return f"{self._key}: {sorted(run.choice.items())}, {run.steps} steps, seed {run.seed}"

        known = self._log.read()
        missing = sorted((run for run in runs if key(run) not in known), key=lambda run: run.steps)
        for first in range(0, len(missing), LANES):
            results = self._trained(missing[first : first + LANES])
            self._log.add({key(run): loss for run, loss in results})
        known = self._log.read()
        return np.array([known[key(run)] for run in runs])

    def tuned(self) -> Run:
        steps = round(self._contender.share * self.network.steps)

        def losses(choices: list[Choice]) -> np.ndarray:
            return self.losses([Run(choice, steps, TUNING_SEED) for choice in choices])

        return Run(search.tuned(losses, self._contender.start, LADDERS), steps, TUNING_SEED)

    def judged(self, runs: list[Run]) -> np.ndarray:
        """A row of the seeds' losses for each run."""
        seeded = [run._replace(seed=seed) for run in runs for seed in SEEDS]
        return self.losses(seeded).reshape(len(runs), -1)

    def by_length(self) -> np.ndarray:
        best = self.tuned()
        return self.judged([best._replace(steps=steps) for steps in self.lengths])

    def by_rate(self) -> np.ndarray:
        best = self.tuned()
        choices = [best.choice | {"rate": f * best.choice["rate"]} for f in RATE_FACTORS]
        return self.judged([best._replace(choice=choice) for choice in choices])

    def steps_to(self, adamw: "Racer") -> float:
        """The steps in which it reaches AdamW's last loss."""
        target = adamw.by_length()[-1].mean()
        return search.steps_to(target, self.lengths, self.by_length().mean(1))


def row(name: str, racer: Racer, adamw: Racer) -> list[str]:
    losses, steps = racer.by_length(), racer.steps_to(adamw)
    reached = f"{steps:,.0f} ({racer.network.steps / steps:.2f}×)"
    return [
        name,
        *(search.mean_and_spread(losses[SHARES.index(share)]) for share in (0.5, 1.0)),
        "outside the lengths tried" if np.isnan(steps) else reached,
        ", ".join(f"{axis} {value:g}" for axis, value in racer.tuned().choice.items()),
    ]


def parser_of_races(description: str | None, networks: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=networks)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--images", type=Path, default=FASHION_MNIST)
    parser.add_argument("--log", type=Path, default=Path("bench/runs/race.jsonl"))
    return parser


def racers(title: str, arguments: argparse.Namespace) -> dict[str, Racer]:
    network, log = NETWORKS[title](arguments.text, arguments.images), search.Log(arguments.log)
    return {name: Racer(title, network, name, log) for name in contenders(network)}


def main() -> None:
    parser = parser_of_races(__doc__, list(NETWORKS))
    parser.add_argument("--only", nargs="+", help="the contenders, such as Muon")
    arguments = parser.parse_args()
    print(environment())
    for title in arguments.networks:
        field = racers(title, arguments)
        adamw, steps = field["AdamW"], field["AdamW"].network.steps
        header = [f"loss in {steps // 2:,}", f"loss in {steps:,}", "steps to AdamW's", "tuned"]
        rows = [
            row(name, field[name], adamw) for name in field if name in (arguments.only or field)
        ]
        print_table(title, ["optimizer", *header], rows)
        curves = {name: field[name].by_rate().mean(1) for name in ("AdamW", "averaged_soap")}
        rows = [[name, *(f"{loss:.3f}" for loss in curve)] for name, curve in curves.items()]
        print_table(f"{title}, by the rate", ["optimizer", *(f"× {f}" for f in RATE_FACTORS)], rows)


if __name__ == "__main__":
    main()
