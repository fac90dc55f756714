"""Traces a function of the parameters and the data, converting what it cannot use as it is."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nesterov_optax._core import arguments, programs
from nesterov_optax._core.precision.choice import x64_is_on
from nesterov_optax._core.precision.reading import Adapt
from nesterov_optax._core.trees import Tree
from nesterov_optax.solve.data import ambiguity, conversion, explanations, tables
from nesterov_optax.solve.data.explanations import Named
from nesterov_optax.solve.data.names import DataError, named_leaves


def trace(
    function: Callable[..., Any],
    params: Tree,
    args: tuple[Any, ...],
    check: Callable[[Any], Tree],
    adapt: Adapt | None,
) -> programs.Program:
    """`check(function(params, *args))` as a program of `params`.

    Tables are first passed as they are. A function that can be traced so was written for them, and
    `x.mean()` or `x.std()` would mean something else on an array.
    """
    named = named_leaves(function, args)
    tables.check_aligned(named)
    call = _Call(function, args, named)
    dense = {id(x) for _, x in named if conversion.is_table(x)}
    errors: list[Exception] = []

    def attempt(kept: set[int], whole: bool) -> programs.Program | None:
        try:
            return call.traced(params, check, adapt, kept, whole)
        except Exception as error:  # pandas refuses a tracer with errors of many types
            errors.append(error)
            return None

    # Large integers are first given as floats. A function that fails then may need them whole.
    for whole in (False, True):
        kept = set(dense)
        program = attempt(kept, whole) if dense else None
        if program is None:
            program = attempt(kept := set(), whole)
        # A table that has no numbers, or was asked for what arrays lack, goes back as it is.
        while program is None and call.culprit is not None:
            program = attempt(kept := kept | {call.culprit}, whole)
        if program is not None:
            errors.clear()  # whose tracebacks would keep the data alive until a collection
            ambiguity.check_frames(program, call.frames(kept))
            return program
        if not call.has_large_integers:
            break
    raise _reported(errors[0] if dense else None, errors[bool(dense)], function, named)


class _Call:
    """A function and its arguments, each of which is converted at most once."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], named: Named) -> None:
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten((arguments.transparent(function), args))
        self._named, self._conversions = named, dict[int, Any]()
        self.culprit: int | None = None  # the identity of the table on which the last trace failed

    def _converted(self, leaf: Any) -> Any:
        if id(leaf) not in self._conversions:
            name = next((name for name, x in self._named if x is leaf), "")
            self.culprit = id(leaf) if conversion.is_table(leaf) else None
            self._conversions[id(leaf)], self.culprit = conversion.converted(leaf, name), None
        return self._conversions[id(leaf)]

    @property
    def has_large_integers(self) -> bool:
        converted = self._conversions.values()
        return x64_is_on() and any(conversion.unwrappable(x) is not x for x in converted)

    def frames(self, kept: set[int]) -> Named:
        """The arrays that stood for frames."""
        frames = ((name, id(x)) for name, x in self._named if tables.is_pandas(x, ["DataFrame"]))
        arrays = [(name, self._conversions[key]) for name, key in frames if key not in kept]
        return [(name, x) for name, x in arrays if isinstance(x, np.ndarray)]

    def traced(
        self,
        params: Tree,
        check: Callable[[Any], Tree],
        adapt: Adapt | None,
        kept: set[int],
        whole: bool,
    ) -> programs.Program:
        def prepared(leaf: Any) -> Any:
            if id(leaf) in kept:
                return leaf
            return self._converted(leaf) if whole else conversion.unwrappable(self._converted(leaf))

        self.culprit = None
        template, arrays = arguments.separate(
            self._structure.unflatten(map(prepared, self._leaves))
        )

        def run(params: Tree, *arrays: Any) -> Tree:
            call = template.filled(arrays)
            function, args = call = call if adapt is None else adapt(call)
            try:
                return check(function(params, *args))
            except Exception as error:
                given = zip(self._leaves, self._structure.flatten_up_to(call), strict=True)
                suspects = {
                    id(new): id(old)
                    for old, new in given
                    if conversion.is_foreign(old) and new is not old
                }
                self.culprit = next(
                    (suspects[key] for key in _involved(error) if key in suspects), None
                )
                raise

        return programs.trace(run, params, bound=arrays)


def _involved(error: Exception) -> list[int]:
    """The identities of the object that lacked an attribute, and of those that JAX was given."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    given = (
        f.f_locals.values() for f in frames if f.f_globals.get("__name__", "").startswith("jax.")
    )
    values = [getattr(error, "obj", None), *itertools.chain.from_iterable(given)]
    return [id(x) for value in values for x in (value if type(value) is tuple else [value])]


def _reported(
    unconverted: Exception | None, error: Exception, function: Callable[..., Any], named: Named
) -> Exception:
    """The error with everything converted, and what the one before that adds to it."""
    advice = (
        "" if isinstance(error, DataError) else explanations.explanation(error, function, named)
    )
    if advice:
        cause, error = error, DataError(f"{advice}\nTracing failed with {_summary(error)}")
        error.__cause__ = cause
    if unconverted is None or isinstance(unconverted, jax.errors.TracerArrayConversionError):
        return error
    if _summary(unconverted) not in f"{_summary(error)} {error}":
        error.add_note(f"With its tables unconverted, it failed with {_summary(unconverted)}")
    return error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
