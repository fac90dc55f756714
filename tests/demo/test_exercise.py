"""`steps` on a student's own formula."""

import json
import math

import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose

from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.formula.parser import parse_function

X, Y = 0.7, -1.3
FORMULAS = {
    "x^2 + 2y^2": X**2 + 2 * Y**2,
    "J(x, y) = ½(x² + 50·y²)": (X**2 + 50 * Y**2) / 2,
    "1/2 x**2 − 3xy": X**2 / 2 - 3 * X * Y,
    "y + 1/2 x^2": Y + X**2 / 2,
    r"$\frac{1}{2}\left(x - 3\right)^{2} \cdot y$": (X - 3) ** 2 / 2 * Y,
    "-x^2": -(X**2),
    "2^3^x": 2 ** (3**X),
    "x⁻² + y³ + 1½x": X**-2 + Y**3 + 1.5 * X,
    "x - y - 1 + x/y/2": X - Y - 1 + X / Y / 2,
    "(x+1)(y-2)x(x - 1)": (X + 1) * (Y - 2) * X * (X - 1),
    "x^2y": X**2 * Y,
    "sin²x + cos(y)^2 + sin 2x cos y": np.sin(X) ** 2 + np.cos(Y) ** 2 + np.sin(2 * X) * np.cos(Y),
    "xsin(y) + lnx": X * math.sin(Y) + math.log(X),
    "e^-x^2 + xe^y + 2πx": math.exp(-(X**2)) + X * math.exp(Y) + 2 * math.pi * X,
    "2|y| + ||y| - 2|": 2 * abs(Y) + abs(abs(Y) - 2),
    "√x + np.log(1 + Exp(y)) + log10(x)": X**0.5 + math.log1p(math.exp(Y)) + math.log10(X),
    "max(0, 1 - y)^2 + 1e-3x + .5": (1 - Y) ** 2 + 1e-3 * X + 0.5,
    r"\frac12 x^2 + \frac{y}2 + \frac1{x}": X**2 / 2 + Y / 2 + 1 / X,
    r"{\displaystyle \mathcal{L}(x,y)=\mathrm{e}^x\lvert y\rvert}": math.exp(X) * abs(Y),
    "E^x sin y + sec x + asinh y": math.exp(X) * math.sin(Y) + 1 / math.cos(X) + math.asinh(Y),
    "sin x/x + √2(y + 1)": math.sin(X) / X + 2**0.5 * (Y + 1),
    "𝑥\u00a0×\u00a0𝑦 ÷ 4": X * Y / 4,
}


def parse(text):
    return parse_function(text)[0]


@pytest.mark.parametrize(("text", "expected"), FORMULAS.items())
def test_a_formula_and_its_echo_have_pythons_value(text, expected, x64):
    for formula in (parse(text), parse(str(parse(text)))):
        assert formula.value({"x": X, "y": Y}) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("y + B + a", "a B y"),
        ("θ₂ + theta_1 + \\theta_{10} + theta2", "θ1 θ2 θ10"),
        ("eᵗ - \\mu\\lambda", "t λ μ"),
        ("J(w, b) = b + w", "w b"),
        ("J(θ) = θ₂ + θ₁", "θ1 θ2"),
        ("x[1]x[0]", "x0 x1"),
        ("weight^2 + e bias", "bias weight"),
    ],
)
def test_variables_are_in_alphabetical_order_unless_declared(text, names):
    assert parse_function(text)[1] == names.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a number.*found the end"),
        ("x +", r"after '\+', but found the end"),
        ("(x - 3", r"expected '\)' after '3'"),
        ("x - 3)", r"found '\)'"),
        ("x 2", "found '2'"),
        ("0,5x", "decimal"),
        ("x/2y", "not clear what x/2 divides by"),
        ("e^2x", "where the exponent"),
        *((text, "where the exponent") for text in ("e^xy", "e^-x^2/2", "x^1/2")),
        *((text, "where the argument") for text in ("√2 x", "sin x e^x", "sin x/2")),
        *((text, "in brackets means") for text in ("x(1)^2", "σ(x)", "x^2 (3.1)")),
        *((text, "begins as a function") for text in ("cos2x", "sinxcosx", r"\sqrt[3]{x}")),
        ("x2 + 2y2", r"write x\^2"),
        ("xᵀx", "transposed"),
        (r"\sum x", r"\\sum is not"),
        ("f(x) = a x^2", "a is not an argument of f"),
        ("x + 1 = y", "before '='"),
        ("sin^-1(x)", "after '\\^'"),
        ("sine(x)", "sine is not a known function"),
        ("x = y = 1", "'='"),
        ("__import__('os')", "'_'"),
        ("(" * 400 + "x" + ")" * 400, "nested"),
        ("x+" * 501, "longer"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


def new_thetas(command, *flags):
    return [row["new_theta"] for row in json.loads(command("steps", "--json", *flags)[1])["steps"]]


@pytest.mark.parametrize("objective", ["(θ−3)²", "(x - 3)**2", "(theta-3)^2"])
def test_a_shifted_bowl(command, objective):
    found = new_thetas(command, "--objective", objective, "--start", 0, "--steps", 2)
    assert_allclose(found, [0.6, 1.512], rtol=1e-14)


def test_a_velocity_and_other_methods(command):
    assert_allclose(new_thetas(command, "--velocity=-0.5", "--steps", 1), [0.495], rtol=1e-14)
    assert_allclose(new_thetas(command, "--method", "heavy_ball")[:2], [0.9, 0.72], rtol=1e-14)
    assert_allclose(new_thetas(command, "--method", "sgd"), [0.9, 0.81, 0.729], rtol=1e-14)


def test_two_variables_follow_the_textbooks_loop(command):
    flags = ["--objective", "-cos y + x^2 y^2", "--start", "-1,π/2", "--velocity", "(0.2, −½)"]
    flags += ["--method", "nesterov", "--method", "momentum"]
    report = json.loads(command("steps", "--json", *flags)[1])
    assert (report["variables"], report["max_stable_learning_rate"]) == (["x", "y"], None)
    for method, looks_ahead in [("nesterov", 1), ("heavy_ball", 0)]:
        theta, v = np.array([-1, np.pi / 2]), np.array([0.2, -0.5])
        for row in report["methods"][method]["steps"]:
            x, y = theta + looks_ahead * 0.9 * v
            v = 0.9 * v - 0.1 * np.array([2 * x * y**2, np.sin(y) + 2 * x**2 * y])
            theta = theta + v
            assert_allclose([row["new_velocity"], row["new_theta"]], [v, theta], rtol=1e-13)


@pytest.mark.parametrize("start", ["w=3, b=0", "0, 3", "θ₀ = (0, 3)"])
def test_a_start_may_name_its_numbers(command, start):
    found = new_thetas(command, "--objective", "(w-1)^2 + |b|", "--start", start, "--steps", 1)
    assert_allclose(found, [[0, 2.6]])


def test_what_is_zero_by_hand_is_printed_as_zero(command):
    flags = ["--objective", "(x-0.3)^2", "--start", 0.1, "--learning-rate", 0.5, "--momentum", 0.5]
    assert "e-" not in command("steps", *flags)[1]
    assert command("steps", "--method", "sgd", "--steps", 500)[1].split()[-1] == f"{0.9**500:.6g}"


def test_the_limit_is_that_of_the_quadratics_largest_curvature(command):
    flags = ["--objective", "x^2 + xy + y^2", "--learning-rate", 0.5, "--method", "sgd,nesterov"]
    (remark,) = command("steps", *flags)[1].split("\n\n")[2:]
    assert remark.startswith(f"Nesterov: This rate is above the limit {3.8 / 2.8 / 3:.3g}")


def test_an_objective_is_never_run(command, tmp_path):
    status, output, errors = command("steps", "--objective", f"open('{tmp_path}/a', 'w')")
    assert (status, output, "open is not a known function" in errors) == (2, "", True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--objective", "x + y", "--start", "1"], "2 variables: x, y"),
        (["--objective", "3"], "no variable"),
        (["--objective", "log x", "--start", "-1"], "not defined"),
        (["--objective", "1/x", "--start", "0"], "not defined"),
        (["--objective", "x + y", "--start", "x=1,z=2"], "name each of x, y"),
        (["--learning-rate", "1/10"], "a decimal"),
        (["--start", "9^9^9"], "finite"),
        (["--method", "sgd", "--velocity", "1"], "no effect"),
        (["--method", "adam"], "must be among"),
    ],
)
def test_an_exercise_that_cannot_be_done(command, flags, message):
    status, output, errors = command("steps", *flags)
    assert (status, output, message in errors) == (2, "", True)


@pytest.mark.parametrize("objective", ["x^4 - 3x^2", "x^2 - cos y", "x^2 + y^2 + z^2 - 9"])
def test_the_methods_are_drawn_together(command, objective, tmp_path):
    for name in ("a.svg", "a.png"):
        flags = ["--objective", objective, "--method", "nesterov", "sgd", "--plot", tmp_path / name]
        assert command("steps", *flags)[0] == 0
    assert all(label in (tmp_path / "a.svg").read_text() for label in ("Nesterov", "SGD"))
    assert imread(tmp_path / "a.png").std() > 0
