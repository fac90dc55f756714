"""The names by which errors speak of a call's arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.sparse import JAXSparse


class DataError(ValueError, TypeError):
    """An argument cannot be used. It has both types of the errors of JAX that it replaces."""


def named_leaves(function: Callable[..., Any], args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The leaves of what is passed or bound to `function(params, *args)`, each with its name."""
    leaves = []
    for name, place, argument in _arguments(function, args):
        for path, leaf in jax.tree.leaves_with_path(argument, lambda x: isinstance(x, JAXSparse)):
            inside = jax.tree_util.keystr(path)
            leaves.append((f"`{name}{inside}` ({place})" if name else f"`{place}{inside}`", leaf))
    return leaves


def _arguments(function: Any, args: tuple[Any, ...]) -> Iterator[tuple[str, str, Any]]:
    names = dict(enumerate(_positional_names(function)[1:]))
    for position, argument in enumerate(args):
        yield names.get(position, ""), f"args[{position}]", argument
    if isinstance(function, functools.partial):
        names = dict(enumerate(_positional_names(function.func)))
        for position, argument in enumerate(function.args):
            yield names.get(position, ""), f"partial.args[{position}]", argument
        for name, argument in function.keywords.items():
            yield name, "bound by partial", argument
    else:
        yield "", "fun", function  # which may be a pytree


def _positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it has no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
