"""Finds our states inside optax's wrappers, and refuses what keeps one from knowing its point."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from nesterov_optax._core.containers import children
from nesterov_optax.points.states import MethodState, Tolerance, is_ours, method_states

_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
_WATCHERS = (optax.SnapshotState, optax.MonitorState)  # they pass the updates on as they are


class Owner(NamedTuple):
    """A state of ours, and what lies between it and the parameters."""

    state: MethodState
    masks: int = 0
    skips_steps: bool = False
    scale: jax.Array | None = None

    @property
    def counts_on_its_updates(self) -> bool:
        return self.state.tolerance() is not Tolerance.ANYTHING


def owners_in(node: Any, check: bool) -> list[Owner]:
    if is_ours(node):
        return [Owner(node)]
    if not method_states(node):
        return []
    if _steps(node) is not None:
        return _chain_owners(node, check)
    if isinstance(node, optax.PartitionState):
        return [owner for group in node.inner_states.values() for owner in owners_in(group, check)]
    owners = [owner for child in children(node).values() for owner in owners_in(child, check)]
    if isinstance(node, optax.MaskedState):
        return [owner._replace(masks=owner.masks + 1) for owner in owners]
    if isinstance(node, optax.MultiStepsState | optax.ApplyIfFiniteState):
        return [owner._replace(skips_steps=True) for owner in owners]
    if check and any(owner.counts_on_its_updates for owner in owners):
        raise ValueError(
            f"Our state is inside a {type(node).__name__}, an unknown wrapper that may rewrite the"
            " updates, as `schedule_free` and `mechanize` do, or a `named_chain` whose order a"
            " checkpoint has lost. Pass the optimizer's own state (`opt_state`), use the wrapper's"
            " own accessor, or pass `check=False` if the updates reach the parameters unchanged."
        )
    return owners


def _steps(node: Any) -> list[Any] | None:
    """The parts of a chain in the order of their updates, or None if `node` is no chain."""
    if isinstance(node, _INJECTED):
        return [node.inner_state]
    if type(node) in (tuple, list, OrderedDict):
        return [*children(node).values()]
    if type(node) is dict and all(str(key).isdecimal() for key in node):  # from a checkpoint
        return [node[key] for key in sorted(node, key=int)]
    return None


def _links(node: Any) -> Iterator[Any]:
    """With nested chains opened. An empty one is a stateless link."""
    if steps := _steps(node):
        for step in steps:
            yield from _links(step)
    else:
        yield node


def _chain_owners(chain: Any, check: bool) -> list[Owner]:
    owners: list[Owner] = []
    for link in _links(chain):
        if isinstance(link, _WATCHERS):
            continue
        if isinstance(link, optax.contrib.ReduceLROnPlateauState):
            owners = [_scaled(owner, link.scale, check) for owner in owners]
            continue
        found = owners_in(link, check)
        if owners and found and any(owner.masks == 0 for owner in owners + found):
            raise shared_leaf_error("the same leaves")
        # A masked method of ours shows which leaves it touches. Anything else may touch them all.
        keeps_to_itself = isinstance(link, optax.MaskedState) and any(
            owner.masks == 1 and owner.state.layout() is not None for owner in found
        )
        if check and not keeps_to_itself and any(x.counts_on_its_updates for x in owners):
            raise ValueError(
                f"A transformation with state {type(link).__name__} comes after ours in a chain,"
                " and may change our updates. Put clipping before ours, put a scale into"
                " `learning_rate`, and freeze or split the leaves with `optax.partition`. Pass"
                " `check=False` only if it leaves our updates unchanged."
            )
        owners += found
    return owners


def _scaled(owner: Owner, scale: jax.Array, check: bool) -> Owner:
    is_scalable = owner.state.tolerance() is Tolerance.SCALING
    if check and owner.counts_on_its_updates and (owner.skips_steps or not is_scalable):
        raise ValueError(
            "`reduce_on_plateau` rescales updates that our method counts on. After a `MultiSteps`"
            " or `apply_if_finite`, put it inside that wrapper, and after `accelerate`, inside"
            " `inner`. With a `prox` or a convex method, put the scale into `learning_rate`."
        )
    if not is_scalable:
        return owner
    return owner._replace(scale=scale if owner.scale is None else scale * owner.scale)


def refuse_foreign_points(state: Any) -> None:
    def is_end(node: Any) -> bool:
        return is_ours(node) or isinstance(node, optax.contrib.ScheduleFreeState)

    if any(is_end(node) and not is_ours(node) for node in jax.tree.leaves(state, is_leaf=is_end)):
        raise ValueError(
            "`state` holds a `schedule_free`, whose point to evaluate is not `params`. Use"
            " `averaged_adamw`, or `average` with a `momentum`, in its place. Or pass its own state"
            " to `optax.contrib.schedule_free_eval_params`."
        )


def shared_leaf_error(where: str) -> ValueError:
    return ValueError(
        f"Two nesterov_optax methods update {where}, so neither knows the point. Give each leaf"
        " one method, with `optax.partition`."
    )
