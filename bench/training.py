"""Optimizers racing on Fashion-MNIST, by the validation loss of what is saved.

The last 10,000 training images are held out. Each optimizer has its rate, momentum and weight decay
tuned on some seeds, and is then judged on three others.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from bench import search
from bench.timing import environment, interleave, print_table, spread
from nesterov_optax.demo import data, idx
from nesterov_optax.demo.errors import DivergedError
from nesterov_optax.demo.settings import Settings
from nesterov_optax.demo.training import Trainer

FOLDER = Path("/usr/share/datasets/fashion-mnist")
HELD_OUT = 10_000
# The full length first. A shorter run gets its own full schedule.
LENGTHS = {"mlp": (1500, 1250, 1000, 750), "cnn": (900, 750, 600, 450)}
TUNING_SEEDS, SEEDS = {"mlp": (0, 4, 5), "cnn": (0,)}, (1, 2, 3)
LADDERS = {
    "learning_rate": search.doublings(1),
    "momentum": (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "weight_decay": (0.0, 5e-5, 2e-4, 5e-4, 2e-3, 0.01, 0.05, 0.2, 0.5, 2.0),
}


def contender(optimizer: str, rate: float, momentum: float, decay: float, **rest: object) -> dict:
    tuned = dict(zip(LADDERS, (rate, momentum, decay), strict=True))
    return {"optimizer": optimizer, **tuned, **rest}


CONTENDERS = {
    "AdamW": contender("adam", 0.005, 0.9, 0.05),
    "NAdamW": contender("nadamw", 0.005, 0.9, 0.05),
    "averaged_adamw": contender("averaged_adamw", 0.005, 0.8, 0.05, schedule="constant"),
    "accelerate(adamw)": contender("accelerated_adamw", 0.005, 0.9, 0.05),
    "nesterov": contender("nesterov", 0.16, 0.9, 5e-4),
    "heavy_ball": contender("heavy_ball", 0.16, 0.9, 5e-4),
}


def held_out_split(folder: Path) -> tuple[data.Dataset, data.Split]:
    """The training and validation images, and the test images."""
    images, labels = idx.read_split(folder, "train")
    train = images[:-HELD_OUT], labels[:-HELD_OUT]
    dataset = data.from_arrays(*train, images[-HELD_OUT:], labels[-HELD_OUT:])
    test = data.from_arrays(*train, *idx.read_split(folder, "t10k")).test
    return dataset._replace(train=jax.device_put(dataset.train)), test


class Race:
    def __init__(self, folder: Path, log: Path) -> None:
        self.dataset, self._test = held_out_split(folder)
        self._log, self._bar = search.Log(log), tqdm(unit="run", desc="training")

    def results(self, settings: Settings, metric: str = "loss", seeds: tuple = SEEDS) -> np.ndarray:
        def result(run: Settings) -> float:
            key = f"{run} on {self.dataset.digest}"
            return self._log.result(key, lambda: self._run(run))[metric]

        return np.array([result(dataclasses.replace(settings, seed=seed)) for seed in seeds])

    def tuned(self, model: str, name: str) -> Settings:
        def settings(choice: search.Choice) -> Settings:
            return Settings(**choice, steps=LENGTHS[model][0], model=model)

        def loss(choice: search.Choice) -> float:
            return self.results(settings(choice), seeds=TUNING_SEEDS[model]).mean()

        return settings(search.tuned(loss, CONTENDERS[name], LADDERS))

    def _run(self, settings: Settings) -> dict[str, float]:
        trainer = Trainer(settings, self.dataset)
        self._bar.update()
        try:
            list(trainer.run())
            saved, state = trainer.variables(), trainer.state
            models = {
                "loss": saved,
                "running statistics": saved | {"batch_stats": state.batch_stats},
                "params": {"params": state.params, "batch_stats": state.batch_stats},
            }
            losses = {key: trainer.score(m, self.dataset.test).loss for key, m in models.items()}
            return losses | {"accuracy": 100 * trainer.score(saved, self._test).accuracy}
        except DivergedError:
            return {"loss": np.inf, "accuracy": 0.0}


def step_times(race: Race, best: dict[str, Settings]) -> dict[str, str]:
    """The time of a whole training step over AdamW's."""

    def job(progress: Iterator[int]) -> Callable[[], int]:
        return lambda: next(taken for taken in progress if taken % 50 == 0)

    jobs = {name: job(Trainer(settings, race.dataset).run()) for name, settings in best.items()}
    seconds = interleave(jobs, 12)
    return {name: spread(seconds[name] / seconds["AdamW"]) for name in best}


def compare(race: Race, model: str) -> None:
    best = {name: race.tuned(model, name) for name in CONTENDERS}
    target = race.results(best["AdamW"]).mean()

    def row(name: str, tuned: Settings) -> list[str]:
        def loss_at(steps: int) -> float:
            return race.results(dataclasses.replace(tuned, steps=steps)).mean()

        return [
            name,
            ", ".join(f"{getattr(tuned, axis):g}" for axis in LADDERS),
            search.mean_and_spread(race.results(tuned)),
            search.steps_to(target, loss_at, LENGTHS[model]),
            search.mean_and_spread(race.results(tuned, "accuracy"), 1),
        ]

    rows = [row(name, tuned) for name, tuned in best.items()]
    rows = [
        [*cells, time] for cells, time in zip(rows, step_times(race, best).values(), strict=True)
    ]
    header = ["optimizer", "rate, momentum, weight decay", "validation loss", "steps to AdamW's"]
    print_table(
        f"{model}, {LENGTHS[model][0]:,} steps", [*header, "test accuracy, %", "time"], rows
    )
    vary_the_average(race, best["averaged_adamw"])


def vary_the_average(race: Race, tuned: Settings) -> None:
    variants = {
        "the default momentum": {"momentum": 0.8},
        "window 0.05": {"window": 0.05},
        "window 0.2": {"window": 0.2},
        "cosine decay": {"schedule": "cosine", "learning_rate": 2 * tuned.learning_rate},
    }
    losses = {name: race.results(dataclasses.replace(tuned, **v)) for name, v in variants.items()}
    losses["at params"] = race.results(tuned, "params")
    if tuned.model == "cnn":
        losses["with running statistics"] = race.results(tuned, "running statistics")
    rows = [[name, search.mean_and_spread(samples)] for name, samples in losses.items()]
    print_table("averaged_adamw, with one change", ["change", "validation loss"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER)
    parser.add_argument("--log", type=Path, default=Path("bench/runs/training.jsonl"))
    parser.add_argument("--models", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    arguments = parser.parse_args()
    print(environment())
    race = Race(arguments.data, arguments.log)
    for model in arguments.models:
        compare(race, model)


if __name__ == "__main__":
    main()
