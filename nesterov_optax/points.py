"""The two points of a method, read from an optimizer's state."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, leaf_name


class Request(NamedTuple):
    """What an accessor asks of a state."""

    lookahead: bool  # y if true, θ if false
    check: bool
    scale: jax.Array | None = None  # what `reduce_on_plateau` multiplied the updates by
    is_model: bool = False  # whether `params` may hold more than the optimizer trains


class MethodState(Protocol):
    """What makes a state ours."""

    def layout(self) -> Tree:
        """A tree shaped like the parameters that it updates, or None if it keeps no vector."""

    def locate(self, params: Tree, request: Request) -> Tree:
        """The requested point, given `params` in the structure of `layout()`."""


def eval_params(state: Any, params: Tree, *, check: bool = True) -> Tree:
    """Returns the iterate θ: the point to evaluate, report and ship.

    Args:
        state: The optimizer's whole state. It may be that of a `chain`, `named_chain`,
            `inject_hyperparams`, `MultiSteps`, `apply_if_finite`, `masked` or `partition`, or an
            `nnx.Optimizer`'s `opt_state`.
        params: The parameters after the update that produced `state`. It may be a whole nnx or
            equinox model, of which the optimizer trains a part.
        check: If false, trusts that whatever follows or wraps our method passes its updates on
            unchanged, and returns `params` for a state that holds none of ours.

    Returns:
        A tree with the structure and dtypes of `params`.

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
    state = _unboxed(state)
    if request.check and not method_states(state):
        raise ValueError(
            f"`state` (a {type(state).__name__}) holds no state of a nesterov_optax method. Pass"
            " the optimizer's state first and the parameters second. A checkpoint restored without"
            " a target is plain dicts: restore it with `optimizer.init(params)` as the target."
            " For any other optimizer, `check=False` returns `params`."
        )
    is_model = any(map(_is_nnx_variable, jax.tree.leaves(params, is_leaf=_is_nnx_variable)))
    point = locate(state, _unboxed(params), request._replace(is_model=is_model))
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(point))


def method_states(state: Any) -> list[MethodState]:
    """The outermost states of ours that `state` holds."""
    return [node for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]


def locate(state: Any, params: Tree, request: Request) -> Tree:
    """Moves each leaf of `params` to the point that its owner in `state` gives for it."""
    leaves, structure = jax.tree.flatten_with_path(params)
    given = {_address(path): leaf for path, leaf in leaves}
    located: dict[tuple[Any, ...], jax.Array] = {}
    owners = _owners(state, request.check)
    if request.check and not request.lookahead:
        _refuse_foreign_points(state)
    for owner in owners:
        layout = owner.state.layout()
        if layout is None:
            continue
        owned = _gather(given, layout, is_whole=owner.masks == 0 and not request.is_model)
        point = owner.state.locate(owned, request._replace(scale=owner.scale))
        for path, leaf in jax.tree.leaves_with_path(point):
            address = _address(path)
            if address in located:
                raise _shared_leaf_error(leaf_name("params", path))
            located[address] = leaf.astype(jnp.result_type(given[address]))
    return jax.tree.unflatten(structure, (given | located).values())


def _gather(given: dict[tuple[Any, ...], Any], layout: Tree, is_whole: bool) -> Tree:
    """The leaves of `given` that `layout` names, in its structure."""

    def mismatch(detail: str) -> ValueError:
        return ValueError(
            f"`params` does not fit `state`: {detail}. Pass the same tree as to `init` (with nnx,"
            " the model). If `optax.flatten` wraps the optimizer, remove it: it rewrites the"
            " updates."
        )

    def pick(path: tuple[Any, ...], expected: jax.Array) -> jax.Array:
        if _address(path) not in given:
            raise mismatch(f"the state has a leaf {leaf_name('params', path)} that it lacks")
        leaf = jnp.asarray(given[_address(path)])
        if leaf.shape != expected.shape:
            raise mismatch(
                f"{leaf_name('params', path)} has shape {leaf.shape}, not {expected.shape}"
            )
        return leaf

    owned = jax.tree.map_with_path(pick, layout)
    if is_whole and (size := len(jax.tree.leaves(owned))) != len(given):
        # Where equinox has filtered a part of a model out, the state has None.
        places = jax.tree.leaves_with_path(layout, is_leaf=lambda node: node is None)
        known = {_address(path) for path, _ in places}
        for address in given:
            if not any(address[:length] in known for length in range(len(address) + 1)):
                name = "/".join(address)
                raise mismatch(f"it has {len(given)} leaves, not {size}, among them {name}")
    return owned


def _address(path: tuple[Any, ...]) -> tuple[str, ...]:
    """A leaf's path, the same whether it leads through attributes or keys."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _unboxed(tree: Tree) -> Tree:
    """`tree` without the variables of nnx and the metadata boxes of linen."""

    def is_box(node: Any) -> bool:
        return _is_nnx_variable(node) or hasattr(type(node), "replace_boxed")

    def opened(node: Any) -> Any:
        return _unboxed(_children(node)[0]) if is_box(node) else node

    return jax.tree.map(opened, tree, is_leaf=is_box)


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def _refuse_foreign_points(state: Any) -> None:
    def is_end(node: Any) -> bool:
        return _is_ours(node) or isinstance(node, optax.contrib.ScheduleFreeState)

    if any(is_end(node) and not _is_ours(node) for node in jax.tree.leaves(state, is_leaf=is_end)):
        raise ValueError(
            "`state` holds a `schedule_free`, whose point to evaluate is not `params`. Use"
            " `averaged_adamw`, or `average` with a `momentum`, in its place. Or pass its own state"
            " to `optax.contrib.schedule_free_eval_params`."
        )


def _is_nnx_variable(node: Any) -> bool:
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "set_metadata")


def _is_ours(node: Any) -> TypeGuard[MethodState]:
    return hasattr(type(node), "layout") and hasattr(type(node), "locate")


class _Owner(NamedTuple):
    """A state of ours, and what lies between it and the parameters."""

    state: MethodState
    masks: int = 0
    skips_steps: bool = False
    scale: jax.Array | None = None


_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
_WATCHERS = (optax.SnapshotState, optax.MonitorState)  # they pass the updates on as they are


def _owners(node: Any, check: bool) -> list[_Owner]:
    if _is_ours(node):
        return [_Owner(node)]
    if not method_states(node):
        return []
    if type(node) in (tuple, OrderedDict, *_INJECTED):
        return _chain_owners(node, check)
    if isinstance(node, optax.PartitionState):
        return [owner for group in node.inner_states.values() for owner in _owners(group, check)]
    if isinstance(node, optax.MaskedState):
        return [owner._replace(masks=owner.masks + 1) for owner in _owners(node.inner_state, check)]
    if isinstance(node, optax.MultiStepsState | optax.ApplyIfFiniteState):
        inner = node.inner_state if hasattr(node, "inner_state") else node.inner_opt_state
        return [owner._replace(skips_steps=True) for owner in _owners(inner, check)]
    if check:
        raise ValueError(
            f"Our state is inside a {type(node).__name__}, an unknown wrapper that may rewrite the"
            " updates, as `schedule_free` and `mechanize` do. Pass the optimizer's own state"
            " (`opt_state`), use the wrapper's own accessor, or pass `check=False` if the updates"
            " reach the parameters unchanged."
        )
    return [owner for child in _children(node) for owner in _owners(child, check)]


def _links(node: Any) -> Iterator[Any]:
    """The states of a chain in the order of their updates, with nested chains opened."""
    if isinstance(node, _INJECTED):
        yield from _links(node.inner_state)
    elif type(node) in (tuple, OrderedDict) and node:  # `()` is a stateless link, not a chain
        for link in node.values() if isinstance(node, OrderedDict) else node:
            yield from _links(link)
    else:
        yield node


def _chain_owners(chain: Any, check: bool) -> list[_Owner]:
    owners: list[_Owner] = []
    for link in _links(chain):
        if isinstance(link, _WATCHERS):
            continue
        if isinstance(link, optax.contrib.ReduceLROnPlateauState):
            owners = [_scaled(owner, link.scale, check) for owner in owners]
            continue
        found = _owners(link, check)
        if owners and found and any(owner.masks == 0 for owner in owners + found):
            raise _shared_leaf_error("the same leaves")
        # A masked method of ours shows which leaves it touches. Anything else may touch them all.
        keeps_to_itself = isinstance(link, optax.MaskedState) and any(
            owner.masks == 1 and owner.state.layout() is not None for owner in found
        )
        if owners and check and not keeps_to_itself:
            raise ValueError(
                f"A transformation with state {type(link).__name__} comes after ours in a chain,"
                " and may change our updates. Put clipping before ours, put a scale into"
                " `learning_rate`, and freeze or split the leaves with `optax.partition`. Pass"
                " `check=False` only if it leaves our updates unchanged."
            )
        owners += found
    return owners


def _scaled(owner: _Owner, scale: jax.Array, check: bool) -> _Owner:
    if owner.skips_steps and check:
        raise ValueError(
            "`reduce_on_plateau` comes after a `MultiSteps` or `apply_if_finite`, so its scale may"
            " have changed since our last update. Put it inside that wrapper, chained after ours."
        )
    return owner._replace(scale=scale if owner.scale is None else scale * owner.scale)


def _shared_leaf_error(where: str) -> ValueError:
    return ValueError(
        f"Two nesterov_optax methods update {where}, so neither knows the point. Give each leaf"
        " one method, with `optax.partition`."
    )
