"""Penalties and constraints h, as proximal operators on pytrees.

    prox.apply(x, s) = argmin_z  h(z) + ‖z − x‖²/(2s)

Strengths and bounds are scalars, or arrays that broadcast against each leaf. A traced one that is
out of range cannot raise, and gives NaN.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, Range, numbers
from nesterov_optax._core.trees import (
    Tree,
    check_alike,
    inexact_arrays,
    is_complex,
    leaf_name,
    scalar_dtype,
    widened,
    working_dtype,
)
from nesterov_optax.prox import _operators as operators
from nesterov_optax.prox._operators import Axis

__all__ = [
    "Prox",
    "box",
    "by_leaf",
    "custom",
    "elastic_net",
    "group_l2",
    "l1",
    "l1_ball",
    "l2_ball",
    "nonnegative",
    "nuclear",
    "simplex",
]


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


def _register(cls: Any) -> None:
    """Puts the class into the tree's structure, on which compiled programs are cached.

    Under `register_dataclass`, two classes with like fields can compare equal, so that `jit` runs
    one operator's program for the other.
    """
    static = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]
    dynamic = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def flatten(operator: Any) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(operator, name)) for name in dynamic]
        return children, (cls, *(getattr(operator, name) for name in static))

    def unflatten(fixed: Any, children: Any) -> Any:
        return cls(**dict(zip([*static, *dynamic], [*fixed[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


@dataclass_transform(frozen_default=True, eq_default=False)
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
        moved = self._apply(widened(params), jnp.asarray(step, scalar_dtype(params)))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, params)

    def value(self, params: Tree) -> jax.Array:
        """Returns h(params). For a constraint it is 0."""
        params = widened(inexact_arrays(params, "params"))
        dtype = scalar_dtype(params)
        return sum(
            (jnp.sum(term).astype(dtype) for term in self._terms(params)), jnp.zeros((), dtype)
        )

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        raise NotImplementedError

    def _terms(self, params: Tree) -> list[jax.Array]:
        """Arrays whose entries add up to h."""
        return []


def l1(strength: ArrayLike) -> Prox:
    """The lasso penalty `strength`·‖x‖₁. A complex entry counts by its modulus.

    Examples:
        >>> print(nag.prox.l1(1.0).apply(jnp.array([3.0, -0.25]), 0.5))
        [2.5 0. ]
    """
    return L1(numbers("strength", strength, NONNEGATIVE))


def elastic_net(l1: ArrayLike, l2: ArrayLike) -> Prox:
    """The penalty `l1`·‖x‖₁ + `l2`·‖x‖²/2."""
    return ElasticNet(numbers("l1", l1, NONNEGATIVE), numbers("l2", l2, NONNEGATIVE))


def group_l2(strength: ArrayLike, axis: Axis = -1) -> Prox:
    """The group lasso: `strength` times the sum of the Euclidean norms taken along `axis`.

    With `axis=None`, each leaf is one group. An array of strengths has length 1 along `axis`.
    """
    return GroupL2(numbers("strength", strength, NONNEGATIVE), axis)


def nuclear(strength: ArrayLike) -> Prox:
    """`strength` times the sum of the singular values of each leaf, which must be a matrix."""
    return Nuclear(numbers("strength", strength, NONNEGATIVE))


def nonnegative() -> Prox:
    """The constraint x ≥ 0."""
    return box(0.0, np.inf)


def box(lower: ArrayLike, upper: ArrayLike) -> Prox:
    """The constraint `lower` ≤ x ≤ `upper`. Use `jnp.inf` for an open side."""
    lower = numbers("lower", lower, Range(lambda x: x < np.inf, "finite or -inf"))
    upper = numbers("upper", upper, Range(lambda x: x > -np.inf, "finite or inf"))
    try:
        np.broadcast_shapes(np.shape(lower), np.shape(upper))
    except ValueError as error:
        raise ValueError(f"`lower` and `upper` must broadcast together: {error}") from None
    if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)) and np.any(
        np.asarray(lower) > np.asarray(upper)
    ):
        raise ValueError(f"`lower` must not exceed `upper`, got lower={lower} and upper={upper}.")
    return Box(lower, upper)


def simplex(total: ArrayLike = 1.0, axis: Axis = None) -> Prox:
    """The constraint x ≥ 0, Σx = `total`: on all leaves jointly, or on each slice along `axis`."""
    return Simplex(numbers("total", total, NONNEGATIVE), axis)


def l1_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₁ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L1Ball(numbers("radius", radius, NONNEGATIVE), axis)


def l2_ball(radius: ArrayLike, axis: Axis = None) -> Prox:
    """The constraint ‖x‖₂ ≤ `radius`: on all leaves jointly, or on each slice along `axis`."""
    return L2Ball(numbers("radius", radius, NONNEGATIVE), axis)


def by_leaf(operators: Tree | Callable[[Tree], Tree]) -> Prox:
    """An operator for each part of the parameters, or None to leave that part free.

    Args:
        operators: A prefix of the parameters' tree, or a function from the parameters to one.

    Examples:
        >>> penalty = nag.prox.by_leaf({"w": nag.prox.l1(0.5), "b": None})
        >>> print(penalty.value({"w": jnp.array([1.0, -3.0]), "b": 7.0}))
        2.0
    """
    if callable(operators) and jax.tree.all(jax.tree.map(callable, operators)):
        return ByLeaf(None, operators)
    return ByLeaf(_checked_parts(operators), None)


def custom(
    apply: Callable[..., Tree], value: Callable[..., Any] | None = None, args: tuple[Any, ...] = ()
) -> Prox:
    """An operator of your own, for a convex h.

    Args:
        apply: `apply(params, step, *args)`, the operator itself. It must accept a step of 0.
        value: `value(params, *args)`, which is h. Leave it out for a constraint.
        args: Numbers for both, which become the operator's leaves.
    """
    if not callable(apply) or not (value is None or callable(value)):
        raise TypeError("`apply` and `value` must be functions. Their numbers go into `args`.")
    if not isinstance(args, tuple):
        raise TypeError(f"`args` must be a tuple, such as (strength,), got {type(args).__name__}.")
    return Custom(args, apply, value)


class HasProx(NamedTuple):
    """Marks a state whose method has a prox. It holds nothing."""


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


def _fitted(name: str, value: Any, like: jax.Array, axis: Axis = ()) -> jax.Array:
    """`value` as a real array that broadcasts against `like` once `axis` has length 1."""
    axes = range(like.ndim) if axis is None else np.atleast_1d(axis).astype(int)
    if any(not -like.ndim <= index < like.ndim for index in axes):
        raise ValueError(
            f"`axis`={axis} does not fit a leaf of shape {like.shape}. Use `prox.by_leaf` to"
            " choose the leaves."
        )
    shape = np.array(like.shape, int)
    shape[list(axes)] = 1
    pairs = zip(np.shape(value)[::-1], shape[::-1], strict=False)
    if np.ndim(value) > like.ndim or any(given not in (1, wanted) for given, wanted in pairs):
        raise ValueError(
            f"`{name}` has shape {np.shape(value)}, which does not broadcast to"
            f" {tuple(shape.tolist())} for a leaf of shape {like.shape}. Use `prox.by_leaf` for a"
            " number per leaf, and `jax.vmap` to try several."
        )
    return jnp.asarray(value).astype(scalar_dtype(like))


def _times(step: jax.Array, strength: jax.Array) -> jax.Array:
    return step.astype(strength.dtype) * strength


def _refuse_complex(params: Tree, operator: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if is_complex(leaf.dtype):
            raise ValueError(
                f"{operator} needs real numbers, but {leaf_name('params', path)} is complex. To"
                " bound a modulus, use `prox.l2_ball` or `prox.l1_ball`."
            )


class L1(Prox):
    strength: Any

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        def shrink(x: jax.Array) -> jax.Array:
            return operators.soft_threshold(x, _times(step, _fitted("strength", self.strength, x)))

        return jax.tree.map(shrink, params)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [_fitted("strength", self.strength, x) * jnp.abs(x) for x in jax.tree.leaves(params)]


class ElasticNet(Prox):
    l1: Any
    l2: Any

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        def shrink(x: jax.Array) -> jax.Array:
            sparse = operators.soft_threshold(x, _times(step, _fitted("l1", self.l1, x)))
            return sparse / (1 + _times(step, _fitted("l2", self.l2, x))).astype(x.dtype)

        return jax.tree.map(shrink, params)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [
            _fitted("l1", self.l1, x) * jnp.abs(x)
            + _fitted("l2", self.l2, x) * operators.squared(x) / 2
            for x in jax.tree.leaves(params)
        ]


class GroupL2(Prox):
    strength: Any
    axis: Axis = _static()

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        def shrink(x: jax.Array) -> jax.Array:
            threshold = _times(step, _fitted("strength", self.strength, x, self.axis))
            return operators.group_threshold(x, threshold, self.axis)

        return jax.tree.map(shrink, params)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [
            _fitted("strength", self.strength, x, self.axis) * operators.group_norms(x, self.axis)
            for x in jax.tree.leaves(params)
        ]


class Nuclear(Prox):
    strength: Any

    def _strength(self, x: jax.Array) -> jax.Array:
        if x.ndim != 2:
            raise ValueError(
                f"`prox.nuclear` needs matrices, got a leaf of shape {x.shape}. Use `prox.by_leaf`"
                " to choose the leaves."
            )
        return _fitted("strength", self.strength, x, axis=None).reshape(())

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        return jax.tree.map(
            lambda x: operators.singular_value_threshold(x, _times(step, self._strength(x))), params
        )

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [self._strength(x) * jnp.linalg.svdvals(x) for x in jax.tree.leaves(params)]


class Box(Prox):
    lower: Any
    upper: Any

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        _refuse_complex(params, "A bound")

        def clip(x: jax.Array) -> jax.Array:
            return operators.clip(
                x, _fitted("lower", self.lower, x), _fitted("upper", self.upper, x)
            )

        return jax.tree.map(clip, params)


def _project(project: Callable[..., Tree], params: Tree, name: str, size: Any, axis: Axis) -> Tree:
    if axis is not None:
        return jax.tree.map(lambda x: project(x, _fitted(name, size, x, axis), axis), params)
    if np.ndim(size):
        raise ValueError(f"`{name}` must be a scalar unless `axis` is given, got {np.shape(size)}.")
    dtype = scalar_dtype(params)
    alike = jax.tree.map(lambda x: x.astype(working_dtype(x.dtype, dtype)), params)
    return project(alike, jnp.asarray(size).astype(dtype), None)


class Simplex(Prox):
    total: Any
    axis: Axis = _static()

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        _refuse_complex(params, "`prox.simplex`")
        return _project(operators.project_simplex, params, "total", self.total, self.axis)


class L1Ball(Prox):
    radius: Any
    axis: Axis = _static()

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        return _project(operators.project_l1_ball, params, "radius", self.radius, self.axis)


class L2Ball(Prox):
    radius: Any
    axis: Axis = _static()

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        return _project(operators.project_l2_ball, params, "radius", self.radius, self.axis)


def _is_part(node: Any) -> bool:
    return node is None or isinstance(node, Prox)


def _checked_parts(parts: Tree) -> Tree:
    for path, part in jax.tree.leaves_with_path(parts, is_leaf=_is_part):
        checked(part, leaf_name("by_leaf", path))
    return parts


class ByLeaf(Prox):
    parts: Tree
    choose: Callable[[Tree], Tree] | None = _static()

    def _paired(self, params: Tree) -> tuple[Any, list[tuple[Prox | None, Tree]]]:
        parts = self.parts if self.choose is None else _checked_parts(self.choose(params))
        structure: Any  # JAX's annotations hide its methods
        chosen, structure = jax.tree.flatten(parts, is_leaf=_is_part)
        try:
            return structure, list(zip(chosen, structure.flatten_up_to(params), strict=True))
        except ValueError:
            raise ValueError(
                "The tree given to `prox.by_leaf` must be a prefix of the parameters', with None"
                f" for each free part. It is {structure}, and theirs is"
                f" {jax.tree.structure(params)}."
            ) from None

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        structure, pairs = self._paired(params)
        return structure.unflatten(x if part is None else part.apply(x, step) for part, x in pairs)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [part.value(x) for part, x in self._paired(params)[1] if part is not None]


class Custom(Prox):
    args: tuple[Any, ...]
    operator: Callable[..., Tree] = _static()
    penalty: Callable[..., Any] | None = _static()

    def _apply(self, params: Tree, step: jax.Array) -> Tree:
        moved = inexact_arrays(self.operator(params, step, *self.args), "apply(params)")
        check_alike(
            moved, "apply(params)", params, "`params`", "`apply` must keep them as they are."
        )
        return moved

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [] if self.penalty is None else [jnp.asarray(self.penalty(params, *self.args))]
