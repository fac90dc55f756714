"""Keeps a function in its precision under every transformation.

Entering a context around the tracing is not enough, since JAX batches, transposes and lowers after
it has ended. So one primitive holds the traced program, and each of its rules enters it again.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.jaxprs import bare, like
from nesterov_optax._core.precision import fences
from nesterov_optax._core.precision.choice import Precision, x64_is_on
from nesterov_optax._core.trees import Tree, from_real_parts, is_64_bit, real_parts


def call(precision: Precision, function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, traced and later transformed within the context of `precision`.

    A caller without x64 must never meet a 64-bit value, which its loops and branches would mangle.
    So NumPy arguments become constants of the program, and 64-bit results are returned as `Words`,
    which are only good for passing to another call. They have no derivatives.
    """
    hidden = precision.x64 and not x64_is_on()
    leaves, structure = jax.tree.flatten(args)
    passed = [is_traced(x) or (isinstance(x, jax.Array) and not is_64_bit(x.dtype)) for x in leaves]
    passed = passed if hidden else [True] * len(leaves)

    def run(*operands: Any) -> Tree:
        args = jax.tree.unflatten(structure, _merged(passed, operands, leaves))
        results = function(*jax.tree.map(Words.read, args, is_leaf=lambda x: isinstance(x, Words)))
        return jax.tree.map(Words.of, results) if hidden else results

    return _bind(precision, run, *_chosen(passed, leaves))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    """The bits of a 64-bit array."""

    parts: Tree
    dtype: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(array: jax.Array) -> Any:
        if not is_64_bit(array.dtype):
            return array
        split = functools.partial(jax.lax.bitcast_convert_type, new_dtype=np.uint32)
        return Words(jax.tree.map(split, real_parts(array)), array.dtype)

    @staticmethod
    def read(node: Any) -> Any:
        if not isinstance(node, Words):
            return node
        like = np.zeros((), node.dtype)
        join = functools.partial(jax.lax.bitcast_convert_type, new_dtype=like.real.dtype)
        return from_real_parts(jax.tree.map(join, node.parts), like)


def _chosen(mask: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return list(itertools.compress(items, mask))


def _merged(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `chosen` in the places of `mask`."""
    remaining = iter(chosen)
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


def _bind(precision: Precision, function: Callable[..., Tree], *operands: Any) -> Tree:
    types = jax.tree.map(jax.typeof, operands)  # as they will be bound
    with precision.context():
        program, shape = jax.make_jaxpr(function, return_shape=True)(*types)
    # A derivative rule may close over tracers, which must be operands too.
    captured = [is_traced(x) for x in program.consts]
    if any(captured):
        jaxpr, consts = bare(program), program.consts

        def opened(captures: list[Any], *operands: Any) -> Tree:
            results = jax.core.eval_jaxpr(jaxpr, _merged(captured, captures, consts), *operands)
            return jax.tree.unflatten(jax.tree.structure(shape), results)

        return _bind(precision, opened, _chosen(captured, consts), *jax.tree.leaves(operands))
    results = _call_p.bind(*jax.tree.leaves(operands), program=program, precision=precision)
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def _evaluate(*operands: Any, program: Any, precision: Precision) -> Any:
    call = jax.jit(functools.partial(_call_p.bind, program=program, precision=precision))
    with jax.disable_jit(False):
        return call(*operands)


def _lower(context: Any, *operands: Any, program: Any, precision: Precision) -> Any:
    if "cpu" in context.module_context.platforms:
        program = fences.fenced(program)
    if context.dim_var_values:
        context = _with_index_width(context, 64 if precision.x64 else 32)
    with precision.context():
        return mlir.lower_fun(core.jaxpr_as_fun(program))(context, *operands)


def _with_index_width(context: Any, bits: int) -> Any:
    """A program for several platforms hands each function their index, typed by the x64 flag.

    So no function can be shared with the caller either.
    """
    index = ir.RankedTensorType.get((), ir.IntegerType.get_signless(bits))
    module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    return context.replace(
        dim_var_values=[stablehlo.convert(index, value) for value in context.dim_var_values],
        module_context=module,
    )


def _batch(axis: Any, operands: Any, axes: Any, *, program: Any, precision: Precision) -> Any:
    if all(index is None for index in axes):
        results = _call_p.bind(*operands, program=program, precision=precision)
        return results, [None] * len(results)
    name = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    results = _bind(precision, jax.vmap(core.jaxpr_as_fun(program), tuple(axes), **name), *operands)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, *, program: Any, precision: Precision) -> Any:
    """The tangents get a call of their own, which is linear in them, so it can be transposed."""
    results = _call_p.bind(*primals, program=program, precision=precision)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in program.out_avals]
    if not any(moving) or not any(inexact):
        return results, zeros

    def push(primals: list[Any], tangents: list[Any]) -> Any:
        part = _part(program, primals, moving, inexact)
        return jax.jvp(part, _chosen(moving, primals), tangents)[1]

    pushed = _bind(precision, push, list(primals), _chosen(moving, tangents))
    return results, _merged(inexact, pushed, zeros)


def _transpose(cotangents: Any, *operands: Any, program: Any, precision: Precision) -> Any:
    linear = [ad.is_undefined_primal(x) for x in operands]
    known, nothing = [not x for x in linear], [None] * len(operands)
    wanted = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    if not any(wanted):
        return nothing

    def pull(fixed: list[Any], cotangents: list[Any]) -> Any:
        part = _part(program, _merged(known, fixed, nothing), linear, wanted)
        return jax.linear_transpose(part, *_chosen(linear, program.in_avals))(cotangents)

    pulled = _bind(precision, pull, _chosen(known, operands), _chosen(wanted, cotangents))
    return _merged(linear, pulled, nothing)


def _part(program: Any, operands: Any, inputs: list[bool], outputs: list[bool]) -> Any:
    """Some outputs as a function of some inputs."""
    run = core.jaxpr_as_fun(program)
    return lambda *chosen: _chosen(outputs, run(*_merged(inputs, chosen, operands)))


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """An unused derivative must not be computed, since it may refuse to exist."""
    eqn = rest[-1]  # jax 0.12 passes more before it
    program = eqn.params["program"]
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, read = partial_eval.dce_jaxpr(bare(program), used)
    params = eqn.params | {"program": like(program, jaxpr)}
    inputs, outputs = _chosen(read, eqn.invars), _chosen(used, eqn.outvars)
    return read, eqn.replace(invars=inputs, outvars=outputs, params=params)


_call_p = core.Primitive("in_precision")
_call_p.multiple_results = True
_call_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # `_lower` expands it all
_call_p.def_impl(_evaluate)
_call_p.def_effectful_abstract_eval(lambda *_, program, **__: (program.out_avals, program.effects))
mlir.register_lowering(_call_p, _lower, cacheable=False)
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
partial_eval.dce_rules[_call_p] = _prune
