"""What every operator is, and the checks and arithmetic that they share.

Operators are written with `where`, so that their derivatives are finite at zeros and bounds, and so
that a NaN stays a NaN.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, numbers
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    inexact_arrays,
    is_complex,
    leaf_name,
    scalar_dtype,
    widened,
)

Axis: TypeAlias = int | tuple[int, ...] | None
Sequences: TypeAlias = tuple[tuple[str, type, int], ...]  # each argument's name, type and length


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


def _register(cls: Any) -> None:
    """Puts the class into the tree's structure, on which compiled programs are cached.

    Under `register_dataclass`, two classes with like fields can compare equal, so that `jit` runs
    one operator's program for the other.
    """
    fixed_names = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]
    dynamic = [field.name for field in dataclasses.fields(cls) if field.name not in fixed_names]

    def flatten(prox: Any) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(prox, name)) for name in dynamic]
        return children, (cls, *(getattr(prox, name) for name in fixed_names))

    def unflatten(fixed: Any, children: Any) -> Any:
        return cls(**dict(zip([*fixed_names, *dynamic], [*fixed[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


class Separable(NamedTuple):
    """h(x) = Σ l1·|x| + l2·x²/2 on lower ≤ x ≤ upper. None leaves a part out."""

    l1: Any = None
    l2: Any = None
    lower: Any = None
    upper: Any = None
    l1_below: Any = None  # takes the place of `l1` where x < 0


class Grouped(NamedTuple):
    """h on a leaf: a separable part, plus a strength times the norm of each group."""

    entrywise: Separable
    labels: jax.Array  # of each entry's group, from 0 to the leaf's size
    strengths: jax.Array  # of each entry's group


def places(x: jax.Array) -> jax.Array:
    """The flat index of each entry, in its dtype."""
    return jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Prox:
    """A proximal operator: a pytree whose numbers are leaves, to trace, map or differentiate.

    It is not callable, because `optax.inject_hyperparams` takes callables for schedules.
    """

    def __init_subclass__(cls) -> None:
        _register(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def apply(self, params: Tree, step: ArrayLike) -> Tree:
        """Returns the minimizer of h(z) + ‖z − params‖²/(2·step). At step 0, the projection."""
        params = inexact_arrays(params, "params")
        if not jax.tree.leaves(params):
            return params
        _refuse_ambiguous(getattr(self, "sequences", ()), params)
        step, ones = jnp.asarray(step, scalar_dtype(params)), jax.tree.map(lambda _: 1.0, params)
        moved = self.apply_scaled(widened(params), step, ones)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, params)

    def value(self, params: Tree) -> jax.Array:
        """Returns h(params). For a constraint it is 0."""
        params = widened(inexact_arrays(params, "params"))
        dtype = scalar_dtype(params)
        return sum(
            (jnp.sum(term).astype(dtype) for term in self._terms(params)), jnp.zeros((), dtype)
        )

    def _terms(self, params: Tree) -> list[jax.Array]:
        """Arrays whose entries add up to h."""
        return []

    # The rest is what `minimize` asks of an operator, in order to solve in u = x/scale.

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        """The prox of u ↦ h(scale·u). The leaves of `scale` are 1.0, or come from `tie`."""
        raise NotImplementedError

    def tie(self, scale: Tree) -> Tree:
        """Gives the entries that must share a scale the least of theirs."""
        return scale

    def chosen(self, params: Tree) -> "Prox":
        """The same operator, with the choice made wherever a function picks its parts."""
        return self

    def resolved(self, params: Tree) -> "Prox":
        """The same operator with the user's functions traced, for leaves like those of `params`."""
        return self

    def times(self, factor: ArrayLike) -> "Prox":
        """The operator for `factor`·h. A constraint stays as it is, even at a factor of 0."""
        if np.ndim(factor):
            raise ValueError(f"`factor` must be a scalar, got shape {np.shape(factor)}.")
        return Multiple(self, numbers("factor", factor, NONNEGATIVE))

    def separable(self, params: Tree) -> list[Separable] | None:
        """h on each leaf, if it has that form."""
        return None

    def is_polyhedral(self) -> bool:
        """Whether h is piecewise linear on real numbers, and takes a scale for each entry."""
        return False

    def holds_entries(self) -> bool:
        """Whether it holds entries or groups still, each whatever the others do."""
        return False

    def grouped(self, params: Tree) -> list[Grouped]:
        """h on each leaf, if it `holds_entries`."""
        pairs = zip(self.separable(params) or (), jax.tree.leaves(params), strict=True)
        return [Grouped(h, places(x), jnp.zeros_like(x)) for h, x in pairs]

    def ignores_layout(self) -> bool:
        """Whether h stays the same when the leaves are joined into one vector."""
        return False


class Multiple(Prox):
    """The prox of `factor`·h is that of h, at `factor` times the step."""

    operator: Prox
    factor: Any

    def _times(self, number: Any, params: Tree) -> jax.Array:
        dtype = scalar_dtype(params)
        return jnp.asarray(number, dtype) * jnp.asarray(self.factor, dtype)

    def apply(self, params: Tree, step: ArrayLike) -> Tree:
        params = inexact_arrays(params, "params")
        return self.operator.apply(params, self._times(step, params))

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [self._times(self.operator.value(params), params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return self.operator.apply_scaled(u, self._times(step, u), scale)

    def tie(self, scale: Tree) -> Tree:
        return self.operator.tie(scale)

    def chosen(self, params: Tree) -> Prox:
        return Multiple(self.operator.chosen(params), self.factor)

    def resolved(self, params: Tree) -> Prox:
        return Multiple(self.operator.resolved(params), self.factor)

    def _multiplied(self, h: Separable, params: Tree) -> Separable:
        strengths = {name: getattr(h, name) for name in ("l1", "l2", "l1_below")}
        return h._replace(**jax.tree.map(lambda x: self._times(x, params), strengths))

    def separable(self, params: Tree) -> list[Separable] | None:
        forms = self.operator.separable(params)
        if forms is None:
            return None

        # Leaves that share a form go on sharing it, which lets `minimize` keep it as scalars.
        products = {
            key: self._multiplied(h, params) for key, h in {id(h): h for h in forms}.items()
        }
        return [products[id(h)] for h in forms]

    def is_polyhedral(self) -> bool:
        return self.operator.is_polyhedral()

    def holds_entries(self) -> bool:
        return self.operator.holds_entries()

    def grouped(self, params: Tree) -> list[Grouped]:
        return [
            Grouped(self._multiplied(h, params), labels, self._times(strengths, params))
            for h, labels, strengths in self.operator.grouped(params)
        ]

    def ignores_layout(self) -> bool:
        return self.operator.ignores_layout()


class HasProx(NamedTuple):
    """Marks a state whose method has a prox. It holds nothing."""


@jax.tree_util.register_static
class Listener:
    """Takes the place of a `HasProx`, to hear its method's operator. No wrapper drops a state."""

    prox: Prox | None = None
    places: Tree = None  # has the structure of the leaves that it acts on


def announce(marker: Any, prox: Prox | None, point: Tree) -> None:
    if isinstance(marker, Listener):
        marker.prox, marker.places = prox, jax.tree.map(lambda _: 0, point)


def checked(prox: Any, name: str = "`prox`") -> Prox | None:
    """Returns `prox` if it is an operator or None."""
    if prox is None or isinstance(prox, Prox):
        return prox
    if callable(prox):
        raise TypeError(
            f"{name} must be an operator, got the function {getattr(prox, '__name__', prox)}. Call"
            " one of ours, as in `prox.l1(0.1)`, or wrap your own with `prox.custom(apply)`."
        )
    raise TypeError(
        f"{name} must be an operator such as `prox.l1(0.1)` or None, got a {type(prox).__name__}."
        " A tree of operators goes through `prox.by_leaf`."
    )


def whole_axis(axis: Any) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise TypeError(f"`axis` must be one integer here, got {axis!r}.") from None


def check_axis(axis: Axis, like: jax.Array) -> list[int]:
    """Returns the axes that `axis` names."""
    axes = range(like.ndim) if axis is None else np.atleast_1d(axis).astype(int)
    if any(not -like.ndim <= index < like.ndim for index in axes):
        raise ValueError(
            f"`axis`={axis} does not fit a leaf of shape {like.shape}. Use `prox.by_leaf` to"
            " choose the leaves."
        )
    return [int(index) for index in axes]


def fitted(name: str, value: Any, like: jax.Array, axis: Axis = ()) -> jax.Array:
    """`value` as a real array that broadcasts against `like` once `axis` has length 1."""
    shape = np.array(like.shape, int)
    shape[check_axis(axis, like)] = 1
    pairs = zip(np.shape(value)[::-1], shape[::-1], strict=False)
    if np.ndim(value) > like.ndim or any(given not in (1, wanted) for given, wanted in pairs):
        raise ValueError(
            f"`{name}` has shape {np.shape(value)}, which does not broadcast to"
            f" {tuple(shape.tolist())} for a leaf of shape {like.shape}. Use `prox.by_leaf` for a"
            " number per leaf, and `jax.vmap` to try several."
        )
    return jnp.asarray(value).astype(scalar_dtype(like))


def check_broadcast(**given: Any) -> None:
    try:
        np.broadcast_shapes(*map(np.shape, given.values()))
    except ValueError as error:
        names = " and ".join(f"`{name}`" for name in given)
        raise ValueError(f"{names} must broadcast together: {error}") from None


def refuse_complex(params: Tree, what: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if is_complex(leaf.dtype):
            raise ValueError(
                f"{what} needs real numbers, but {leaf_name('params', path)} is complex. To"
                " bound a modulus, use `prox.l2_ball` or `prox.l1_ball`."
            )


def sequences(**given: Any) -> Sequences:
    """Notes the arguments that are tuples or lists, which could be meant for a leaf each."""
    return tuple(
        (name, type(x), len(x)) for name, x in given.items() if isinstance(x, tuple | list)
    )


def _refuse_ambiguous(noted: Sequences, params: Tree) -> None:
    for name, kind, length in noted:
        if isinstance(params, tuple | list) and type(params) is kind and len(params) == length > 1:
            raise ValueError(
                f"`{name}` and the parameters are both a {kind.__name__} of {length}, so it could"
                " hold a number for each leaf, or be one array for all. For the first, use"
                " `prox.by_leaf` with an operator for each leaf. For the second, pass an array."
            )


def joined(tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """All entries in one vector, and the way back. The leaves may have different dtypes."""
    with jax.numpy_dtype_promotion("standard"):
        return ravel_pytree(tree)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    # An accelerator's default precision would leave a projection 10⁻³ off.
    return jnp.matmul(a, b, precision="highest")


def with_length(x: jax.Array, length: jax.Array, wanted: jax.Array) -> jax.Array:
    """Rescales `x` from `length` to `wanted`."""
    return x / jnp.where(length == 0, 1, length).astype(x.dtype) * wanted.astype(x.dtype)


def shrink(x: jax.Array, length: jax.Array, threshold: jax.Array) -> jax.Array:
    shrunk = x - with_length(x, length, threshold)
    return jnp.where(length < threshold, 0, shrunk)


def _over_leaves(
    reduce: Callable[..., jax.Array], combine: Callable[..., jax.Array], tree: Tree, axis: Axis
) -> jax.Array:
    """Reduces all leaves to a scalar, or the only leaf along `axis`."""
    parts = [reduce(leaf, axis, keepdims=axis is not None) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(combine, parts)


total_of = functools.partial(_over_leaves, jnp.sum, jnp.add)
largest_of = functools.partial(
    _over_leaves, functools.partial(jnp.max, initial=-jnp.inf), jnp.maximum
)


def least(scale: Tree) -> Tree:
    """The least entry of all leaves, in the place of each."""
    dtype, smallest = scalar_dtype(scale), functools.partial(jnp.min, initial=jnp.inf)
    common = _over_leaves(
        smallest, jnp.minimum, jax.tree.map(lambda d: d.astype(dtype), scale), None
    )
    return jax.tree.map(lambda d: jnp.minimum(d, common.astype(d.dtype)), scale)


def shared(scale: Scalar, axis: Axis) -> Scalar:
    """The largest scale in each slice of a leaf, which is their only one if they are tied."""
    if isinstance(scale, float):
        return scale
    return jnp.max(scale, axis, keepdims=axis is not None, initial=0)
