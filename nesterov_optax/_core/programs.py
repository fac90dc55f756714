"""Functions traced at every call, so that compiled programs can be looked up by what they do."""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from nesterov_optax._core import numpy_views
from nesterov_optax._core.arguments import CACHED_PROGRAMS, Constant
from nesterov_optax._core.jaxprs import (
    bare,
    converted,
    equations,
    inner_jaxprs,
    is_jaxpr,
    operation,
)
from nesterov_optax._core.trees import Tree

# JAX traces these rules only when it differentiates, so they are fresh objects in every trace.
HAS_RULES = {"custom_jvp_call", "custom_vjp_call"}
_REVERSE_ONLY = {"custom_lin", "call_hi_primitive_linearized"}


class Footprint(NamedTuple):
    data: int  # the size of the largest array that a program reads
    derived: int  # and of the largest that depends on its arguments
    has_loops: bool


@dataclasses.dataclass(frozen=True)
class _Code:
    """Compares by `key` alone."""

    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)
    output: Any  # the structure of the result
    pullback: Any = dataclasses.field(default=None, compare=False)  # if it has custom derivatives
    has_broken_rule: bool = False  # whether that could not be traced

    @property
    def jaxprs(self) -> list[Any]:
        """Between them, they hold all that its value and its gradient compute."""
        return [self.jaxpr] if self.pullback is None else [self.jaxpr, self.pullback]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function. It is a pytree whose leaves are the numbers that the function read.

    Those keep all their digits, and are converted to the types of the trace when it is called.
    """

    code: _Code = dataclasses.field(metadata={"static": True})
    captured: list[Any]

    def __call__(self, *arguments: Tree) -> Tree:
        jaxpr = self.code.jaxpr
        inputs = zip([*self.captured, *jax.tree.leaves(arguments)], jaxpr.invars, strict=True)
        outputs = jax.core.eval_jaxpr(jaxpr, [], *(converted(x, v.aval) for x, v in inputs))
        return jax.tree.unflatten(self.code.output, outputs)

    def examples(self) -> list[Any]:
        """The shapes and dtypes of its arguments' leaves."""
        return [_shape(variable.aval) for variable in self.code.jaxpr.invars[len(self.captured) :]]

    def dtypes(self) -> Tree:
        """Those of its result."""
        return self.code.output.unflatten(x.aval.dtype for x in self.code.jaxpr.outvars)

    def entrywise_shapes(self) -> Iterator[set[tuple[int, ...]]]:
        """The shapes of the operands of each operation that is neither a product nor a call."""
        for eqn in equations(self.code.jaxpr):
            if eqn.primitive.name != "dot_general" and not inner_jaxprs(eqn):
                yield {getattr(atom.aval, "shape", ()) for atom in eqn.invars}

    def footprint(self) -> Footprint:
        return _footprint(self.code, len(self.captured))

    def reads_last_argument(self) -> bool:
        jaxpr = self.code.jaxpr
        return bool(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1])


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _footprint(code: _Code, captured: int) -> Footprint:
    inputs = code.jaxpr.invars
    moving = set(inputs[captured:])
    for eqn in code.jaxpr.eqns:
        if any(not isinstance(x, core.Literal) and x in moving for x in eqn.invars):
            inner = (e for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr))
            moving.update(x for e in (eqn, *inner) for x in e.outvars)
    sizes = ([getattr(x.aval, "size", 1) for x in part] for part in (inputs[:captured], moving))
    data, derived = (max(part, default=1) for part in sizes)
    has_loops = any(eqn.primitive.name in ("scan", "while") for eqn in equations(code.jaxpr))
    return Footprint(data, derived, has_loops)


def programs_in(tree: Tree) -> list[Program]:
    def is_program(node: Any) -> bool:
        return isinstance(node, Program)

    return [*filter(is_program, jax.tree.leaves(tree, is_program))]


def trace(function: Callable[..., Tree], *examples: Tree, bound: Tree = ()) -> Program:
    """Traces `function(*examples, *bound)` into a program of the examples alone.

    Two programs have equal structures if they do the same to their numbers, even when they come
    from different functions. Products are at full precision, whatever the accelerator's default.
    """

    # A fresh function, because `make_jaxpr` remembers the ones that it has seen.
    def fresh(bound: Tree, *arguments: Tree) -> Tree:
        return function(*arguments, *bound)

    with jax.default_matmul_precision("highest"), numpy_views.afresh():
        numpy_views.meet(jax.tree.leaves(bound))
        closed, shape = jax.make_jaxpr(fresh, return_shape=True)(bound, *examples)
        jaxpr, captured = _opened(closed, jax.tree.leaves(bound))
        key, rules = _fingerprint(jaxpr)
        pullback = None
        if rules:
            key, pullback = _Rules(key, rules, len(captured), jaxpr).fingerprint()
    key, output = _Hashed((key, len(captured))), jax.tree.structure(shape)
    return Program(_Code(key, jaxpr, output, pullback, bool(rules) and pullback is None), captured)


def _opened(closed: Any, bound: list[Any]) -> tuple[Any, list[Any]]:
    """Makes leading inputs of its constants, of `bound`, and of the floats written into it."""
    jaxpr = bare(closed)
    variables = [*jaxpr.constvars, *jaxpr.invars[: len(bound)]]
    captured = [
        x if isinstance(x, jax.Array | float | complex) else numpy_views.source(x)
        for x in (*closed.consts, *bound)
    ]

    def lifted(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or np.asarray(atom.val).dtype.kind not in "fc":
            return atom
        aval: Any = atom.aval
        variables.append(core.Var(aval))
        value = numpy_views.source(atom.val)
        captured.append(value.item() if aval.weak_type else value)
        return variables[-1]

    # An exponent stays, because XLA turns a known one into products and roots.
    lifted_equations = [
        eqn if eqn.primitive.name == "pow" else eqn.replace(invars=[*map(lifted, eqn.invars)])
        for eqn in jaxpr.eqns
    ]
    inputs = jaxpr.invars[len(bound) :]
    names = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr(
        [], variables + inputs, jaxpr.outvars, lifted_equations, jaxpr.effects, names
    ), captured


class _Hashed:
    """A key that is hashed once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and (self is other or self.key == other.key)


# The jaxprs of jitted functions, such as most of `jax.numpy`, recur from call to call.
_fingerprints: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _fingerprint(jaxpr: Any) -> tuple[Hashable, tuple[Constant, ...]]:
    """What a jaxpr computes, without its variables' identities, and its derivative rules."""
    if jaxpr in _fingerprints:
        return _fingerprints[jaxpr]  # type: ignore[no-any-return]
    numbers: dict[Any, int] = {}
    rules: list[Constant] = []

    def atom(x: Any) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, _contents(x.val)
        return numbers.setdefault(x, len(numbers)), x.aval

    def parameter(value: Any) -> Hashable:
        if is_jaxpr(value):
            key, inner_rules = _fingerprint(bare(value))
            rules.extend(inner_rules)
            return key, tuple(map(_contents, getattr(value, "consts", ())))
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        return Constant(value)

    def equation(eqn: Any) -> Hashable:
        name, parameters = operation(eqn)
        if name in HAS_RULES:
            rules.extend(map(Constant, parameters.values()))
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        settings = tuple((key, parameter(value)) for key, value in parameters.items())
        return eqn.primitive, name, tuple(map(atom, [*eqn.invars, *eqn.outvars])), settings

    inputs = tuple(map(atom, jaxpr.constvars)), tuple(map(atom, jaxpr.invars))
    key = _Hashed((inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))))
    _fingerprints[jaxpr] = key, tuple(rules)
    return key, tuple(rules)


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer) or jnp.issubdtype(
        jax.typeof(array).dtype, jax.dtypes.extended
    ):
        return Constant(array)
    return hashlib.blake2b(np.ascontiguousarray(array).tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class _Rules:
    """A jaxpr with custom derivatives, which may close over numbers of their own."""

    key: Hashable
    rules: tuple[Constant, ...]
    captured: int  # of its inputs
    jaxpr: Any = dataclasses.field(compare=False)

    @functools.lru_cache(maxsize=CACHED_PROGRAMS)  # noqa: B019
    def fingerprint(self) -> tuple[Hashable, Any]:
        """Adds what the rules compute, whose jaxpr it returns too, or failing that the rules."""

        def pull_back(captured: list[Any], inputs: list[Any]) -> Any:
            run = functools.partial(jax.core.eval_jaxpr, self.jaxpr, [], *captured)
            outputs, transpose = jax.vjp(run, *inputs)
            return transpose([*map(jax.custom_derivatives.zero_from_primal, outputs)])

        shapes = [_shape(variable.aval) for variable in self.jaxpr.invars]
        try:
            closed = jax.make_jaxpr(pull_back)(shapes[: self.captured], shapes[self.captured :])
        except Exception:  # a rule need not serve every input, and raises again if it is needed
            return (self.key, self.rules), None
        computed = _fingerprint(bare(closed))[0], tuple(map(_contents, closed.consts))
        return (self.key, computed), bare(closed)


def _shape(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def has_forward_derivative(function: Callable[[Tree], Tree], example: Tree) -> bool:
    """False where `function` holds a callback, or a `custom_vjp` that JAX cannot see through."""
    try:
        traced = jax.make_jaxpr(lambda x: jax.jvp(function, (x,), (x,)))(example)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return all(eqn.primitive.name not in _REVERSE_ONLY for eqn in equations(bare(traced)))
