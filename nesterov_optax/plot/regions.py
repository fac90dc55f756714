"""The regions of stability."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nesterov_optax.diagnostics import max_stable_learning_rate
from nesterov_optax.plot.canvas import (
    MARKERS,
    METHOD_COLOURS,
    Axes,
    add_legend,
    axes_or_new,
)


def stability(
    curvature: float = 1.0,
    *,
    mark: Sequence[tuple[float, float]] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draws the rates and momenta at which each method is stable on a quadratic.

    Args:
        curvature: The Hessian's largest eigenvalue.
        mark: Pairs `(learning_rate, momentum)` to mark.
        ax: Where to draw.
    """
    momenta = np.linspace(0, 1 - 1e-6, 100)
    ours, heavy = (
        max_stable_learning_rate(curvature, momenta, m) for m in ("nesterov", "heavy_ball")
    )
    ax = axes_or_new(ax)
    blue, orange, green = (METHOD_COLOURS[name] for name in ("nesterov", "heavy ball", "sgd"))
    ax.fill_between(momenta, 0, ours, color=blue, alpha=0.3, label="both are stable")
    hatched: dict[str, Any] = {
        "facecolor": "none",
        "edgecolor": orange,
        "hatch": "///",
        "linewidth": 0,
    }
    ax.fill_between(momenta, ours, heavy, label="only heavy ball is stable", **hatched)
    ax.plot(momenta, ours, color=blue, label="Nesterov's limit")
    ax.plot(momenta, heavy, "--", color=orange, label="heavy ball's limit")
    plain = max_stable_learning_rate(curvature, momenta, "sgd")
    ax.plot(momenta, plain, ":", color=green, linewidth=2, label="SGD's limit")
    for (rate, momentum), marker in zip(
        np.reshape(mark, (-1, 2)), itertools.cycle(MARKERS), strict=False
    ):
        ax.plot(momentum, rate, marker, color="black", label=f"η = {rate:g}, β = {momentum:g}")
    ax.set(xlim=(0, 1), ylim=(0, None), xlabel="momentum β")
    ax.set_ylabel(f"learning rate η, at curvature {curvature:g}")
    add_legend(ax)
    return ax
