"""What `fun` reads is read at every call, and what it does is compiled once."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax import prox
from tests.solve.references import squares
from tests.support import counting_compilations

TARGET = 0.0
START = np.zeros(2)


def distance(w):
    return jnp.sum((w - TARGET) ** 2)


@pytest.mark.parametrize("kind", [int, float, lambda y: np.full(2, y), lambda y: jnp.full(2, y)])
def test_a_global_is_read_at_every_call(kind, monkeypatch):
    for y in (1.0, 2.0, 3.0):
        monkeypatch.setitem(globals(), "TARGET", kind(y))
        assert_allclose(nag.minimize(distance, START).params, y, rtol=1e-7)


def test_an_array_changed_in_place_is_read_again():
    y = np.zeros(2)
    for value in (1.0, 2.0, 3.0):
        y[:] = value
        closed_over = nag.minimize(lambda w: jnp.sum((w - y) ** 2), START)
        passed = nag.minimize(lambda w, y: jnp.sum((w - y) ** 2), START, y)
        assert_allclose([closed_over.params, passed.params], value, rtol=1e-7)


def test_a_fresh_lambda_does_not_compile_again():
    def solve(y, strength):
        target = np.full(2, y)
        ridge = prox.custom(lambda x, s: x / (1 + s * strength), lambda x: strength * x @ x / 2)
        return nag.minimize(
            lambda w: jnp.sum(jax.nn.relu(target - w) ** 2 + jnp.logaddexp(0, w) * 0) * (y / 2),
            START,
            prox=prox.by_leaf(lambda _: ridge),
            method=lambda prox: nag.fista(0.5 / y, prox=prox),
        ).params

    solve(1.0, 1.0)
    with counting_compilations() as compilations:
        found = solve(3.0, 0.5)
    assert not compilations
    assert_allclose(found, 9 / 3.5, rtol=1e-6)


def test_functions_that_differ_never_share_a_program():
    def inner(y):
        return jax.jit(lambda w: jnp.sum((w - y) ** 2))

    def with_rule(y):
        f = jax.custom_vjp(lambda w: jnp.sum((w - y) ** 2))
        f.defvjp(lambda w: (jnp.sum((w - y) ** 2), w), lambda w, c: (2 * c * (w - y),))
        return f

    def in_a_loop(y):
        return lambda w: jax.lax.scan(lambda s, v: (s + (v - y[0]) ** 2, None), 0.0, w)[0]

    for make in (inner, with_rule, in_a_loop):
        for y in (1.0, 2.0):
            assert_allclose(nag.minimize(make(np.full(2, y, "f")), START).params, y, rtol=1e-6)


def on_host(x, y):
    """Least squares that JAX can differentiate only once."""

    def both(w):
        shapes = jax.ShapeDtypeStruct((), w.dtype), jax.ShapeDtypeStruct(w.shape, w.dtype)

        def compute(w):
            r = x @ np.asarray(w) - y
            return np.asarray(r @ r / 2, w.dtype), (x.T @ r).astype(w.dtype)

        return jax.pure_callback(compute, shapes, w)

    f = jax.custom_vjp(lambda w: both(w)[0])
    f.defvjp(both, lambda gradient, weight: (weight * gradient,))
    return f


def test_an_objective_without_a_second_derivative():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 4)) * [1e-3, 1, 10, 1e4]
    truth = np.array([1e3, 2, 0.3, 4e-4])
    found = nag.minimize(on_host(x, x @ truth), np.zeros(4), prox=prox.nonnegative()).params
    assert_allclose(found, truth, rtol=1e-4)


def _by_bisection(x, step):
    """JAX's derivative of this projection onto the simplex is wrong."""

    def halve(_, bounds):
        middle = (bounds[0] + bounds[1]) / 2
        too_low = jnp.maximum(x - middle, 0).sum() > 1
        return jnp.where(too_low, middle, bounds[0]), jnp.where(too_low, bounds[1], middle)

    return jnp.maximum(x - jax.lax.fori_loop(0, 60, halve, (x.max() - 1, x.max()))[1], 0)


def _by_callback(x, step):
    return jax.pure_callback(lambda x: np.maximum(x, 0), jax.typeof(x), x)


@pytest.mark.parametrize(
    ("apply", "ours"), [(_by_bisection, prox.simplex()), (_by_callback, prox.nonnegative())]
)
def test_an_operator_without_a_derivative(apply, ours):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        data = rng.normal(size=(30, 6)), rng.normal(size=30)
        found, expected = (
            nag.minimize(squares, np.zeros(6), *data, prox=p).params
            for p in (prox.custom(apply), ours)
        )
        assert_allclose(found, expected, atol=1e-5)


def test_products_are_at_full_precision():
    def loss(w):
        return jnp.sum((jnp.ones((3, 2)) @ w - 1) ** 2)

    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(lambda w: nag.minimize(loss, w, throw=False)).lower(START).as_text()
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products
    assert all("HIGHEST, HIGHEST" in product for product in products)


def test_many_leaves_compile_to_few_more_operations():
    def operations(leaves, operator):
        start = {str(i): np.zeros(200 // leaves) for i in range(leaves)}

        def loss(p):
            return jnp.sum((jnp.concatenate(list(p.values())) - jnp.arange(200)) ** 2)

        solve = jax.jit(lambda p: nag.minimize(loss, p, prox=operator(start), throw=False).params)
        return solve.lower(start).compile().as_text().count(" fusion(")

    one = operations(1, lambda _: prox.l1(0.1))
    # Each leaf is packed and unpacked once, outside the loop.
    assert operations(100, lambda _: prox.l1(0.1)) < one + 300
    assert operations(100, lambda p: prox.by_leaf({k: prox.l1(int(k)) for k in p})) < one + 500


def test_export():
    def solve(y, **options):
        return nag.minimize(lambda w: jnp.sum((w - y) ** 2), START, **options).params

    exported = jax.export.export(jax.jit(lambda y: solve(y, throw=False)))(2.0)
    assert_allclose(exported.call(2.0), 2, rtol=1e-7)
    with pytest.raises(NotImplementedError, match="`throw=False`"):
        jax.export.export(jax.jit(solve))(2.0)
