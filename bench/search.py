"""Tuning that treats every optimizer alike, and a log from which a benchmark resumes."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Choice = dict[str, Any]


def doublings(spacing: float) -> list[float]:
    """Learning rates from about 1e-4 to 3."""
    return [float(f"{0.01 * 2.0**power:.3g}") for power in np.arange(-7, 8.5, spacing)]


def tuned(
    loss: Callable[[Choice], float], start: Choice, ladders: Mapping[str, Sequence]
) -> Choice:
    """Moves one choice at a time along its ladder, until no neighbour has a lower loss."""
    best, previous = start, None
    while best != previous:
        previous = best
        for name, ladder in ladders.items():
            rung = ladder.index(best[name])
            nearby = [best | {name: value} for value in ladder[max(rung - 1, 0) : rung + 2]]
            best = min([best, *nearby], key=loss)
    return best


class Log:
    """Results by key, one on each line of a file. Several processes may share it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path

    def result(self, key: str, compute: Callable[[], Any]) -> Any:
        results = dict(map(json.loads, self._path.read_text().splitlines()))
        if key not in results:
            results[key] = compute()
            with self._path.open("a") as file:
                file.write(json.dumps([key, results[key]]) + "\n")
        return results[key]


def mean_and_spread(samples: np.ndarray, digits: int = 3) -> str:
    return f"{samples.mean():.{digits}f} ± {samples.std(ddof=1):.{digits}f}"


def steps_to(target: float, loss_at: Callable[[int], float], lengths: Sequence[int]) -> str:
    """The length whose loss is `target`, interpolated in its logarithm. The longest comes first."""
    if loss_at(lengths[0]) > target:
        return f"> {lengths[0]:,}"
    for longer, shorter in itertools.pairwise(lengths):
        if loss_at(shorter) > target:
            losses = [loss_at(longer), loss_at(shorter)]
            steps = np.exp(np.interp(target, losses, np.log([longer, shorter])))
            return f"{steps:,.0f} ({lengths[0] / steps:.2f}×)"
    return f"≤ {lengths[-1]:,} (≥ {lengths[0] / lengths[-1]:.1f}×)"
