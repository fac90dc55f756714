"""Argument types that apply the library's range checks to flags."""

import argparse
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from nesterov_optax._core.hyperparameters import MOMENTUM, NONNEGATIVE, POSITIVE, SHARE, Range

_Number = TypeVar("_Number", int, float)


def _ranged(parse: Callable[[str], _Number], allowed: Range) -> Callable[[str], _Number]:
    def convert(text: str) -> _Number:
        try:
            value = parse(text)
        except ValueError:
            wanted = "a decimal such as 0.1" if parse is float else allowed.description
            raise argparse.ArgumentTypeError(f"must be {wanted}, got {text}") from None
        if not allowed.holds(value):
            raise argparse.ArgumentTypeError(f"must be {allowed.description}, got {text}")
        return value

    return convert


def _in_float32(allowed: Range) -> Range:
    """Training rounds a flag to float32, which makes 1e39 infinite and 0.999999999 one."""

    def holds(value: float) -> bool:
        with np.errstate(over="ignore"):
            return bool(allowed.holds(np.float32(value)))

    return Range(holds, f"{allowed.description} (as a float32)")


nonnegative = _ranged(float, _in_float32(NONNEGATIVE))
positive = _ranged(float, _in_float32(POSITIVE))
momentum = _ranged(float, _in_float32(MOMENTUM))
share = _ranged(float, _in_float32(SHARE))
fraction = _ranged(float, Range(lambda x: 0 <= x < 1, "in [0, 1)"))
count = _ranged(int, Range(lambda n: 1 <= n < 2**31, "a whole number from 1 to 2³¹ − 1"))
seed = _ranged(int, Range(lambda n: 0 <= n < 2**32, "a whole number from 0 to 2³² − 1"))
