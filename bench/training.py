"""Six optimizers on Fashion-MNIST, each tuned on a grid of the same size.

The last 10,000 training images are held out for tuning. Each finished run is appended to a file, so
an interrupted benchmark resumes where it stopped.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from bench.step import nbytes
from bench.timing import environment, interleave, print_table, spread
from nesterov_optax.demo import data, idx
from nesterov_optax.demo.errors import DivergedError
from nesterov_optax.demo.settings import OPTIMIZERS, Settings
from nesterov_optax.demo.training import Trainer
from nesterov_optax.plot import COLOURS

LABELS = {
    "sgd": "SGD",
    "heavy_ball": "heavy ball",
    "nesterov": "Nesterov",
    "adam": "AdamW",
    "nadamw": "NAdamW",
    "accelerated_adamw": "accelerate(adamw)",
}
# The full length first. A shorter run gets its own full schedule.
LENGTHS = {"mlp": (1500, 1250, 1000), "cnn": (900, 750)}
SEEDS = (0, 1, 2)
GRID = 5
# The grid's spacing in doublings, and the seeds that choose the rate. A CNN run is dearer.
FINE, COARSE = (0.5, SEEDS), (1.0, SEEDS[:1])
TUNING = {"mlp": FINE, "cnn": COARSE}
Seeds = tuple[int, ...]
HELD_OUT = 10_000
METRICS = ("training loss", "validation loss")


class Lab:
    """Runs experiments, and remembers their results in `log`."""

    def __init__(self, folder: Path, log: Path) -> None:
        images, labels = idx.read_split(folder, "train")
        train = images[:-HELD_OUT], labels[:-HELD_OUT]
        self.dataset = data.from_arrays(*train, images[-HELD_OUT:], labels[-HELD_OUT:])
        self.dataset = self.dataset._replace(train=jax.device_put(self.dataset.train))
        self._test = data.from_arrays(*train, *idx.read_split(folder, "t10k")).test
        self._train = jax.device_get(self.dataset.train)
        self._log, self._bar = log, tqdm(unit="run", desc="training")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        # What follows the last newline is a line that an interruption cut short.
        lines = log.read_text().split("\n")[:-1]
        log.write_text("".join(line + "\n" for line in lines))
        self._results = dict(map(json.loads, lines))

    def result(self, settings: Settings) -> dict[str, float]:
        key = f"{settings} on {self.dataset.digest}"
        if key not in self._results:
            self._bar.set_postfix_str(
                f"{settings.model} {settings.optimizer} {settings.learning_rate:g}"
            )
            self._results[key] = self._run(settings)
            with self._log.open("a") as log:
                print(json.dumps([key, self._results[key]]), file=log)
            self._bar.update()
        return self._results[key]

    def over_seeds(self, settings: Settings, metric: str, seeds: Seeds = SEEDS) -> np.ndarray:
        return np.array([self.result(dataclasses.replace(settings, seed=s))[metric] for s in seeds])

    def _run(self, settings: Settings) -> dict[str, float]:
        trainer = Trainer(settings, self.dataset)
        try:
            for _ in trainer.run():
                pass
            variables = trainer.variables()
            splits = (self._train, self.dataset.test, self._test)
            train, validation, test = (trainer.score(variables, split) for split in splits)
        except DivergedError:
            return dict.fromkeys(METRICS, np.inf) | {"test accuracy": 0.0}
        return dict(zip(METRICS, (train.loss, validation.loss), strict=True)) | {
            "test accuracy": test.accuracy
        }

    def tuned(self, settings: Settings, metric: str, grid: tuple[float, Seeds]) -> Settings:
        """The best of five rates, on a grid that slides until the best is inside it."""
        spacing, seeds = grid

        def loss(place: int) -> float:
            return self.over_seeds(doubled(settings, place * spacing), metric, seeds).mean()

        centre, edge = 0, GRID // 2
        while True:
            best = min(range(centre - edge, centre + edge + 1), key=loss)
            if abs(best - centre) < edge:
                return doubled(settings, best * spacing)
            centre += int(np.sign(best - centre))


def doubled(settings: Settings, times: float) -> Settings:
    return dataclasses.replace(settings, learning_rate=settings.learning_rate * 2.0**times)


def default(model: str, optimizer: str) -> Settings:
    """The centre of the grid: short runs want twice the rate of the command's long ones."""
    return doubled(Settings(optimizer, *OPTIMIZERS[optimizer], LENGTHS[model][0], model), 1)


def mean_and_spread(samples: np.ndarray, digits: int = 3) -> str:
    return f"{samples.mean():.{digits}f} ± {samples.std(ddof=1):.{digits}f}"


def steps_to(target: float, lengths: tuple[int, ...], losses: np.ndarray) -> str:
    """The shortest length whose mean loss reaches `target`, interpolated in its logarithm."""
    means = losses.mean(axis=1)
    reached = np.flatnonzero(means <= target)
    if not len(reached):
        return f"> {lengths[0]:,}"
    last = reached[-1]
    if last == len(lengths) - 1:
        return f"≤ {lengths[-1]:,} (≥ {lengths[0] / lengths[-1]:.1f}×)"
    steps = np.exp(np.interp(target, means[last : last + 2], np.log(lengths[last : last + 2])))
    return f"{steps:,.0f} ({lengths[0] / steps:.2f}×)"


def costs(lab: Lab, model: str) -> dict[str, list[str]]:
    """The time of a whole training step, interleaved, and the optimizer's state."""
    steps = 50

    def job(progress: Iterator[int]) -> Callable[[], int]:
        return lambda: next(taken for taken in progress if taken % steps == 0)

    trainers = {name: Trainer(default(model, name), lab.dataset) for name in LABELS}
    seconds = interleave({name: job(trainer.run()) for name, trainer in trainers.items()}, 12)
    return {
        name: [spread(1e3 * seconds[name] / steps), f"{nbytes(trainer.state.opt_state):,}"]
        for name, trainer in trainers.items()
    }


def compare(lab: Lab, model: str, axes: np.ndarray) -> None:
    lengths = LENGTHS[model]
    tuned = {
        (name, m): lab.tuned(default(model, name), m, TUNING[model])
        for name in LABELS
        for m in METRICS
    }
    losses = {
        key: np.array([lab.over_seeds(dataclasses.replace(best, steps=n), key[1]) for n in lengths])
        for key, best in tuned.items()
    }
    rows, cost = [], costs(lab, model)
    for name, label in LABELS.items():
        row = [label, " / ".join(f"{tuned[name, m].learning_rate:.2g}" for m in METRICS)]
        for metric in METRICS:
            target = losses["adam", metric][0].mean()
            row += [
                mean_and_spread(losses[name, metric][0]),
                steps_to(target, lengths, losses[name, metric]),
            ]
        accuracy = 100 * lab.over_seeds(tuned[name, METRICS[1]], "test accuracy")
        rows.append([*row, mean_and_spread(accuracy, 1), *cost[name]])
    header = ["optimizer", "rates", METRICS[0], "steps to AdamW's", METRICS[1], "steps to AdamW's"]
    print_table(
        f"{model}, {lengths[0]:,} steps",
        [*header, "test accuracy, %", "ms a step", "state, bytes"],
        rows,
    )

    for metric, ax in zip(METRICS, axes, strict=True):
        for index, (name, label) in enumerate(LABELS.items()):
            found, shifted = losses[name, metric], np.array(lengths) * (1 + 0.003 * (index - 2.5))
            style = {
                "color": COLOURS[index],
                "marker": "osD^vP"[index],
                "capsize": 2,
                "label": label,
            }
            ax.errorbar(shifted, found.mean(axis=1), found.std(axis=1, ddof=1), **style)
        ax.set(
            title=model.upper(), xlabel="steps in the run", ylabel=f"final {metric}", xticks=lengths
        )


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--log", type=Path, default=Path("bench/runs/training.jsonl"))
    return parser


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--plot", type=Path, default=Path("docs/images/training.png"))
    arguments = parser.parse_args()
    print(environment())
    lab = Lab(arguments.data, arguments.log)
    figure = Figure(figsize=(9, 3.4 * len(arguments.models) + 0.4), layout="constrained")
    grid = figure.subplots(len(arguments.models), 2, squeeze=False)
    for model, axes in zip(arguments.models, grid, strict=True):
        compare(lab, model, axes)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
