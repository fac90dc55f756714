"""The diagnostics against the optimizers that they describe, and against dense solvers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.support import half_square, import_nnx, run

methods = pytest.mark.parametrize("method", ["sgd", "heavy_ball", "nesterov"])


def errors(method, rate, momentum, curvatures, steps):
    optimizer = nag.sgd(rate) if method == "sgd" else getattr(nag, method)(rate, momentum)
    path = nag.trajectory(
        optimizer, lambda x: curvatures @ x**2 / 2, 1 + 0 * curvatures, steps=steps
    )
    return jnp.abs(path.params).max(axis=1)


@methods
@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
def test_just_below_the_limit_converges_and_just_above_diverges(method, momentum, x64):
    limit = nag.max_stable_learning_rate(50, momentum, method)
    final = jax.vmap(lambda rate: errors(method, rate, momentum, np.array([50.0]), 3000)[-1])
    below, above = final(limit * np.array([0.999, 1.001]))
    assert below < 0.01
    assert above > 100


@methods
def test_the_optimal_pair_beats_its_neighbours(method, x64):
    rate, momentum = nag.optimal_hyperparameters(2, 200, method)
    factors = np.array([(1, 1), (1.05, 1), (0.9, 1), (1, 1.1), (1, 0.95)])
    factors = factors[:3] if method == "sgd" else factors
    final = jax.vmap(lambda r, m: errors(method, r, m, np.array([2.0, 30, 200]), 1500)[-1])
    finals = final(*(factors * [rate, momentum]).T)
    assert np.nanargmin(finals) == 0
    contraction = {"sgd": 99 / 101, "heavy_ball": 9 / 11, "nesterov": 1 - 2 / np.sqrt(301)}[method]
    assert_allclose(finals[0] ** (1 / 1500), contraction, rtol=0.01)


@pytest.mark.parametrize("factory", [nag.heavy_ball, nag.nesterov])
def test_the_effective_rate_is_the_speed_on_a_slope(factory, x64):
    path = nag.trajectory(factory(0.1, 0.8), lambda x: -x, 0, steps=200).params
    assert_allclose(path[-1] - path[-2], nag.effective_learning_rate(0.1, 0.8))


def test_sharpness_of_a_flax_model_agrees_with_a_dense_solver():
    model = linen.Sequential([linen.Dense(8), jnp.tanh, linen.Dense(3)])
    x = jax.random.normal(jax.random.key(0), (20, 5))
    params = model.init(jax.random.key(1), x)

    def loss(params, x):
        return jnp.mean((model.apply(params, x) - x[:, :3]) ** 2)

    flat, unravel = ravel_pytree(params)
    expected = np.linalg.eigvalsh(jax.jit(jax.hessian(lambda w: loss(unravel(w), x)))(flat))[-1]
    assert_allclose(nag.sharpness(loss, params, x), expected, rtol=1e-4)


def quadratic(x, curvatures):
    return jnp.sum(curvatures * jnp.abs(x) ** 2) / 2


@pytest.mark.parametrize("size", [2, 17, 100_000])
def test_sharpness_is_the_largest_eigenvalue_whatever_the_signs(size, optimized):
    measure = jax.jit(lambda curvatures: nag.sharpness(quadratic, jnp.ones(size), curvatures))
    for rest, top in [((-50, 0), 2), ((-9, -4), -3), ((0, 0), 0), ((3, 3), 3), ((0, 1e-12), 2e-12)]:
        assert_allclose(measure(np.r_[np.linspace(*rest, size - 1), top]), top, rtol=1e-3)


def test_sharpness_of_scalars_and_complex_leaves():
    assert_allclose(nag.sharpness(lambda x: x**3, 2), 12)
    assert_allclose(nag.sharpness(lambda p: p["z"].real ** 2 + 3 * p["z"].imag ** 2, {"z": 1j}), 6)


def test_trajectory_has_the_textbooks_rows():
    path = nag.trajectory(nag.nesterov(0.1), lambda p, c: c * p["x"] ** 2, {"x": 1}, 0.5, steps=2)
    assert_allclose(path.params["x"], [1, 0.9, 0.729], rtol=1e-6)
    assert_allclose([path.lookahead["x"], path.gradient["x"]], [[1, 0.81, 0.5751]] * 2, rtol=1e-6)
    assert_allclose(path.value, path.params["x"] ** 2 / 2)
    assert nag.trajectory(nag.sgd(0.1), half_square, 1.0, steps=0).value.tolist() == [0.5]


def test_trajectory_takes_any_optimizer():
    start = jnp.array([1.0, -2.0])
    for optimizer in (optax.adam(0.1), optax.MultiSteps(optax.sgd(0.1), 2)):
        expected = [start] + [params for params, _ in run(optimizer, start, 4)]
        assert_allclose(
            nag.trajectory(optimizer, half_square, start, steps=4).params, expected, rtol=1e-5
        )
    for optimizer in (optax.lbfgs(), nag.auto_fista(), nag.accelerate(optax.polyak_sgd())):
        assert nag.trajectory(optimizer, half_square, start, steps=15).value[-1] < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nag.max_stable_learning_rate(0), "`curvature` must be finite and above 0"),
        (lambda: nag.max_stable_learning_rate(1, method="adam"), "`method` must be one of"),
        (lambda: nag.optimal_hyperparameters(1, 2, "adam"), "`method` must be one of"),
        (lambda: nag.optimal_hyperparameters(2, 1), "must not exceed `max_curvature`"),
        (lambda: nag.effective_learning_rate(0.1, 1), "`momentum` must be in"),
        (lambda: nag.sharpness(lambda x: x, jnp.ones(2)), "real scalar"),
        (lambda: nag.trajectory(nag.sgd(0.1), half_square, 1.0, steps=-1), "at least 0"),
        (
            lambda: nag.trajectory(nag.sgd(0.1), half_square, jnp.ones(10**6), steps=10**8),
            "GiB of memory",
        ),
        (
            lambda: nag.trajectory(
                optax.chain(nag.nesterov(0.1), optax.scale(2.0)), half_square, 1.0, steps=1
            ),
            "after ours in a chain",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_sharpness_reads_what_the_function_closes_over():
    curvature = np.zeros(2)

    def fun(x):
        return curvature @ x**2 / 2

    for value in (1.0, 3.0):
        curvature[0] = value
        assert nag.sharpness(fun, np.zeros(2)) == pytest.approx(value)


def test_sharpness_of_an_equinox_model(eps):
    """A linear model's Hessian is the Gram matrix of its inputs and a column of ones."""
    layers = [eqx.nn.MLP(3, 1, 1, 0, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)]
    x = np.random.default_rng(0).normal(size=(20, 3))
    found = nag.sharpness(
        lambda model, x: jnp.sum(jax.vmap(model)(x) ** 2) / 2, eqx.nn.Sequential(layers), x
    )
    assert_allclose(found, np.linalg.norm(np.c_[x, np.ones(20)], 2) ** 2, rtol=100 * eps)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_sharpness_of_an_nnx_model_is_over_its_params(mode):
    nnx = import_nnx()
    rngs, x = nnx.Rngs(0), jax.random.normal(jax.random.key(0), (20, 3)) + 1
    layers = nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    getattr(model, mode)()
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    point, unravel = ravel_pytree(weights)

    def loss(model):
        return jnp.mean(model(x) ** 2)

    hessian = jax.hessian(lambda w: loss(nnx.merge(graph, unravel(w), rest, copy=True)))(point)
    assert_allclose(nag.sharpness(loss, model), np.linalg.eigvalsh(hessian)[-1], rtol=1e-4)
    assert not layers[1].mean[...].any()


L1 = nag.prox.l1(0.5)
PENALIZED = {
    "fista": nag.fista(0.5, prox=L1),
    "auto_fista": nag.auto_fista(prox=L1),
    "wrapped": optax.apply_if_finite(optax.chain(optax.clip(9.0), nag.nesterov(0.3, prox=L1)), 1),
    "multi_steps": optax.chain(optax.MultiSteps(nag.fista(0.5, prox=L1), 2)),
    "injected": optax.inject_hyperparams(lambda s: nag.fista(0.5, prox=nag.prox.l1(s)))(
        optax.linear_schedule(0.5, 0.5, 2)
    ),
    "groups": optax.partition(
        {0: nag.fista(0.5, prox=L1), 1: nag.sgd(0.5, prox=L1)}, {"a": 0, "b": 1}
    ),
}


@pytest.mark.parametrize("optimizer", PENALIZED.values(), ids=PENALIZED.keys())
def test_a_trajectorys_value_includes_the_penalty(optimizer, eps):
    def fun(p):
        return ((p["a"] - 3) ** 2 + (p["b"] + 0.2) ** 2) / 2

    run = nag.trajectory(optimizer, fun, {"a": 1.0, "b": 2.0}, steps=100)
    penalties = 0.5 * (abs(run.params["a"]) + abs(run.params["b"]))
    assert_allclose(run.value, fun(run.params) + penalties, rtol=10 * eps)
    assert_allclose(run.value[-1], 0.125 + 0.02 + 1.25, rtol=1e-5)  # at (2.5, 0)


@pytest.mark.parametrize("convention", ["gradient", "displacement"])
@pytest.mark.parametrize(("method", "looks_ahead"), [(nag.nesterov, 1), (nag.heavy_ball, 0)])
def test_a_starting_velocity_is_the_textbooks(method, looks_ahead, convention, x64):
    theta, v = np.array([1.0, -2]), np.array([-0.5, 0.25])
    optimizer = optax.chain(optax.clip(100.0), method(0.1, 0.8, convention=convention))
    run = nag.trajectory(
        optimizer, lambda p: jnp.sum(p["w"] ** 4) / 4, {"w": theta}, steps=3, velocity={"w": v}
    )
    for found, ahead in zip(run.params["w"], run.lookahead["w"], strict=True):
        assert_allclose([found, ahead], [theta, theta + 0.8 * v], rtol=1e-13)
        v = 0.8 * v - 0.1 * (theta + looks_ahead * 0.8 * v) ** 3
        theta = theta + v


@pytest.mark.parametrize("optimizer", [nag.sgd(0.1), optax.adam(0.1), nag.nesterov(0.0)])
def test_a_velocity_needs_a_method_that_can_hold_it(optimizer):
    with pytest.raises(ValueError, match="`velocity` needs"):
        nag.trajectory(optimizer, jnp.square, 1.0, steps=1, velocity=0.5)
