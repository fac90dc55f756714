"""What makes a state ours, and how one is recognized in a checkpoint that has lost its types."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import jax
import optax

from nesterov_optax._core.containers import as_dicts
from nesterov_optax._core.trees import Tree

_Class = TypeVar("_Class", bound=type)


class Request(NamedTuple):
    """What an accessor asks of a state."""

    lookahead: bool  # y if true, θ if false
    check: bool
    scale: jax.Array | None = None  # what `reduce_on_plateau` multiplied the updates by
    is_model: bool = False  # whether `params` may hold more than the optimizer trains


class Tolerance(enum.Enum):
    """What may happen to a method's updates on their way to `params`, for it to know θ."""

    NOTHING = enum.auto()
    SCALING = enum.auto()  # by a factor that it is told
    ANYTHING = enum.auto()


class MethodState(Protocol):
    def tolerance(self) -> Tolerance: ...

    def layout(self) -> Tree:
        """A tree shaped like the parameters that it updates, or None if it keeps no vector."""

    def locate(self, params: Tree, request: Request) -> Tree:
        """The requested point, given `params` in the structure of `layout()`."""


# Each by a field that it always has. A state must also have no field that its type lacks.
_OURS: dict[str, Any] = {}
_OPTAX: dict[str, Any] = {
    "mini_step": optax.MultiStepsState,
    "notfinite_count": optax.ApplyIfFiniteState,
    "inner_states": optax.PartitionState,
    "inner_state": optax.MaskedState,  # which has no other field
    "hyperparams": optax.InjectStatefulHyperparamsState,
    "plateau_count": optax.contrib.ReduceLROnPlateauState,
    "weight_sum": optax.contrib.ScheduleFreeState,
    "measurements": optax.SnapshotState,  # or a monitor's, which is read alike
}


def known_by(field: str) -> Callable[[_Class], _Class]:
    """Declares a `MethodState`, and the field by which `recognized` knows it."""

    def declare(kind: _Class) -> _Class:
        _OURS[field] = kind
        return kind

    return declare


def is_ours(node: Any) -> TypeGuard[MethodState]:
    return type(node) in _OURS.values()


def method_states(state: Any) -> list[MethodState]:
    """The outermost states of ours that `state` holds."""
    return [node for node in jax.tree.leaves(state, is_leaf=is_ours) if is_ours(node)]


def recognized(saved: Any) -> Any:
    """`saved` as dicts, but with types for our states and optax's wrappers.

    A field without arrays may have been left out, and is then None.
    """

    def typed(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        fields = {name: typed(child) for name, child in node.items()}
        for field, kind in (_OURS | _OPTAX).items():
            if field in fields and fields.keys() <= set(kind._fields):
                return kind(*map(fields.get, kind._fields))
        return fields

    return typed(as_dicts(saved))
