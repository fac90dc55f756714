"""The operators against cvxpy: alone, and inside `minimize` on raw columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.prox import references
from tests.prox.references import PAIRS, SIZE, least_squares, raw_regression, squares

# We ask cvxpy for more digits than it can always certify.
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

# Independent problems share a solve, since compiling takes most of the time.
FAMILIES = {
    "separable": "pinball nonnegative_l1",
    "polyhedral": "sorted_l1 total_variation monotone capped_simplex affine",
    "curved": "sparse_group positive_semidefinite",
}


@pytest.mark.parametrize("make", PAIRS, ids=lambda make: make.__name__)
def test_alone(make, x64):
    apply = jax.jit(lambda operator, z: operator.apply(z, 1.0))
    for seed in range(3):
        rng = np.random.default_rng(seed)
        typical, z = rng.normal(size=(2, SIZE))
        pair = make(rng, 0.5, typical)
        found = apply(pair.operator, z.reshape(pair.shape))
        assert_allclose(found.ravel(), least_squares(pair, np.eye(SIZE), z), atol=1e-5)


def all_squares(params, data):
    return sum(squares(w, x, y) for w, (x, y) in zip(params, data, strict=True))


@pytest.mark.parametrize("names", FAMILIES.values(), ids=FAMILIES.keys())
def test_on_raw_columns(names, eps):
    dtype = "float32" if eps > 1e-10 else "float64"
    for seed in range(6):
        problems = [raw_regression(seed, getattr(references, name)) for name in names.split()]
        start = [np.zeros(pair.shape, dtype) for pair, _, _ in problems]
        data = [(x.astype(dtype), y.astype(dtype)) for _, x, y in problems]
        operator = nag.prox.by_leaf([pair.operator for pair, _, _ in problems])
        result = nag.minimize(all_squares, start, data, prox=operator)
        for found, (pair, x, y) in zip(result.params, problems, strict=True):
            # Each entry counts by its effect on the fit, so that a large one hides no other.
            expected, lengths = least_squares(pair, x, y), np.linalg.norm(x, axis=0)
            error = np.linalg.norm((found.ravel() - expected) * lengths)
            allowed = 1e-3 if dtype == "float32" else 5e-5
            assert error < allowed * np.linalg.norm(expected * lengths), (seed, pair.operator)
