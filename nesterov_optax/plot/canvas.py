"""What all pictures share: the axes, the colours and the legend."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

try:
    from matplotlib.axes import Axes as Axes
except ModuleNotFoundError as error:
    _ADVICE = 'Plots need matplotlib: in a clone of the project, run pip install ".[plot]"'
    raise ModuleNotFoundError(_ADVICE, name=error.name) from error

Floats: TypeAlias = NDArray[np.float64]

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
METHOD_COLOURS = {
    "nesterov": COLOURS[0],
    "heavy ball": COLOURS[1],
    **dict.fromkeys(["sgd", "gradient descent"], COLOURS[2]),
    **dict.fromkeys(["adam", "adamw"], COLOURS[3]),
    **dict.fromkeys(["average", "averaged adamw"], COLOURS[4]),
    "nadamw": COLOURS[5],
    **dict.fromkeys(["accelerate", "accelerate adamw", "accelerated adamw"], COLOURS[6]),
    # From Paul Tol's muted palette, which suits those readers too.
    "fista": "#332288",
    "pogm": "#882255",
    "auto fista": "#999933",
    "muon": "#555555",
    "averaged soap": "#117733",
}
_SPARE_COLOURS = ("#AA4499", "#44AA99", "#777777", *COLOURS)
MARKERS = "os^DvP"
BLOW_UP = 10


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def add_legend(ax: Axes) -> None:
    """Above the axes, where it can cover no data."""
    labels = ax.get_legend_handles_labels()[1]
    columns = 3 if len(labels) == 3 and len("".join(labels)) < 36 else 2
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)


def scale_for(values: Floats) -> str:
    """Logarithmic, unless there is nothing that it could show."""
    return "log" if np.any(np.isfinite(values) & (values > 0)) else "linear"


def mark_divergence(ax: Axes, x: float, y: float, colour: str) -> None:
    ax.plot(
        x, y, "X", color=colour, markersize=11, markeredgecolor="white", clip_on=False, zorder=5
    )


def _method(label: str) -> str:
    return re.sub(r"[\W_]+", " ", str(label)).strip().lower()


def colours(labels: Iterable[str]) -> list[str]:
    """A label that names a method gets its colour. The others get those that are left."""
    own = [METHOD_COLOURS.get(_method(label)) for label in labels]
    own = [None if colour in own[:place] else colour for place, colour in enumerate(own)]
    spare = itertools.cycle([c for c in _SPARE_COLOURS if c not in own] or _SPARE_COLOURS)
    return [colour or next(spare) for colour in own]


def styles(palette: Iterable[str] = COLOURS) -> Iterator[dict[str, Any]]:
    """Those of successive lines."""
    for colour, marker in zip(palette, itertools.cycle(MARKERS), strict=False):
        yield {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.2}
