"""What the commands write: tables, JSON and pictures."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nesterov_optax.demo.errors import UsageError


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, *rows]:
        print("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip())


def print_json(report: dict[str, Any]) -> None:
    """JSON has no infinity or NaN, so they become null."""
    print(json.dumps(_finite(report)))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_picture_path(path: Path) -> None:
    """Fails now rather than after the work, and leaves the file as it was."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise UsageError(
            f"--plot: {path} must end in a picture format, such as .png, .svg or .pdf."
        )
    with _writing(path):
        existed = path.exists() or path.is_symlink()
        path.open("ab").close()
        if not existed:
            path.unlink()


@contextlib.contextmanager
def picture(path: Path) -> Iterator[Sequence[Any]]:
    """Two axes side by side, saved to `path` at the end."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    yield tuple(figure.subplots(1, 2))
    with _writing(path):
        figure.savefig(path, dpi=110)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--plot: cannot write {path}: {error.strerror}.") from None
