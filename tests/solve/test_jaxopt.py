"""Each row of the manual's table for jaxopt's users, against jaxopt."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.support import ROOT

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

MANUAL = (ROOT / "docs" / "solving.md").read_text().split("## Moving from jaxopt")[1]
ROWS = re.findall(r"^\| `(.*\.run\(.*)` \| `(.*)` \|$", MANUAL, re.MULTILINE)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 6)), RNG.normal(size=40)


def fun(w, x=X, y=Y):
    return jnp.mean((x @ jnp.concatenate(w) - y) ** 2)


def shrink(w, lam, scaling):
    return tuple(jnp.maximum(leaf - scaling * lam, 0) for leaf in w)


def on_one_vector(w, x=X, y=Y):
    return fun([w], x, y)


def test_the_table_is_all_here():
    assert len(ROWS) == len(re.findall(r"^\| `", MANUAL, re.MULTILINE)) > 0


@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[row[1] for row in ROWS])
def test_row(theirs, ours, x64):
    """Two leaves show whether an operator spans the tree. jaxopt's simplex takes only an array."""
    exact = {"tol": 1e-12, "maxiter": 5000}
    solvers = ("ProximalGradient", "ProjectedGradient", "GradientDescent")
    names = {name: functools.partial(getattr(jaxopt, name), **exact) for name in solvers}
    names |= vars(jaxopt.prox) | vars(jaxopt.projection) | {"partial": functools.partial}
    names |= {"minimize": nag.minimize, "prox": nag.prox, "fista": nag.fista, "x": X, "y": Y}
    names |= {"lam": 0.1, "gamma": 2.0, "s": 0.2, "mine": shrink}
    names |= {"h": lambda w, lam: lam * sum(map(jnp.sum, w)), "jax": jax, "optax": optax}
    names |= {"lo": (-0.05, np.array([0, 0, 0.1])), "hi": (0.02, np.array([0.1, 0.2, 0.3]))}
    if "simplex" in theirs:
        names |= {"fun": on_one_vector, "w": jnp.zeros(6)}
    else:
        names |= {"fun": fun, "w": (jnp.zeros(3), jnp.zeros(3))}
    expected, found = (ravel_pytree(eval(code, names).params)[0] for code in (theirs, ours))
    assert_allclose(found, expected, atol=1e-7)
    assert np.abs(expected).max() > 0.01


def test_a_custom_penalty_needs_its_value_and_a_projection_does_not(eps):
    start = (np.zeros(3), np.zeros(3))
    with pytest.raises(ValueError, match="given no `value`"):
        nag.minimize(fun, start, prox=nag.prox.custom(lambda w, step: shrink(w, 0.1, step)))
    projection = nag.prox.custom(lambda w, step: shrink(w, 0.0, 1.0))
    found, expected = (
        nag.minimize(fun, start, prox=p) for p in (projection, nag.prox.nonnegative())
    )
    assert_allclose(found.params, expected.params, atol=10 * eps)
    assert_allclose(found.value, expected.value, rtol=10 * eps)


def test_a_tuple_of_bounds_for_a_tuple_of_leaves_is_refused(eps):
    for leaf in (np.zeros(2), np.zeros(3)):
        for bounds in [(0.0, 1.0), (leaf, leaf + 1), (0.0, leaf)]:
            with pytest.raises(ValueError, match=r"`prox\.by_leaf`"):
                nag.minimize(lambda w: 0.0, (leaf, leaf), prox=nag.prox.box(bounds, 5.0))
