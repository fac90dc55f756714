"""Refuses what a function does to a converted frame, where pandas would mean something else."""

import functools
from typing import Any

import numpy as np
from jax.extend import core

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.programs import Program
from nesterov_optax.solve.data.names import DataError


def check_frames(program: Program, frames: list[tuple[str, Any]]) -> None:
    """Each of `frames` is a name, and the array that the function got in the place of a frame."""
    _check_no_square(program, frames)
    for name, frame in frames:
        places = tuple(
            place
            for place, x in enumerate(program.captured)
            if isinstance(x, np.ndarray) and np.may_share_memory(x, frame)
        )
        if frame.shape[1] > 1 and _mixes_columns(program.code, places, len(program.captured)):
            raise DataError(
                f"The function reduces {name} to one number, as `x.mean()` or `x.std()` does to an"
                " array, where pandas would give one for each column. Name the axis, as in"
                " `x.mean(axis=0)`, or standardize the frame before the call. If one number is"
                " meant, pass the frame's `.to_numpy()`."
            )


def _check_no_square(program: Program, frames: list[tuple[str, Any]]) -> None:
    """With a frame of one column, n × 1 may meet n entries, and broadcast to n × n."""
    columns = [(name, len(x)) for name, x in frames if x.shape[1] == 1]
    for n in {n for _, n in columns if n > 1}:
        if any({(n, 1), (1, n)} <= shapes for shapes in program.entrywise_shapes()):
            names = " or ".join(name for name, length in columns if length == n)
            raise DataError(
                f"The function broadcasts shape ({n}, 1) to ({n}, {n}), and {names} is a frame of"
                ' one column. Pass a series, as in `table["y"]`, or if every pair of rows is'
                " meant, the frame's `.to_numpy()`."
            )


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _mixes_columns(code: Any, places: tuple[int, ...], captured: int) -> bool:
    """Whether one number for the whole frame is used where one for each column would fit too."""
    inputs = code.jaxpr.invars
    tables, totals, moving = {inputs[i] for i in places}, set[Any](), set(inputs[captured:])
    shapes = {x.aval.shape for x in tables}
    for eqn in code.jaxpr.eqns:
        read = {x for x in eqn.invars if not isinstance(x, core.Literal)}
        written = {getattr(x.aval, "shape", ()) for x in eqn.outvars}
        is_number = all(np.prod(shape) == 1 for shape in written)
        if read & totals and any(new[-1:] == shape[-1:] for new in written for shape in shapes):
            return True
        if read & moving:
            moving.update(eqn.outvars)
        elif read & tables and written <= shapes | {shape[::-1] for shape in shapes}:
            tables.update(eqn.outvars)
        elif read & tables and is_number:
            totals.update(eqn.outvars)
        # After a second reduction, as in `x.max().max()`, pandas has one number too.
        if read & totals and is_number and not eqn.primitive.name.startswith("reduce_"):
            totals.update(eqn.outvars)
    return False
