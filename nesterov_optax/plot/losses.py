"""Training and test losses."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from nesterov_optax.plot.canvas import (
    BLOW_UP,
    MARKERS,
    Axes,
    add_legend,
    axes_or_new,
    colours,
    mark_divergence,
)


def learning_curves(
    losses: Mapping[str, Sequence[float]],
    test_losses: Mapping[str, Mapping[int, float]] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draws training losses, averaged over a fiftieth of the run, and test losses as markers.

    Args:
        losses: For each label, the batch loss at every step.
        test_losses: For some of those labels, the test loss at some steps.
        ax: Where to draw.
    """
    ax = axes_or_new(ax)
    for (label, history), colour, marker in zip(
        losses.items(), colours(losses), itertools.cycle(MARKERS), strict=False
    ):
        values = np.asarray(history, np.float64)
        if not len(values):
            raise ValueError(f"`losses` has no entries for {label!r}.")
        windows = np.array_split(np.arange(len(values)), min(len(values), 50))
        steps, means = np.transpose([(window.mean(), values[window].mean()) for window in windows])
        blown_up = ~(means <= means[0] + BLOW_UP * abs(means[0]))
        rows = max(int(np.argmax(blown_up)), 1) if blown_up[-1] else len(means)
        suffix = " (diverged)" if blown_up[-1] else ""
        ax.plot(steps[:rows], means[:rows], color=colour, label=f"{label}, training{suffix}")
        if blown_up[-1]:
            mark_divergence(ax, steps[rows - 1], means[rows - 1], colour)
            continue
        if tested := (test_losses or {}).get(label):
            ax.plot(
                list(tested),
                list(tested.values()),
                f"{marker}:",
                color=colour,
                markersize=4,
                label=f"{label}, test",
            )
    positive = all(np.all(np.asarray(line.get_ydata()) > 0) for line in ax.lines)
    ax.set(xlabel="step", ylabel="loss", yscale="log" if positive else "linear")
    add_legend(ax)
    return ax
