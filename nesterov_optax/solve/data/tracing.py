"""Traces a function of the parameters and the data, converting what it cannot use as it is."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nesterov_optax._core import arguments, programs
from nesterov_optax._core.precision.choice import x64_is_on
from nesterov_optax._core.precision.reading import Adapt
from nesterov_optax._core.trees import Tree
from nesterov_optax.solve.data import ambiguity, conversion, explanations, tables
from nesterov_optax.solve.data.names import DataError, named_leaves

_MOST_MIXTURES = 14  # all those of four tables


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
    names = {id(leaf): name for name, leaf in reversed(named)}
    conversions: dict[int, Any] = {}

    def attempt(kept: set[int], whole: bool) -> programs.Program:
        def prepared(leaf: Any) -> Any:
            if id(leaf) in kept:
                return leaf
            if id(leaf) not in conversions:
                conversions[id(leaf)] = conversion.converted(leaf, names.get(id(leaf), ""))
            return conversions[id(leaf)] if whole else conversion.unwrappable(conversions[id(leaf)])

        call = jax.tree.map(prepared, (arguments.transparent(function), args))
        template, arrays = arguments.separate(call)

        def run(params: Tree, *arrays: Any) -> Tree:
            call = template.filled(arrays)
            function, args = call if adapt is None else adapt(call)
            return check(function(params, *args))

        return programs.trace(run, params, bound=arrays)

    errors: list[Exception] = []
    for kept, whole in _attempts(named, errors, conversions):
        try:
            program = attempt(kept, whole)
        except Exception as error:  # pandas refuses a tracer with errors of many types
            errors.append(error)
            if explanations.is_about_shapes(error):
                break
        else:
            errors.clear()  # whose tracebacks would keep the data alive until a collection
            frames = ((name, id(x)) for name, x in named if tables.is_pandas(x, ["DataFrame"]))
            arrays = [(name, conversions[key]) for name, key in frames if key not in kept]
            ambiguity.check_frames(program, [x for x in arrays if isinstance(x[1], np.ndarray)])
            return program
    raise _reported(errors, function, named)


def _attempts(
    named: explanations.Named, errors: list[Exception], conversions: dict[int, Any]
) -> Iterator[tuple[set[int], bool]]:
    """Large integers are first given as floats. A function that fails then may need them whole."""
    yield from ((kept, False) for kept in _choices(named, errors))
    if any(conversion.unwrappable(x) is not x for x in conversions.values()) and x64_is_on():
        yield from ((kept, True) for kept in _choices(named, errors))


def _choices(named: explanations.Named, errors: list[Exception]) -> Iterator[set[int]]:
    """The arguments to leave as they are, by identity, given the errors so far."""
    dense = list(dict.fromkeys(id(x) for _, x in named if conversion.is_table(x)))
    if dense:
        yield set(dense)
    yield set()
    mixtures = (set(c) for k in range(1, len(dense)) for c in itertools.combinations(dense, k))
    yield from itertools.islice(mixtures, _MOST_MIXTURES)
    # Only on this evidence, because pandas makes a sparse frame dense before it refuses a tracer.
    sparse = {id(x) for _, x in named if conversion.is_sparse(x)}
    if sparse and any(map(explanations.is_about_methods, errors)):
        yield {*dense, *sparse}


def _reported(
    errors: list[Exception], function: Callable[..., Any], named: explanations.Named
) -> Exception:
    """A mismatch of shapes, or else the error with everything converted."""
    has_tables = any(conversion.is_table(x) for _, x in named)
    error = errors[-1 if explanations.is_about_shapes(errors[-1]) else int(has_tables)]
    advice = (
        "" if isinstance(error, DataError) else explanations.explanation(error, function, named)
    )
    if advice:
        cause, error = error, DataError(f"{advice}\nTracing failed with {_summary(error)}")
        error.__cause__ = cause
    unconverted = errors[0]
    is_expected = isinstance(unconverted, jax.errors.TracerArrayConversionError)
    if has_tables and not is_expected and _summary(unconverted) not in f"{_summary(error)} {error}":
        error.add_note(f"With its tables unconverted, it failed with {_summary(unconverted)}")
    return error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
