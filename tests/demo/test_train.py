import json
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

from nesterov_optax.demo import data
from nesterov_optax.demo.settings import OPTIMIZERS, Settings, make_schedule
from nesterov_optax.demo.training import Trainer
from tests.support import python

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def train(*flags):
    finished = python("-m", "nesterov_optax", "train", "--json", *flags)
    assert finished.returncode == 0, finished.stderr
    assert "100%" in finished.stderr
    return json.loads(finished.stdout)


def test_digits_with_every_optimizer():
    script = (
        "import sys; from nesterov_optax.demo.cli import main\n"
        "for name in sys.argv[1:]: assert main(['train', '--json', '--optimizer', name]) == 0"
    )
    finished = python("-c", script, *OPTIMIZERS)
    assert finished.returncode == 0, finished.stderr
    reports = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [report["optimizer"] for report in reports] == list(OPTIMIZERS)
    for report in reports:
        assert report["test_accuracy"] >= 0.96, report
        assert f"{report['optimizer']}: 100%" in finished.stderr


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(("model", "accuracy"), [("mlp", 0.87), ("cnn", 0.90)])
def test_fashion_mnist(model, accuracy):
    assert train("--data", FASHION_MNIST, "--model", model)["test_accuracy"] >= accuracy


def test_eight_devices_give_the_result_of_one(command):
    flags = ["--model", "cnn", "--steps", "10", "--batch-size", "44"]
    on_eight = json.loads(command("train", "--json", *flags)[1])
    assert on_eight["test_loss"] == pytest.approx(train(*flags)["test_loss"], rel=1e-3)


def test_noisy_single_examples_are_not_divergence(command):
    assert command("train", "--batch-size", 1, "--steps", 30, "--seed", 6)[0] == 0


def test_batch_statistics_are_those_of_the_iterate():
    dataset = data.load()
    settings = Settings(
        "nesterov", 0.3, 0.0, 5, "cnn", schedule="constant", warmup=0, batch_size=479
    )
    trainer = Trainer(settings, dataset)
    list(trainer.run())
    variables = trainer.variables()
    kernel = variables["params"]["Conv_0"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    features = jax.lax.conv_general_dilated(
        dataset.train.images, kernel, (2, 2), "SAME", dimension_numbers=layout
    )
    expected = features.var((0, 1, 2))
    np.testing.assert_allclose(variables["batch_stats"]["BatchNorm_0"]["var"], expected, rtol=2e-3)
    at_lookahead = trainer.statistics_at(trainer.state.params)["BatchNorm_0"]["var"]
    assert not np.allclose(at_lookahead, expected, rtol=1e-2)


def test_the_picture_has_a_test_point_for_each_epoch_and_changes_no_result(
    command, tmp_path, monkeypatch
):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    drawn = command("train", "--epochs", 6, "--plot", tmp_path / "curves.png")[1]
    assert drawn == command("train", "--epochs", 6)[1]
    assert list(figures[0].axes[1].lines[0].get_xdata()) == [11, 22, 33, 44, 55, 66]


def test_the_seed_decides_the_result(command):
    first, again, other = (command("train", "--steps", 5, "--seed", s)[1] for s in (1, 1, 2))
    assert first == again != other
    assert first.startswith("test loss")


def test_the_model_is_scored_at_the_iterate():
    """Nesterov's first iterate is SGD's, although its `params` are further on."""

    def loss(optimizer):
        dataset = data.load()
        trainer = Trainer(Settings(optimizer, 0.1, 0.0, steps=1, warmup=0), dataset)
        list(trainer.run())
        return trainer.score(trainer.variables(), dataset.test).loss

    assert loss("nesterov") == pytest.approx(loss("sgd"), rel=1e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0, 0.5, 1, 1, 1]),
        ("cosine", [0, 0.5, 1, 0.5, 0]),
        ("step", [0, 0.5, 1, 0.1, 0.01]),
    ],
)
def test_schedules(schedule, rates):
    rate = make_schedule(Settings("sgd", 1.0, 0.0, steps=100, schedule=schedule, warmup=0.2))
    np.testing.assert_allclose([rate(k) for k in (0, 10, 20, 60, 100)], rates, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning-rate -1", "--learning-rate: must be finite and at least 0"),
        ("--learning-rate nan", "--learning-rate: must be finite"),
        ("--momentum 1", "--momentum: must be in [0, 1)"),
        ("--momentum 0.999999999", "(as a float32)"),
        ("--window 0.2", "needs --optimizer averaged_adamw"),
        ("--optimizer sgd --momentum 0.9", "sgd has none"),
        ("--period 5", "needs --optimizer accelerated_adamw"),
        ("--checkpoint README.md", "cannot use README.md"),
        ("--epochs 1.5", "--epochs: must be a whole number"),
        ("--batch-size 5000", "at most 1437"),
        ("--data nowhere", "cannot open nowhere"),
        ("--learning-rate 300 --steps 50", "the loss rose from"),
        ("--learning-rate 100", "and ended at 2.3"),
        ("--learning-rate 1000 --steps 1 --schedule constant", "the loss rose from"),
        ("--learning-rate 1e6", "lower --learning-rate"),
    ],
)
def test_failures_are_explained(command, flags, message):
    status, output, errors = command("train", "--json", *flags.split())
    assert (status != 0, output) == (True, "")
    assert message in errors


@pytest.mark.parametrize("module", ["flax", "sklearn", "tqdm"])
def test_a_missing_extra_is_named(module):
    hidden = (
        f"import sys, runpy; sys.modules['{module}'] = None; runpy.run_module('nesterov_optax')"
    )
    finished = python("-c", hidden, "train")
    assert finished.returncode == 2
    assert 'pip install ".[demo]"' in finished.stderr
    assert "Traceback" not in finished.stderr
