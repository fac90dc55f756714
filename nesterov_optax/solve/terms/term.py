"""A term h(A(x)): an affine function of the parameters, and an operator."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nesterov_optax._core.affine import is_affine
from nesterov_optax._core.precision.reading import Adapt
from nesterov_optax._core.programs import Program
from nesterov_optax._core.trees import Tree, inexact_arrays, widened
from nesterov_optax.prox.base import Prox, checked
from nesterov_optax.solve.objective import traced

_EXAMPLE = "as in `terms=[(jnp.diff, prox.l1(0.1))]`"


class Term(NamedTuple):
    function: Program
    operator: Prox

    def image(self, params: Tree) -> Tree:
        """A(x)."""
        return widened(inexact_arrays(self.function(params), "A term's output"))


def traced_terms(
    terms: Any, params: Tree, args: tuple[Any, ...], adapt: Adapt | None = None
) -> tuple[Term, ...]:
    """Checks the user's pairs, and traces them with the numbers that they read now."""
    if not isinstance(terms, list | tuple):
        raise TypeError(f"`terms` must be a list of pairs, {_EXAMPLE}.")
    named = ((f"`terms[{i}]`", pair) for i, pair in enumerate(terms))
    return tuple(_traced(name, pair, params, args, adapt) for name, pair in named)


def _traced(name: str, pair: Any, params: Tree, args: tuple[Any, ...], adapt: Adapt | None) -> Term:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not callable(pair[0]):
        raise TypeError(f"{name} must be a pair of an affine function and an operator, {_EXAMPLE}.")
    function, operator = pair[0], checked(pair[1], f"The second half of {name}")
    if operator is None:
        raise TypeError(f"{name} has no operator. It must be a pair, {_EXAMPLE}.")
    takes_data = _takes_data(function)
    if takes_data and not args:
        raise TypeError(
            f"The function of {name} takes more than the parameters, but `*args` is empty."
        )
    program = traced(function, params, args if takes_data else (), adapt)
    if not is_affine(program):
        raise ValueError(
            f"The function of {name} is not affine in the parameters. It may only add them, select"
            " from them and multiply them by constants. An absolute value, a norm or a maximum"
            " belongs in the term's operator, and anything smooth in `fun`."
        )
    image = jax.eval_shape(Term(program, operator).image, params)
    try:
        operator = operator.resolved(image)
        jax.eval_shape(lambda h, image: h.apply(image, 1.0), operator, image)
    except ValueError as error:
        raise ValueError(f"The operator of {name} does not fit its function: {error}") from error
    return Term(program, operator)


def _takes_data(function: Callable[..., Tree]) -> bool:
    """Whether it has arguments beyond the parameters that it cannot do without."""
    try:
        _, *rest = inspect.signature(function).parameters.values()
    except ValueError:  # it has no signature, or no argument at all
        return False
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in rest)
