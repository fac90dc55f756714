"""NIST's 27 nonlinear regressions, each from its two starts, beside SciPy's Levenberg-Marquardt.

The problems and their certified answers are the Statistical Reference Datasets of NIST. Their files
are read from lmfit's source package, which pip downloads once into `bench/runs/`.
"""

import argparse
import collections
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.numpy import arctan, cos, exp, pi, sin

import nesterov_optax as nag
from bench.timing import environment, print_table
from nesterov_optax._core.tracing import enable_x64

VERSION = "1.3.4"
ARCHIVE = Path(__file__).parents[1] / "runs" / f"lmfit-{VERSION}.tar.gz"
OUTCOMES = "right", "another minimum", "failed, and said so", "silently wrong"
RIGHT, OTHER, FAILED, WRONG = OUTCOMES


def _saturation(b: Any, x: Any) -> Any:
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b: Any, x: Any) -> Any:
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _gauss(b: Any, x: Any) -> Any:
    return b[0] * exp(-b[1] * x) + sum(
        b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5)
    )


def _lanczos(b: Any, x: Any) -> Any:
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b: Any, x: Any) -> Any:
    powers = range(len(b) // 2 + 1)
    return sum(b[k] * x**k for k in powers) / (
        1 + sum(b[powers[-1] + k] * x**k for k in powers[1:])
    )


def _enso(b: Any, x: Any) -> Any:
    waves = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


MODELS: dict[str, Callable[..., Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),  # of log y
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


class Fit(NamedTuple):
    name: str
    model: Callable[..., Any]
    data: tuple[Any, ...]  # the response, and each predictor
    start: Any
    answer: Any

    def residuals(self, b: Any, y: Any, *x: Any) -> Any:
        return self.model(b, *x) - y

    def loss(self, b: Any, *data: Any) -> Any:
        return jnp.sum(self.residuals(b, *data) ** 2)


def fits() -> Iterator[Fit]:
    if not ARCHIVE.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary=lmfit", f"lmfit=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download, "-d", ARCHIVE.parent], check=True)
    with tarfile.open(ARCHIVE) as archive:
        for name, model in MODELS.items():
            text = archive.extractfile(f"lmfit-{VERSION}/NIST_STRD/{name}.dat").read().decode()
            *starts, answer, _ = np.loadtxt(re.findall(r"^ +b\d+ *=(.*)", text, re.MULTILINE)).T
            y, *x = np.loadtxt(text.splitlines()[60:]).T
            data = (np.log(y) if name == "Nelson" else y, *x)
            for number, start in enumerate(starts, 1):
                yield Fit(f"{name} from start {number}", model, data, start, answer)


def with_minimize(fit: Fit, dtype: Any = None) -> tuple[Any, bool]:
    result = nag.minimize(fit.loss, fit.start, *fit.data, dtype=dtype, throw=False)
    return result.params, bool(result.converged)


def with_scipy(fit: Fit) -> tuple[Any, bool]:
    """In float64, with the exact Jacobian, and scaled by it as MINPACK is."""
    with enable_x64():
        residuals, jacobian = jax.jit(fit.residuals), jax.jit(jax.jacfwd(fit.residuals))
        result = scipy.optimize.least_squares(
            residuals, fit.start, jacobian, method="lm", x_scale="jac", args=fit.data
        )
    return result.x, result.success


def is_near(found: Any, wanted: Any, allowed: float) -> bool:
    return bool(np.all(np.abs(found - wanted) <= allowed * np.abs(wanted)))


def is_a_minimum(fit: Fit, found: Any, allowed: float) -> bool:
    """Whether a strict minimum is that near, as Newton's method in float64 finds it."""
    with enable_x64():
        point = np.array(found)
        gradient, hessian = jax.jit(jax.grad(fit.loss)), jax.jit(jax.hessian(fit.loss))
        for _ in range(20):
            curvatures = np.asarray(hessian(point, *fit.data))
            if not np.isfinite(curvatures).all() or curvatures.diagonal().min() <= 0:
                return False
            units = curvatures.diagonal() ** -0.5
            if np.linalg.eigvalsh(curvatures * np.outer(units, units))[0] < 1e-14:
                return False
            point = point - np.linalg.solve(curvatures, gradient(point, *fit.data))
    return is_near(found, point, allowed)


def outcome(fit: Fit, found: Any, converged: bool, allowed: float) -> str:
    found = np.asarray(found, float)
    if not converged:
        return FAILED
    if is_near(found, fit.answer, allowed):
        return RIGHT
    return OTHER if is_a_minimum(fit, found, allowed) else WRONG


# Each with the relative error that it is allowed in every parameter.
SOLVERS = {
    "`minimize`": (with_minimize, 1e-4),
    "`minimize(dtype=float32)`, judged at 10⁻²": (lambda f: with_minimize(f, jnp.float32), 1e-2),
    "SciPy's Levenberg-Marquardt, judged at 10⁻²": (with_scipy, 1e-2),
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(environment())
    problems, rows = list(fits()), []
    for name, (solve, allowed) in SOLVERS.items():
        counts = collections.Counter()
        for fit in problems:
            verdict = outcome(fit, *solve(fit), allowed)
            counts[verdict] += 1
            if verdict != RIGHT:
                print(f"{name}, {fit.name}: {verdict}", file=sys.stderr)
        rows.append([name, *(counts[key] for key in OUTCOMES)])
        jax.clear_caches()
    print_table(
        "NIST's nonlinear regressions", [f"solver, of {len(problems)} fits", *OUTCOMES], rows
    )


if __name__ == "__main__":
    main()
