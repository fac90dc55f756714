"""Total variation inside the box [0, 1], for `minimize` and for pyproximal's primal-dual solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pylops
import pyproximal
from pyproximal.optimization.primaldual import PrimalDual
from scipy import ndimage
from sklearn.datasets import load_sample_image

import nesterov_optax as nag

SIDE = 128
SHAPE, PIXELS = (SIDE, SIDE), SIDE**2
KERNEL = np.array([1, 4, 6, 4, 1]) / 16  # along each axis: about a Gaussian one pixel wide


class Steps(NamedTuple):
    """The primal step is 1/(1/first + decay·n), as in Chambolle and Pock's accelerated method."""

    first: float
    decay: float


def differences(image: Any) -> jax.Array:
    down = jnp.diff(image, axis=0, append=image[-1:])
    return jnp.stack([down, jnp.diff(image, axis=1, append=image[:, -1:])])


def blur(image: Any) -> jax.Array:
    for _ in range(2):
        padded = jnp.pad(image, ((2, 2), (0, 0)))
        image = sum(weight * padded[i : i + SIDE] for i, weight in enumerate(KERNEL)).T
    return image


# The peer gets operators that write in place, as those of pylops copy more and are slower.
def flat_differences(flat: np.ndarray) -> np.ndarray:
    result = np.zeros((2, PIXELS))
    np.subtract(flat[SIDE:], flat[:-SIDE], out=result[0, :-SIDE])
    np.subtract(flat[1:], flat[:-1], out=result[1, :-1])
    result[1, SIDE - 1 :: SIDE] = 0
    return result.ravel()


def flat_differences_transposed(flat: np.ndarray) -> np.ndarray:
    """Only for multipliers that are 0 on the last row and column, as the iterates are."""
    down, across = flat.reshape(2, PIXELS)
    result = -down - across
    result[SIDE:] += down[:-SIDE]
    result[1:] += across[:-1]
    return result


def flat_blur(flat: np.ndarray) -> np.ndarray:
    """It is its own transpose."""
    image = ndimage.correlate1d(flat.reshape(SHAPE), KERNEL, 0, mode="constant")
    return ndimage.correlate1d(image, KERNEL, 1, mode="constant").ravel()


class MisfitInBox(pyproximal.ProxOperator):
    """‖x − observed‖²/2 on [0, 1]. As one operator, it needs no multipliers of its own."""

    def __init__(self, observed: np.ndarray) -> None:
        super().__init__()
        self.observed = observed

    def __call__(self, x: np.ndarray) -> float:
        return np.sum((x - self.observed) ** 2) / 2

    def prox(self, x: np.ndarray, tau: float) -> np.ndarray:
        return np.clip((x + tau * self.observed) / (1 + tau), 0, 1)


class Restoration(NamedTuple):
    observed: np.ndarray
    strength: float
    blurred: bool

    def objective(self, image: np.ndarray) -> float:
        flat = image.ravel()
        misfit = (flat_blur(flat) if self.blurred else flat) - self.observed.ravel()
        variation = np.sqrt(np.sum(flat_differences(flat).reshape(2, -1) ** 2, axis=0)).sum()
        return np.sum(misfit**2) / 2 + self.strength * variation

    def minimize(self, tol: float | None) -> nag.Result:
        def misfit(image: Any, observed: Any) -> jax.Array:
            return jnp.sum(((blur(image) if self.blurred else image) - observed) ** 2) / 2

        terms = [(differences, nag.prox.group_l2(self.strength, axis=0))]
        settings = {"prox": nag.prox.box(0, 1), "terms": terms, "tol": tol, "throw": False}
        return nag.minimize(misfit, self.observed, self.observed, **settings)

    def grid(self) -> list[Steps]:
        constant = [Steps(first, 0) for first in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)]
        decays = (0.003, 0.005, 0.007, 0.01) if self.blurred else (0.3, 0.45, 0.6, 0.8)
        return constant + [Steps(first, decay) for first in (1, 3, 5, 10, 30) for decay in decays]

    def primal_dual(
        self, steps: Steps, iterations: int, callback: Callable[..., None] | None = None
    ) -> np.ndarray:
        observed = self.observed.ravel()
        primal, dual = MisfitInBox(observed), pyproximal.L21(2, self.strength)
        pair = (flat_differences, flat_differences_transposed)
        operator, squared_norm = pylops.FunctionOperator(*pair, 2 * PIXELS, PIXELS), 8
        if self.blurred:
            parts = [dual, pyproximal.L2(b=observed)]
            primal, dual = pyproximal.Box(0, 1), pyproximal.VStack(parts, nn=[2 * PIXELS, PIXELS])
            blurring = pylops.FunctionOperator(flat_blur, flat_blur, PIXELS, PIXELS)
            # The norm stays √8: the blur removes the frequencies at which differences are large.
            operator = pylops.VStack([operator, blurring])
        tau = 1 / (1 / steps.first + steps.decay * np.arange(iterations))
        start, mu = np.clip(observed, 0, 1), 1 / (squared_norm * tau)
        return PrimalDual(
            primal, dual, operator, start, tau, mu, niter=iterations, callback=callback
        )


def restoration(blurred: bool) -> Restoration:
    """Part of scikit-learn's china.jpg, by danielbuechele (CC BY 2.0), in grey and with noise."""
    clean = load_sample_image("china.jpg")[100 : 100 + SIDE, 200 : 200 + SIDE].mean(axis=2) / 255
    noise = np.random.default_rng(0).normal(size=SHAPE)
    if blurred:
        return Restoration(flat_blur(clean).reshape(SHAPE) + 0.02 * noise, 0.005, blurred)
    return Restoration(clean + 0.1 * noise, 0.1, blurred)
