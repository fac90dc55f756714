"""`eval_params` and `lookahead_params`."""

from typing import Any

import jax
import jax.numpy as jnp

from nesterov_optax._core.containers import (
    Address,
    address,
    by_address,
    is_nnx_variable,
    nnx_if_model,
    unboxed,
)
from nesterov_optax._core.trees import Tree, leaf_name
from nesterov_optax.points.owners import owners_in, refuse_foreign_points, shared_leaf_error
from nesterov_optax.points.states import Request, method_states, recognized


def eval_params(state: Any, params: Tree, *, check: bool = True) -> Tree:
    """Returns the iterate θ: the point to evaluate, report and ship.

    Args:
        state: The optimizer's whole state. It may be that of a `chain`, `named_chain`,
            `inject_hyperparams`, `MultiSteps`, `apply_if_finite`, `masked` or `partition`, or an
            `nnx.Optimizer`'s `opt_state`. It may come from a checkpoint of any release, restored
            without a target.
        params: The parameters after the update that produced `state`. It may be a whole nnx or
            equinox model, of which the optimizer trains a part.
        check: If false, trusts that whatever follows or wraps our method passes its updates on
            unchanged, and returns `params` for a state that holds none of ours.

    Returns:
        A tree with the structure and dtypes of `params`, and buffers of its own. An nnx model
        keeps its tied weights and shared modules.

    Raises:
        ValueError: If the state does not determine the point. The message says what to do.
    """
    return _access(state, params, Request(lookahead=False, check=check))


def lookahead_params(state: Any, params: Tree, *, check: bool = True) -> Tree:
    """Returns the look-ahead y: the point where Nesterov's method takes its gradient.

    The arguments, the result and the errors are those of `eval_params`.
    """
    return _access(state, params, Request(lookahead=True, check=check))


def _access(state: Any, params: Tree, request: Request) -> Tree:
    if nnx := nnx_if_model(params):  # as a pytree, it has a leaf for each use of a shared variable
        graph, variables = nnx.split(params)
        return nnx.merge(graph, _access(state, variables, request))
    is_restored = not method_states(state)
    typed = recognized(state) if is_restored else unboxed(state)
    is_model = any(map(is_nnx_variable, jax.tree.leaves(params, is_leaf=is_nnx_variable)))
    if not method_states(typed):
        if request.check:
            raise ValueError(
                f"`state` (a {type(state).__name__}) holds no state of a nesterov_optax method."
                " Pass the optimizer's state first and the parameters second. For any other"
                " optimizer, `check=False` returns `params`."
            )
        if not is_model:
            return params
    request = request._replace(is_model=is_model or is_restored)  # a checkpoint does not say
    given, structure = jax.tree.flatten(params)
    found = jax.tree.leaves(locate(typed, unboxed(params), request))
    # The next step may donate `params` or the state, and the point must outlive that.
    live = {id(leaf) for leaf in (*given, *jax.tree.leaves(state)) if isinstance(leaf, jax.Array)}
    return jax.tree.unflatten(structure, [jnp.copy(x) if id(x) in live else x for x in found])


def locate(state: Any, params: Tree, request: Request) -> Tree:
    """Moves each leaf of `params` to the point that its owner in `state` gives for it."""
    given = by_address(params)
    located: dict[Address, jax.Array] = {}
    owners = owners_in(state, request.check)
    if request.check and not request.lookahead:
        refuse_foreign_points(state)
    for owner in owners:
        layout = owner.state.layout()
        if layout is None:
            continue
        owned = gathered(given, layout)
        if owner.masks == 0 and not request.is_model:
            _check_whole(given, layout)
        point = owner.state.locate(owned, request._replace(scale=owner.scale))
        for path, leaf in jax.tree.leaves_with_path(point):
            place = address(path)
            if place in located:
                raise shared_leaf_error(leaf_name("params", path))
            dtype = jnp.result_type(given[place])
            is_ready = isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
            located[place] = leaf if is_ready else jnp.asarray(leaf).astype(dtype)
    return jax.tree.unflatten(jax.tree.structure(params), (given | located).values())


def _mismatch(detail: str) -> ValueError:
    return ValueError(
        f"`params` does not fit `state`: {detail}. Pass the same tree as to `init` (with nnx, the"
        " model). If `optax.flatten` wraps the optimizer, remove it: it rewrites the updates."
    )


def gathered(given: dict[Address, Any], layout: Tree) -> Tree:
    """The leaves of `given` that `layout` names, in its structure."""

    def pick(path: tuple[Any, ...], expected: jax.Array) -> jax.Array:
        name = leaf_name("params", path)
        if address(path) not in given:
            raise _mismatch(f"the state has a leaf {name} that it lacks")
        leaf = jnp.asarray(given[address(path)])
        if leaf.shape != expected.shape:
            raise _mismatch(f"{name} has shape {leaf.shape}, not {expected.shape}")
        return leaf

    return jax.tree.map_with_path(pick, layout)


def _check_whole(given: dict[Address, Any], layout: Tree) -> None:
    """Where equinox has filtered a part of a model out, the state has None."""
    if (size := len(jax.tree.leaves(layout))) == len(given):  # all of which `gathered` has found
        return
    places = jax.tree.leaves_with_path(layout, is_leaf=lambda node: node is None)
    known = {address(path) for path, _ in places}
    for place in given:
        if not any(place[:length] in known for length in range(len(place) + 1)):
            raise _mismatch(f"it has {len(given)} leaves, not {size}, among them {'/'.join(place)}")
