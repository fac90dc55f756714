"""Tests an operator against the condition that defines it.

    p = prox(z, step)   exactly when   step·(h(q) − h(p)) ≥ ⟨z − p, q − p⟩ for every feasible q

The rivals q are the operator's own answers at other points and steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree, inexact_arrays, is_complex, precision, widened
from nesterov_optax.prox.base import Prox, checked, joined
from nesterov_optax.prox.parts import ByLeaf

_ROUNDING = 64  # eps: what a factorization or a long sum may lose
# Times the size of `params`, nearest first: a bound or a threshold may show at only some of them.
_SIZES = tuple(32.0**power for power in (0, 1, -1, 2, -2, 3, -3, 4, -4))
_STEPS = (1.0, 1 / 8, 4.0)  # times the step that takes a point halfway to rest
_NEAR, _FAR = 1 / 16, 1.0  # of a point or a step: the changes that make rivals
_OCTAVES = 100  # steps are sought this far on each side of 1, which float32 holds


def check(operator: Prox, params: Tree) -> None:
    """Raises unless `operator.apply` is the prox of `operator.value`, on points like `params`.

    The points are seeded, and range from far smaller than `params` to far larger. It cannot know
    which set a projection was meant for, only whether it is the projection onto a convex one.

    Raises:
        ValueError: With the cause.

    Examples:
        >>> halve = nag.prox.custom(lambda x, step: x / (1 + step), lambda x: x @ x / 2)
        >>> nag.prox.check(halve, jnp.zeros(3))
    """
    if checked(operator, "`operator`") is None:
        raise TypeError("`operator` must be an operator such as `prox.l1(0.1)`, got None.")
    if any(map(is_traced, jax.tree.leaves((operator, params)))):
        raise TypeError("`prox.check` needs concrete numbers. Call it outside `jit` and `grad`.")
    params = widened(inexact_arrays(params, "params"))
    if isinstance(operator, ByLeaf):  # a large part would hide the faults of a small one
        for part, x in operator.paired(params)[1]:
            if part is not None:
                check(part, x)
        return
    flat, split = joined(params)
    if not (like := np.asarray(flat)).size:
        return
    jax.eval_shape(lambda x: operator.apply(x, 0.0), params)  # raises if they do not fit

    @jax.jit
    def answer(z: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = operator.apply(split(z), step)
        return joined(moved)[0], operator.value(moved)

    def apply(z: Any, step: float) -> _Answer:
        point, value = answer(z.astype(like.dtype), np.asarray(step, like.real.dtype))
        return _Answer(np.asarray(point).astype(z.dtype), float(value))

    rng, eps = np.random.default_rng(0), precision(params)
    leaves = jax.tree.leaves(params)
    imaginary = np.repeat([is_complex(x.dtype) for x in leaves], [x.size for x in leaves])

    def draw(size: float) -> Any:
        x = rng.normal(size=like.size)
        return size * (x + 1j * imaginary * rng.normal(size=like.size) if imaginary.any() else x)

    typical = float(np.max(np.abs(like), initial=0, where=np.isfinite(like))) or 1.0
    # Within these limits no square overflows or underflows.
    for size in dict.fromkeys(np.clip(typical * np.array(_SIZES), eps**2, eps**-2).tolist()):
        _check_at(apply, draw(size), draw(size), eps, float(np.finfo(like.dtype).tiny))


class _Answer(NamedTuple):
    point: Any
    value: float


_Apply = Callable[[Any, float], _Answer]


def _norm(x: Any) -> float:
    return float(np.linalg.norm(x))


def _check_at(apply: _Apply, z: Any, direction: Any, eps: float, tiny: float) -> None:
    where = f"at a point with entries of size {_norm(z) / z.size**0.5:.1g}"
    projected, at_rest = _finite(apply, z, 0.0, where), apply(z, 2.0**_OCTAVES)
    size = _norm(z) + _norm(projected.point)
    reach = np.fmin(_norm(at_rest.point - projected.point), _norm(z))
    uses_step = reach > _ROUNDING * eps * size

    if _norm(apply(projected.point, 0.0).point - projected.point) > _ROUNDING * eps * size:
        cause = "is wrong at step 0" if uses_step else "ignores the step, but is no projection"
        raise ValueError(
            f"`apply` {cause}: at step 0 it moves its own answer again, {where}. At step 0 it must"
            " project onto the constraint, if there is one. A threshold is step·strength."
        )

    if uses_step:
        typical = _step_to_move(apply, z, projected.point, reach / 2)
    else:  # a step at which `value`, if it is not constant, should have moved the point
        typical = min(size * size / (abs(projected.value) or 1), 2.0 ** (_OCTAVES - 3))
    for step in (typical * factor for factor in _STEPS):
        p, h = _finite(apply, z, step, where)
        rivals = [(z + k * direction, step) for k in (_NEAR, -_NEAR, _FAR)]
        rivals += [(z, step * k) for k in (1 + _NEAR, 1 - _NEAR, 0)]
        for q, h_of_q in (_finite(apply, *rival, where) for rival in rivals):
            terms = (_norm(z) + _norm(p) + _norm(q)) ** 2 + step * (abs(h) + abs(h_of_q))
            allowed = _ROUNDING * (eps * terms + step * z.size * tiny)
            implied, rise = float(np.vdot(z - p, q - p).real), step * (h_of_q - h)
            if implied - rise > allowed:
                cause = _cause(uses_step, implied, rise, has_value=bool(h or h_of_q))
                raise ValueError(f"{cause} That is {where}, and at step {step:.1g}.")


def _finite(apply: _Apply, z: Any, step: float, where: str) -> _Answer:
    found = apply(z, step)
    if not np.isfinite(found.point).all():
        raise ValueError(f"`apply` gives NaN or infinity at step {step:.1g}, {where}.")
    if np.isnan(found.value):
        raise ValueError(f"`value` is NaN at the answer of `apply` for step {step:.1g}, {where}.")
    return found


def _step_to_move(apply: _Apply, z: Any, start: Any, distance: float) -> float:
    """The least power of two that moves the answer by `distance`, whatever the strengths."""
    low, high = -_OCTAVES, _OCTAVES
    while high - low > 1:
        middle = (low + high) // 2
        is_short = _norm(apply(z, 2.0**middle).point - start) < distance
        low, high = (middle, high) if is_short else (low, middle)
    return 2.0**high


def _cause(uses_step: bool, implied: float, rise: float, has_value: bool) -> str:
    if not has_value and uses_step:
        return "`value` is missing or 0, but `apply` uses the step, so it is the prox of a penalty."
    if not has_value:
        return (
            "`apply` is not the projection onto a convex set: its answer is not the nearest point"
            " of the set that its answers span."
        )
    if not uses_step:
        return "`apply` ignores the step, as only a projection may, but `value` is not constant."
    return (
        f"`value` does not match `apply`: between two of its answers step·value changes by"
        f" {rise:.3g}, where `apply` implies at least {implied:.3g}. Look for a factor that only"
        " one of them has."
    )
