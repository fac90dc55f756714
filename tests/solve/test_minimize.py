"""`minimize` against scikit-learn and scipy, under JAX's transformations, and on bad input."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model, preprocessing

import nesterov_optax as nag
from nesterov_optax import Status, prox
from nesterov_optax._core.tracing import enable_x64
from tests.support import counting_compilations

X, Y = map(preprocessing.scale, datasets.load_diabetes(return_X_y=True))
START = np.zeros(10)
EXACT = {"fit_intercept": False, "tol": 1e-14, "max_iter": 10**6}


def mean_squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def assert_same_solution(found, expected, atol):
    assert_allclose(found, expected, atol=atol)
    assert_array_equal(np.asarray(found) == 0, expected == 0)
    assert (expected == 0).any()


@pytest.mark.parametrize(
    "method", [nag.auto_fista, partial(nag.fista, 0.24), partial(nag.pogm, 0.24)]
)
@pytest.mark.parametrize("atol", [1e-5, 1e-11])
def test_lasso_and_elastic_net(method, atol):
    with enable_x64(atol < 1e-7):
        for operator, peer in [
            (prox.l1(0.02), linear_model.Lasso(0.02, **EXACT)),
            (prox.elastic_net(0.03, 0.07), linear_model.ElasticNet(0.1, l1_ratio=0.3, **EXACT)),
        ]:
            result = nag.minimize(mean_squares, START, X, Y, prox=operator, method=method)
            assert_same_solution(result.params, peer.fit(X, Y).coef_, atol)
            total = mean_squares(peer.coef_, X, Y) + operator.value(peer.coef_)
            assert_allclose(result.value, total, rtol=atol)


def test_sparse_logistic_regression_with_a_free_intercept():
    x, labels = datasets.load_breast_cancer(return_X_y=True)
    x = preprocessing.scale(x)
    peer = linear_model.LogisticRegression(
        C=0.02, l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5, random_state=0
    )
    if peer.get_params().get("penalty") == "l2":  # before scikit-learn 1.8, it ignores `l1_ratio`
        peer.set_params(penalty="elasticnet")
    peer.fit(x, labels)

    def loss(model):
        return jnp.sum(jax.nn.softplus((1 - 2 * labels) * (x @ model["w"] + model["b"])))

    operator = prox.by_leaf({"w": prox.l1(1 / 0.02), "b": None})
    model = nag.minimize(loss, {"w": np.zeros(30), "b": 0}, prox=operator).params
    assert_same_solution(model["w"], peer.coef_[0], atol=1e-4)
    assert_allclose(model["b"], peer.intercept_[0], atol=1e-4)


def test_nonnegative_least_squares_from_an_infeasible_start():
    result = nag.minimize(mean_squares, START - 1, X, Y, prox=prox.nonnegative())
    assert_same_solution(result.params, scipy.optimize.nnls(X, Y)[0], atol=1e-5)


def test_a_lasso_path_is_one_silent_vmap(capfd):
    strengths = np.logspace(0, -3, 10)
    path = jax.vmap(lambda s: nag.minimize(mean_squares, START, X, Y, prox=prox.l1(s)))(strengths)
    expected = [linear_model.Lasso(s, **EXACT).fit(X, Y).coef_ for s in strengths]
    assert_same_solution(path.params, np.array(expected), atol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_new_numbers_do_not_compile_again():
    def solve(number):
        fun, method = partial(mean_squares, y=number * Y), partial(nag.fista, 0.1 * number)
        options = {"prox": prox.l1(0.01 * number), "tol": 1e-5 * number, "max_steps": 999 * number}
        return nag.minimize(fun, START, X, method=method, **options).params

    with counting_compilations() as first:
        once = solve(1)
    with counting_compilations() as second:
        twice = solve(2)
    assert first
    assert not second
    assert_allclose(twice, 2 * np.asarray(once), atol=1e-3)


def test_aux_and_arguments_that_are_not_arrays():
    def fun(x, count, name, options):
        errors = x[:count] - options[name]
        return errors @ errors, {"errors": errors, "count": count}

    result = nag.minimize(fun, jnp.zeros(3, jnp.bfloat16), 2, "a", {"a": 0.3}, has_aux=True)
    assert_allclose(result.params, [0.3, 0.3, 0], rtol=1e-6)
    assert_allclose(result.aux["errors"], 0, atol=1e-6)
    assert result.aux["count"] == 2


def test_strict_dtype_promotion():
    with jax.numpy_dtype_promotion("strict"):
        fun = lambda z: jnp.sum(jnp.abs(z["z"] - 3j) ** 2) / 2 + (z["x"] - 3) ** 2 / 2  # noqa: E731
        result = nag.minimize(fun, {"z": 1 + 0j, "x": 0}, prox=prox.l1(1))
    assert_allclose([result.params["z"], result.params["x"]], [2j, 2], atol=1e-5)


def budgeted(max_steps, throw=True):
    return nag.minimize(mean_squares, START, X, Y, max_steps=max_steps, throw=throw)


def test_failure_under_transformations():
    with pytest.raises(jax.errors.JaxRuntimeError, match="MAX_STEPS after 3 steps"):
        jax.jit(lambda n: budgeted(n).params)(3).block_until_ready()
    with pytest.raises(Exception, match=r"in 1 of 2 batch elements, first in \[1\]"):
        jax.block_until_ready(jax.vmap(budgeted)(jnp.array([999, 3])))
    quiet = jax.jit(jax.vmap(partial(budgeted, throw=False)))
    assert quiet(jnp.array([999, 3])).status.tolist() == [Status.CONVERGED, Status.MAX_STEPS]
    assert "callback" not in quiet.lower(jnp.array([999, 3])).as_text()
    assert "callback" in jax.jit(budgeted).lower(3).as_text()


def test_the_error_survives_a_trip_between_processes():
    with pytest.raises(nag.ConvergenceError) as raised:
        budgeted(3)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.result.steps) == (str(raised.value), 3)


def test_progress_shows_one_finished_bar_for_each_run(capsys):
    def solve(strength):
        return nag.minimize(mean_squares, START, X, Y, prox=prox.l1(strength), progress=True).steps

    for run in (lambda: solve(0.1), lambda: jax.vmap(solve)(jnp.array([0.1, 1e-4]))):
        steps = int(run().max())
        jax.effects_barrier()
        shown = capsys.readouterr().err
        assert f" {steps}/{steps} " in shown
        assert shown.count("\n") == 1


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (lambda x: x, {}, r"real scalar, got float32 of shape \(2,\)"),
        (lambda x: x.sum() * 1j, {}, "real scalar, got complex64"),
        (lambda x: None, {}, "real scalar, got a NoneType"),
        (lambda x: (x.sum(), x), {}, "`has_aux` is False"),
        (jnp.sum, {"has_aux": True}, "no pair"),
        (lambda x: jnp.log(x).sum(), {}, "not finite at the start"),
        (lambda x: jnp.sqrt(x).sum(), {}, "not finite at the start"),
        (jnp.sum, {"prox": prox.l1}, "got the function l1"),
        (jnp.sum, {"prox": prox.by_leaf({"w": None})}, "must be a prefix"),
        (jnp.sum, {"method": nag.fista}, "functools.partial"),
        (jnp.sum, {"method": nag.fista(0.1)}, "functools.partial"),
        (jnp.sum, {"method": lambda prox: nag.nesterov(0.1)}, "`auto_fista`, `fista` or `pogm`"),
        (jnp.sum, {"method": partial(nag.fista, -1)}, "`learning_rate` must be finite and above"),
        (
            jnp.sum,
            {"method": partial(nag.auto_fista, prox=prox.l1(1))},
            "Pass `prox` to `minimize`",
        ),
        (jnp.sum, {"tol": -1}, "`tol` must be"),
        (jnp.sum, {"max_steps": 1.5}, "`max_steps` must be"),
    ],
)
def test_bad_input(fun, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nag.minimize(fun, np.zeros(2), **options)


def test_a_history_holds_each_check_and_changes_nothing():
    def bowl(w):
        return jnp.sum(jnp.cosh(jnp.cumsum(w) - 2))

    plain, logged = (nag.minimize(bowl, jnp.zeros(30), history=wanted) for wanted in (False, True))
    steps, evaluations, values, residuals = map(np.asarray, logged.history)
    assert plain.history is None and np.array_equal(plain.params, logged.params)
    assert_allclose(values[[0, -1]], [30 * np.cosh(2), 30], rtol=1e-6)
    assert (steps[0], steps[-1], residuals[-1]) == (0, plain.steps, plain.residual)
    assert len(steps) > 3 and np.all(np.diff(evaluations) > 0) and np.all(np.diff(values) < 1e-4)
