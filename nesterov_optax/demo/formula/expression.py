"""A parsed formula: its value, its variables, and how it reads back."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

CONSTANTS = {"π": math.pi, "e": math.e}
_AS_IN_NUMPY = "sin cos tan sinh cosh tanh exp log log2 log10 sqrt"
_INVERTED = "sin cos tan sinh cosh tanh"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{arc + f: getattr(jnp, f"arc{f}") for f in _INVERTED.split() for arc in ("arc", "a")},
    "sec": lambda x: 1 / jnp.cos(x),
    "csc": lambda x: 1 / jnp.sin(x),
    "cot": lambda x: 1 / jnp.tan(x),
    "abs": lambda x: jnp.sign(x) * x,  # whose slope at 0 is 0, where JAX's own has 1
    "ln": jnp.log,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "max": jnp.maximum,
    "min": jnp.minimum,
}
OF_TWO = ("max", "min")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negative": operator.neg,
    "^": operator.pow,
}
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "negative": 2, "^": 3}
_SPELLING = {"+": " + ", "-": " − ", "*": "·", "/": "/", "^": "^"}
_MULTIPLIED_OUT = 1000  # a whole exponent up to here has exact derivatives, at 0 too


class Expression(NamedTuple):
    head: str | float  # a number, a name, an operator or a function
    parts: tuple["Expression", ...] = ()

    @property
    def variables(self) -> list[str]:
        """In alphabetical order, with x2 before x10."""

        def order(name: str) -> tuple[str, int, str]:
            stem = name.rstrip("0123456789")
            return stem.lower(), int(name[len(stem) :] or -1), name

        if isinstance(self.head, str) and not self.parts and self.head not in CONSTANTS:
            return [self.head]
        return sorted({name for part in self.parts for name in part.variables}, key=order)

    def value(self, values: Mapping[str, Any]) -> Any:
        head, parts = self
        if isinstance(head, float):
            return jnp.asarray(head)  # whose arithmetic overflows, where Python's would raise
        if not parts:
            return jnp.asarray(CONSTANTS[head]) if head in CONSTANTS else values[head]
        if head == "^" and (whole := _whole(parts[1])) is not None:
            return parts[0].value(values) ** whole
        return (_OPERATORS | FUNCTIONS)[head](*(part.value(values) for part in parts))

    @property
    def degree(self) -> float:
        """As a polynomial, or infinity if it is not written as one."""
        degrees = [part.degree for part in self.parts]
        if not any(degrees):
            return len(self.variables)
        if self.head in ("+", "-", "negative") or (self.head == "/" and degrees[1] == 0):
            return max(degrees)
        if self.head == "^" and (whole := _whole(self.parts[1])):
            return degrees[0] * whole
        return sum(degrees) if self.head == "*" else math.inf

    def __str__(self) -> str:
        head, parts = self
        if isinstance(head, float):
            return re.sub(r"\.0$", "", repr(head))
        if head not in _BINDING:
            return f"{head}({', '.join(map(str, parts))})" if parts else head
        if head == "negative":
            return f"−{parts[0]._bracketed(2)}"
        left, right = parts[0]._bracketed(_BINDING[head] + (head == "^")), parts[1]
        if head == "*" and parts[0].head == "/":  # or 1/2·x might be read as 1/(2x)
            left = f"({left})"
        return left + _SPELLING[head] + right._bracketed(_BINDING[head] + 1)

    def _bracketed(self, binding: int) -> str:
        return f"({self})" if _BINDING.get(str(self.head), binding) < binding else str(self)


def _whole(exponent: Expression) -> int | None:
    head = exponent.head
    return (
        int(head) if isinstance(head, float) and head % 1 == 0 and head <= _MULTIPLIED_OUT else None
    )
