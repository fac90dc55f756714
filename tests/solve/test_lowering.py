"""Everything lowers for CUDA and for a TPU, which takes no device.

It is in this folder since the tests here leave the precision of products to the package.
"""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

import nesterov_optax as nag
from nesterov_optax import prox
from tests.methods import METHODS, each
from tests.problems import PENALTIES, STRUCTURED
from tests.support import stepper

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 3)).astype("f"), RNG.normal(size=20).astype("f")


def lowered(function, *args, platforms=("cuda", "tpu")):
    program = jax.jit(function).trace(*args).lower(lowering_platforms=platforms).as_text()
    assert not re.search("lapack_|cuhybrid", program), "it would factorize on the host"
    return program


def products_are_exact(program):
    return ["HIGHEST, HIGHEST" in line for line in re.findall(r"stablehlo.dot_general.*", program)]


def has_64_bits(program):
    return re.search(r"[<x][fi]64>", re.sub(r"array<i64|dense<.*> : tensor<\S*xi64>", "", program))


def squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


@each(METHODS)
def test_a_transformation_and_its_derivative(method):
    optimizer = method.build()

    def moved(params):
        return stepper(optimizer)(params, optimizer.init(params))[0]["w"].sum()

    params = {"w": jnp.ones((4, 3)), "b": jnp.ones(3)}
    lowered(lambda params: jax.jvp(moved, (params,), (params,)), params)


@pytest.mark.parametrize("draw", [*PENALTIES[1:], *STRUCTURED])
def test_an_operator_and_its_derivative(draw):
    operator, point, *_ = draw(np.random.default_rng(0), 1.0, 1.0)
    applied = jax.value_and_grad(lambda x, operator: operator.apply(x, 0.5).sum(), 0)
    assert all(products_are_exact(lowered(applied, point, operator)))


def test_equations_that_are_traced():
    nearest = jax.value_and_grad(lambda x: prox.affine(x.T, 1.0).apply(Y, 1.0).sum())
    assert all(products_are_exact(lowered(nearest, X)))


def minimize(y, x=X, throw=False, **options):
    start = np.zeros(x.shape[1])
    return nag.minimize(squares, start, x, y, dtype=jnp.float32, throw=throw, **options).params


def path(y, x=X):
    start, strengths = np.zeros(x.shape[1]), np.array([0.1, 0.01])
    options = {"prox": prox.l1(1.0), "strengths": strengths, "dtype": jnp.float32, "throw": False}
    return nag.path(squares, start, x, y, **options).params


WIDE = RNG.normal(size=(20, 3000)).astype("f")
FITS = {
    "dense": minimize,
    "dense_with_prox": lambda y: minimize(y, prox=prox.l1(0.1)),
    "iterative": lambda y: minimize(y, WIDE, prox=prox.l2_ball(1.0)),
    "terms": lambda y: minimize(y, terms=[(lambda w: X @ w, prox.l1(0.1))]),
    "path_with_working_set": lambda y: path(y, WIDE),
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS.keys())
def test_a_fit_and_its_derivative_have_exact_products_and_no_float64(fit):
    program = lowered(jax.value_and_grad(lambda y: fit(y).sum()), Y)
    assert set(products_are_exact(program)) == {True}
    assert not has_64_bits(program)


def test_an_export_for_several_platforms_runs_in_float64():
    def fit(y):
        return nag.minimize(squares, np.zeros(3), X, jnp.sin(y), throw=False).params + 1

    exported = jax.export.export(jax.jit(fit), platforms=("cpu", "cuda"))(Y)
    np.testing.assert_allclose(exported.call(Y), np.linalg.lstsq(X, np.sin(Y))[0] + 1, rtol=1e-5)


def test_a_sparse_fit():
    lowered(lambda y: minimize(y, scipy.sparse.csr_array(X)), Y)


@pytest.fixture
def callbacks(monkeypatch):
    """Their shardings. A host callback lowers only with its device present, so this stands in."""
    shardings = []

    def emit(context, *_, sharding=None, **__):
        shardings.append(sharding)
        return [mlir.ir_constant(np.True_)], None, None

    monkeypatch.setattr(mlir, "emit_python_callback", emit)
    monkeypatch.setattr("jax._src.callback.emit_python_callback", emit)
    return shardings


def test_the_default_precision_and_the_inverse_hessian(callbacks):
    def errors(y):
        result = nag.minimize(squares, np.zeros(3), X, y)
        return nag.inverse_hessian(squares, result.params, X, y)

    assert set(products_are_exact(lowered(errors, Y, platforms=("cuda",)))) == {True}


def test_on_several_tpus_one_device_reports_a_failure(callbacks):
    rows = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], "rows"), PartitionSpec("rows"))
    lowered(lambda y: minimize(y, throw=True), jax.device_put(Y, rows), platforms=("tpu",))
    assert callbacks and None not in callbacks
