"""`scale_by_soap`: RMSProp in the eigenbases of two Kronecker factors."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax._core.hyperparameters import MOMENTUM, Range, is_traced, number, whole_number
from nesterov_optax._core.sharding import keeping_shardings, replicated, spread_zeros
from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    float_arrays,
    scalar_dtype,
    trained,
    unzipped,
    working_dtype,
)
from nesterov_optax.training import preconditioner
from nesterov_optax.training.blocks import Blocks
from nesterov_optax.training.preconditioner import Side, Stack

_BLOCK_SIZE = 256  # for each parameter, a turn costs its square
_LONGEST_WAIT = 50  # steps between two turns
_MEMORY = Range(lambda x: (x > 0) & (x <= 1), "in (0, 1], such as 0.07")
_TILT = Range(lambda x: (x >= 0) & (x <= 0.5), "in [0, 0.5], such as 0.14")


class SoapState(NamedTuple):
    soap_count: jax.Array
    soap_next_turn: jax.Array
    soap_stacks: Any  # a `Stack` for each shape of block


def _empty_stack(shape: tuple[int, ...], real: Any, leaves: list[jax.Array]) -> Stack:
    dtype = working_dtype(real, leaves[0].dtype)

    def side(length: int) -> Side:
        factor = spread_zeros((shape[0], length, length), dtype, leaves)
        return Side(factor + np.eye(length, dtype=dtype)[None], factor)

    sides = tuple(map(side, shape[1:])) if len(shape) > 2 else ()
    return Stack(spread_zeros(shape, real, leaves), sides)


def _check_shapes(blocks: Blocks, stacks: Any) -> None:
    known = stacks if isinstance(stacks, dict) else {}
    try:
        chex.assert_equal(blocks.shapes, {k: x.second_moment.shape for k, x in known.items()})
    except AssertionError as error:
        raise ValueError(
            "The gradients' blocks do not have the shapes of the state's. Use the same parameters"
            f" and `block_size` for `init` and for `update`. {error}"
        ) from None


@functools.partial(jax.jit, static_argnums=0)  # or a plain call would compile each operation
def _step(
    block_size: int,
    gradients: list[jax.Array],
    stacks: dict[str, Stack],
    params: Tree,
    newest: preconditioner.Newest,
    tilt: jax.Array,
    is_due: jax.Array,
) -> tuple[list[jax.Array], dict[str, Stack]]:
    """The directions and the new stacks. `params` is None without a trust ratio."""

    def each(function: Any, pairs: dict[str, Any], *numbers: Any) -> dict[str, Any]:
        return {name: function(*pair, *numbers) for name, pair in pairs.items()}

    blocks = Blocks(gradients, block_size)
    stacked = jax.tree.map(replicated, blocks.stacked(gradients, tilt.dtype))
    pairs = each(preconditioner.observed, {k: (stacked[k], stacks[k]) for k in stacks}, newest)
    pairs, _ = run_if(is_due, functools.partial(each, preconditioner.turned), pairs)
    directions, stacks = unzipped(each(preconditioner.scaled, pairs, newest, tilt), stacked)
    if params is not None:
        weights = blocks.stacked(jax.tree.leaves(params), tilt.dtype)
        directions = jax.tree.map(preconditioner.trusted, directions, weights)
    directions = preconditioner.tilted_across_blocks(directions, stacks, tilt)
    return blocks.unstacked(jax.tree.map(replicated, directions), gradients), stacks


def scale_by_soap(
    *,
    b2: Scalar = 0.99,
    factor_decay: Scalar = 0.95,
    block_size: int | None = None,
    memory: Scalar = 1.0,
    tilt: Scalar = 0.0,
    trust_ratio: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SOAP's direction, without a first moment. Chain a rate after it, as after `scale_by_adam`.

    Each leaf is cut into blocks. For a block's gradient G, with bases Q_l and Q_r:

        G̃ = Q_lᵀ G Q_r        L ← EMA(G̃ diag(R)⁻¹ G̃ᵀ)        R ← EMA(G̃ᵀ diag(L)⁻¹ G̃)
        v ← EMA(G̃²)           direction = Q_l (G̃/√v) Q_rᵀ

    The bases turn to the eigenvectors of L and R at step k = 1, and then every √k steps, or every
    50. To `jax.grad`, a turn is a constant. Vectors and scalars get RMSProp.

    Args:
        b2: The decay of the second moment v.
        factor_decay: The decay of the factors L and R.
        block_size: The longest side of a block, 256 by default. `optax.inject_hyperparams` must
            be told that it is static.
        memory: The share of the steps so far that a matrix's v remembers, if that is less than
            `b2` allows. It lets v forget a network's first steps.
        tilt: Lengthens the steps where gradients are small, toward Newton's method: by this power
            of the factors' eigenvalues, and of each block's mean v. At 0, it is plain SOAP.
        trust_ratio: Whether to scale each block by (10·RMS(weights)/RMS(direction))^0.6, so that
            one rate suits weights of all sizes. Then `update` needs `params`.

    Returns:
        A transformation whose state is of at least float32. It takes five times the memory of a
        square matrix, and 9.5 times that of one whose blocks are four times as long as wide.

    Examples:
        The first direction keeps the gradient's singular vectors, and drops its singular values.

        >>> opt, gradient = nag.scale_by_soap(), jnp.array([[0.0, 3.0], [-2.0, 0.0]])
        >>> print(opt.update(gradient, opt.init(gradient))[0].round(2) + 0)
        [[ 0.  1.]
         [-1.  0.]]

    References:
        Vyas et al., SOAP: improving and stabilizing Shampoo using Adam, 2024.
        Lin et al., Understanding and improving Shampoo and SOAP via Kullback-Leibler
        minimization, 2025.
        You et al., Large batch optimization for deep learning, 2020, for the trust ratio.
    """
    b2, factor_decay = number("b2", b2, MOMENTUM), number("factor_decay", factor_decay, MOMENTUM)
    memory, tilt = number("memory", memory, _MEMORY), number("tilt", tilt, _TILT)
    if is_traced(block_size):
        raise TypeError(
            '`block_size` is traced. Give `inject_hyperparams` `static_args="block_size"`.'
        )
    # None, since `inject_hyperparams` would trace a default that is a number.
    size = _BLOCK_SIZE if block_size is None else whole_number("block_size", block_size, 2)

    def init(params: Tree) -> SoapState:
        leaves = jax.tree.leaves(float_arrays(params, "params"))
        blocks, real = Blocks(leaves, size), scalar_dtype(leaves)
        stacks = {
            name: _empty_stack(shape, real, [leaves[index] for index in blocks.members[name]])
            for name, shape in blocks.shapes.items()
        }
        # `optax.tree.map_params` calls `init` on no leaves, and needs a leaf in the stacks' place.
        return SoapState(jnp.zeros((), jnp.int32), jnp.ones((), jnp.int32), stacks or jnp.zeros(()))

    def update(
        updates: Tree, state: SoapState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, SoapState]:
        check_state(state, SoapState)
        gradients = float_arrays(updates, "gradients")
        if params is not None:
            gradients = checked_gradients(gradients, trained(params, gradients))
        weights = checked_params(params, gradients, "`trust_ratio`") if trust_ratio else None
        leaves, structure = jax.tree.flatten(gradients)
        blocks, count = Blocks(leaves, size), optax.safe_increment(state.soap_count)
        _check_shapes(blocks, state.soap_stacks)
        if not blocks.shapes:
            return gradients, state
        real, is_due = scalar_dtype(state.soap_stacks), count >= state.soap_next_turn
        decays, steps = jnp.array([factor_decay, b2], real), count.astype(real)
        factor, moment = (1 - decays) / (1 - decays**steps)  # without a bias toward 0
        forgetful = jnp.maximum(moment, 1 / (1 + jnp.asarray(memory, real) * (steps - 1)))
        numbers = preconditioner.Newest(factor, moment, forgetful), jnp.asarray(tilt, real), is_due
        leaves, stacks = keeping_shardings(
            functools.partial(_step, size), (leaves, state.soap_stacks), weights, *numbers
        )
        wait = jnp.minimum(jnp.sqrt(steps + 0.5), _LONGEST_WAIT).astype(count.dtype)
        next_turn = jnp.where(is_due, count + wait, state.soap_next_turn)
        return jax.tree.unflatten(structure, leaves), SoapState(count, next_turn, stacks)

    return optax.GradientTransformationExtraArgs(init, update)
