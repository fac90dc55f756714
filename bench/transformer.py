"""Optimizers racing on a character-level transformer, by the validation loss of what is saved.

Each has three choices tuned on one seed, and is then judged on three other seeds. The text is that
of Debian's `bible-kjv`, unless --text names a file.
"""

import argparse
import functools
import hashlib
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import nesterov_optax as nag
from bench import language_model, search
from bench.timing import environment, print_table

STEPS, WARMUP, B2, WEIGHT_DECAY = 1000, 100, 0.99, 1e-4
LENGTHS = (STEPS, 850, 700, 600, 500, 400)
TUNING_SEED, SEEDS = 0, (1, 2, 3)

MOMENTA = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
LADDERS = {
    "rate": search.doublings(0.5),
    "b1": MOMENTA,
    "momentum": MOMENTA,
    "b2": (0.8, 0.9, 0.95, 0.99, 0.999, 0.9999),
    # The last share of the run, over which the rate falls linearly to 0. Beyond 1, it's a cosine.
    "cooldown": (0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 2.0),
    "window": (1 / 3, 1 / 5, 1 / 10, 1 / 20, 1 / 40, 1 / 80, 1 / 160),
}


def rate_schedule(steps: Any, rate: Any, cooldown: Any = 0.0) -> optax.Schedule:
    def at(count: jax.Array) -> jax.Array:
        left = jnp.clip((steps - count) / (steps - WARMUP), 0, 1)
        linear = jnp.minimum(left / jnp.maximum(cooldown, 1e-9), 1)
        shape = jnp.where(cooldown > 1, jnp.sin(left * jnp.pi / 2) ** 2, linear)
        return rate * jnp.minimum(count / WARMUP, 1) * jnp.where(cooldown > 0, shape, 1)

    return at


def adamw(rate: optax.Schedule, b1: Any, nesterov: bool = False) -> Any:
    return optax.adamw(rate, b1, B2, weight_decay=WEIGHT_DECAY, nesterov=nesterov)


def schedule_free(rate: optax.Schedule, b1: Any, b2: Any) -> Any:
    return optax.contrib.schedule_free_adamw(rate, b1=b1, b2=b2, weight_decay=WEIGHT_DECAY)


def averaged_adamw(rate: optax.Schedule, momentum: Any, window: Any = 0.1) -> Any:
    return nag.averaged_adamw(rate, momentum=momentum, decay=nag.schedules.window(window), b2=B2)


def averaged_nadamw(rate: optax.Schedule, b1: Any, momentum: Any) -> Any:
    return nag.average(adamw(rate, b1, nesterov=True), momentum=momentum)


def muon(rate: optax.Schedule, b1: Any) -> Any:
    """As its authors advise, the embeddings and the head are left to Adam."""

    def layout(path: Any, leaf: jax.Array) -> Any:
        is_hidden = leaf.ndim == 2 and path[0].key.startswith("Dense")
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    layouts = functools.partial(jax.tree.map_with_path, layout)
    return optax.contrib.muon(
        rate, beta=b1, weight_decay=WEIGHT_DECAY, adam_b2=B2, muon_weight_dimension_numbers=layouts
    )


def averaged_muon(rate: optax.Schedule, b1: Any, momentum: Any) -> Any:
    return nag.average(muon(rate, b1), momentum=momentum)


def at_iterate(state: Any, params: Any) -> Any:
    return nag.eval_params(state, params, check=False)


class Contender(NamedTuple):
    build: Callable[..., optax.GradientTransformation]
    start: search.Choice
    saved: Callable[[Any, Any], Any] = at_iterate


CONTENDERS = {
    "AdamW": Contender(adamw, {"rate": 0.01, "b1": 0.7, "cooldown": 0.7}),
    "NAdamW": Contender(
        functools.partial(adamw, nesterov=True), {"rate": 0.01, "b1": 0.9, "cooldown": 0.7}
    ),
    "schedule_free_adamw": Contender(
        schedule_free,
        {"rate": 0.01, "b1": 0.9, "b2": B2},
        lambda state, params: optax.contrib.schedule_free_eval_params(state[1], params),
    ),
    "averaged_adamw": Contender(averaged_adamw, {"rate": 0.00707, "momentum": 0.8, "window": 0.1}),
    "averaged_adamw, cooled": Contender(
        averaged_adamw, {"rate": 0.00707, "momentum": 0.8, "cooldown": 0.2}
    ),
    "average(nadamw)": Contender(averaged_nadamw, {"rate": 0.00707, "b1": 0.5, "momentum": 0.7}),
    "Muon": Contender(muon, {"rate": 0.02, "b1": 0.9, "cooldown": 0.7}),
    "average(muon)": Contender(averaged_muon, {"rate": 0.0283, "b1": 0.7, "momentum": 0.5}),
}


def optimizer(name: str, choice: search.Choice, steps: Any) -> optax.GradientTransformation:
    rest = dict(choice)
    rate = rate_schedule(steps, rest.pop("rate"), rest.pop("cooldown", 0.0))
    return optax.chain(optax.clip_by_global_norm(1.0), CONTENDERS[name].build(rate, **rest))


@functools.partial(jax.jit, static_argnums=0)
def take_step(name: str, choice: Any, steps: Any, params: Any, state: Any, gradients: Any) -> Any:
    updates, state = optimizer(name, choice, steps).update(gradients, state, params)
    return optax.apply_updates(params, updates), state


class Race:
    def __init__(self, text: bytes, log: Path) -> None:
        self._corpus, self._log = language_model.Corpus(text), search.Log(log)
        self._digest = hashlib.sha256(text).hexdigest()[:12]
        self._bar = tqdm(unit="run", desc="training")

    def loss(self, name: str, choice: search.Choice, steps: int, seed: int) -> float:
        # At a constant rate, a shorter run is the start of the longest.
        length = steps if choice.get("cooldown") else STEPS
        key = f"{name}, {choice}, {length} steps, seed {seed}, text {self._digest}"
        return self._log.result(key, lambda: self._run(name, choice, length, seed))[str(steps)]

    def losses(self, name: str, choice: search.Choice, steps: int) -> np.ndarray:
        return np.array([self.loss(name, choice, steps, seed) for seed in SEEDS])

    def tuned(self, name: str) -> search.Choice:
        start = CONTENDERS[name].start
        ladders = {axis: LADDERS[axis] for axis in start}
        return search.tuned(lambda c: self.loss(name, c, STEPS, TUNING_SEED), start, ladders)

    def _run(self, name: str, choice: search.Choice, steps: int, seed: int) -> dict[str, float]:
        corpus, losses = self._corpus, {}
        params = corpus.start(seed)
        state = optimizer(name, choice, steps).init(params)
        for step, chunks in enumerate(corpus.batches(seed, steps), 1):
            gradients = language_model.gradient(corpus.model, params, chunks)
            params, state = take_step(name, choice, steps, params, state, gradients)
            if step in LENGTHS:
                loss = corpus.validation_loss(CONTENDERS[name].saved(state, params))
                losses[str(step)] = np.inf if np.isnan(loss) else loss
        self._bar.update()
        return losses


def row(race: Race, name: str, choice: search.Choice, target: float) -> list[str]:
    return [
        name,
        ", ".join(f"{axis} {value:.3g}" for axis, value in choice.items()),
        search.mean_and_spread(race.losses(name, choice, STEPS)),
        search.steps_to(target, lambda steps: race.losses(name, choice, steps).mean(), LENGTHS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--log", type=Path, default=Path("bench/runs/transformer.jsonl"))
    arguments = parser.parse_args()
    bible = ["bible", "-f", "gen1:1-rev22:21"]
    text = arguments.text.read_bytes() if arguments.text else subprocess.check_output(bible)
    race = Race(text, arguments.log)
    best = {name: race.tuned(name) for name in arguments.only}
    target = race.losses("AdamW", race.tuned("AdamW"), STEPS).mean()
    rows = [row(race, name, choice, target) for name, choice in best.items()]
    header = ["optimizer", "tuned", "validation loss", "steps to AdamW's"]
    print_table(f"{environment()}, {STEPS:,} steps", header, rows)


if __name__ == "__main__":
    main()
