"""Tuning that treats every optimizer alike, and a log from which a benchmark resumes."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Choice = dict[str, Any]
TUNING_SEED, SEEDS = 0, (1, 2, 3)


def doublings(spacing: float) -> list[float]:
    """Learning rates from about 1e-4 to 3."""
    return [float(f"{0.01 * 2.0**power:.3g}") for power in np.arange(-7, 8.5, spacing)]


def tuned(
    losses: Callable[[list[Choice]], np.ndarray], start: Choice, ladders: Mapping[str, Sequence]
) -> Choice:
    """The best choice seen, once none of its neighbours on any ladder has a lower loss.

    Each round tries all neighbours of one choice, and then takes all the moves that helped.
    """
    seen: list[tuple[float, Choice]] = []
    centres, centre = [], start
    while centre not in centres:
        centres.append(centre)
        moves = []
        for name, value in centre.items():
            rung = ladders[name].index(value)
            nearby = ladders[name][max(rung - 1, 0) : rung + 2]
            moves += [{name: other} for other in nearby if other != value]
        choices = [centre, *(centre | move for move in moves)]
        found = losses(choices)
        seen += zip(found, choices, strict=True)
        least, best = min(seen, key=lambda pair: pair[0])
        helpful = [moves[i] for i in np.argsort(-found[1:]) if found[1 + i] < found[0]]
        combined = centre | {name: value for move in helpful for name, value in move.items()}
        centre = combined if least in found and combined not in centres else best
    return centre


class Log:
    """Results by key, one on each line of a file. Several processes may share it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path

    def read(self) -> dict[str, Any]:
        return dict(map(json.loads, self._path.read_text().splitlines()))

    def add(self, results: Mapping[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write("".join(json.dumps(pair) + "\n" for pair in results.items()))


def mean_and_spread(samples: np.ndarray, digits: int = 3) -> str:
    return f"{samples.mean():.{digits}f} ± {samples.std(ddof=1):.{digits}f}"


def steps_to(target: float, lengths: Sequence[int], losses: np.ndarray) -> float:
    """The first length whose loss is `target`, interpolated in its logarithm.

    It is NaN if that lies outside `lengths`, which rise.
    """
    first = np.argmax(losses <= target)
    if first == 0:
        return np.nan
    pair = [first, first - 1]
    return float(np.exp(np.interp(target, losses[pair], np.log(lengths)[pair])))
