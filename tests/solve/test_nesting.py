"""Float64 inside, under JAX's transformations, for a caller that has only float32."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import nesterov_optax as nag
from nesterov_optax import prox

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a dtype that is truncated

TABLE = np.c_[np.ones(60), 1.7e9 + np.arange(60)]
LINE = 20 + 2 * np.arange(60.0)
SCALES = np.array([1.0, 3.0])


def misfit(w, x, scale):
    return jnp.mean((x @ w - scale * LINE) ** 2)


def squared_slope(scale, table=TABLE):
    """4·scale², which float32 could not find."""
    return nag.minimize(misfit, jnp.zeros(2), table, scale, throw=False).params[1] ** 2


def twice_in_a_scan(scale):
    return jax.lax.scan(lambda s, _: (squared_slope(s) / 4, None), scale, length=2)[0]


def in_a_branch(scale):
    return jax.lax.cond(scale > 2, squared_slope, jnp.negative, scale)


NESTINGS = {
    "grad": (jax.grad(squared_slope), 3.0, 24),
    "hessian": (jax.hessian(squared_slope), 3.0, 8),
    "jit(jacrev(jacfwd))": (jax.jit(jax.jacrev(jax.jacfwd(squared_slope))), 3.0, 8),
    "grad(vmap)": (jax.grad(lambda s: jax.vmap(squared_slope)(s).sum()), SCALES, [8, 24]),
    "vmap(jit(value_and_grad))": (
        jax.vmap(jax.jit(jax.value_and_grad(squared_slope))),
        SCALES,
        [[4, 36], [8, 24]],
    ),
    "grad(scan)": (jax.grad(twice_in_a_scan), 2.0, 32),
    "vmap(grad(checkpoint(cond)))": (
        jax.vmap(jax.grad(jax.checkpoint(in_a_branch))),
        SCALES,
        [-1, 24],
    ),
    "sparse": (jax.jit(jax.grad(lambda s: squared_slope(s, sparse.csr_array(TABLE)))), 3.0, 24),
}


@pytest.mark.parametrize(("function", "at", "expected"), NESTINGS.values(), ids=NESTINGS.keys())
def test_nestings(function, at, expected):
    found = function(at)
    assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype("float32")}
    assert_allclose(found, expected, rtol=1e-5)


def test_an_exported_derivative():
    exported = jax.export.export(jax.jit(jax.value_and_grad(squared_slope)))(3.0)
    assert_allclose(exported.call(3.0), [36, 24], rtol=1e-5)


def test_a_solve_inside_an_objective():
    years = TABLE - [0, 1.7e9 - 1960]
    found = nag.minimize(lambda scale: (squared_slope(scale, years) - 36) ** 2, 2.0).params
    assert_allclose(found, 3, rtol=1e-6)


def test_complex_terms_under_jit_and_grad():
    def shrunk(strength):
        terms = [(lambda z: 2 * z, prox.l1(strength))]
        fit = nag.minimize(lambda z: jnp.abs(z - (3 + 4j)) ** 2 / 2, 0j, terms=terms)
        return jnp.abs(fit.params), fit.multipliers[0]

    (length, multiplier), slope = jax.jit(jax.value_and_grad(shrunk, has_aux=True))(0.5)
    assert multiplier.dtype == np.complex64
    assert_allclose([length, abs(multiplier), slope], [4, 0.5, -2], rtol=1e-3)
