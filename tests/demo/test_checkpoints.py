import json
import shutil
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support import ROOT

# The flags of the run in tests/stored/train, which was stopped after 10 of its 20 steps.
SMALL = ["--model", "cnn", "--optimizer", "accelerated_adamw", "--period", "3", "--hidden", "4"]
STORED = [*SMALL, "--steps", "20", "--batch-size", "20"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "train", tmp_path / "run")


def test_a_run_killed_at_any_moment_ends_bitwise_equal(tmp_path):
    def train(folder, kill_at=None):
        flags = [*SMALL, "--steps", "100", "--checkpoint", folder]
        command = [sys.executable, "-m", "nesterov_optax", "train", *flags]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            while kill_at and not any(folder.glob(kill_at)):
                assert process.poll() is None
                time.sleep(0.001)
            if kill_at:
                process.kill()
            return process.stdout.read()

    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    # While a checkpoint is being written, and then as its predecessor is about to be removed.
    assert train(broken, kill_at="step_[3-5]0.*tmp*") == train(broken, kill_at="step_[6-8]0") == b""
    assert train(broken) == train(unbroken) != b""
    assert not any(broken.glob("*tmp*"))
    assert sorted(path.name for path in unbroken.iterdir()) == ["run.json", "step_100"]
    restore = ocp.PyTreeCheckpointer().restore

    def arrays(folder):
        layout = ocp.PyTreeCheckpointer().metadata(folder).item_metadata.tree
        return restore(
            folder, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), layout)
        )

    chex.assert_trees_all_equal(arrays(broken / "step_100"), arrays(unbroken / "step_100"))


def test_a_stored_run_resumes_on_eight_devices(command, stored):
    (stored / "step_5").mkdir()  # a user's own copy
    status, resumed, progress = command("train", *STORED, "--json", "--checkpoint", stored)
    assert (status, " 10/20 " in progress, " 0/20 " in progress) == (0, True, False)
    unbroken = command("train", *STORED, "--json")[1]
    assert json.loads(resumed)["test_loss"] == pytest.approx(
        json.loads(unbroken)["test_loss"], 1e-3
    )
    finished = contents(stored)
    again = command("train", *STORED, "--json", "--checkpoint", stored)[1]
    assert json.loads(again)["test_loss"] == json.loads(resumed)["test_loss"]
    assert contents(stored) == finished
    assert sorted(path.name for path in stored.iterdir()) == ["run.json", "step_20", "step_5"]


def test_a_run_that_saved_nothing_leaves_its_folder_free(command, tmp_path):
    flags = ["train", "--steps", 5, "--checkpoint", tmp_path]
    assert command(*flags, "--learning-rate", 1e30)[0] == 1
    assert command(*flags)[0] == 0


def damage(folder):
    for path in (folder / "step_10").rglob("d/*"):
        path.write_bytes(b"")


@pytest.mark.parametrize(
    ("flags", "tamper", "message"),
    [
        ([*STORED, "--model", "mlp"], None, "model cnn, not mlp"),
        (["--model", "cnn"], None, "optimizer accelerated_adamw, not nesterov"),
        ([*STORED, "--seed", 1], None, "seed 0, not 1"),
        (STORED, lambda folder: (folder / "run.json").unlink(), "not a checkpoint of this command"),
        (STORED, lambda folder: (folder / "run.json").write_text("{"), "cannot be read"),
        (STORED, damage, "damaged step_10"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_and_untouched(
    command, stored, flags, tamper, message
):
    if tamper:
        tamper(stored)
    before = contents(stored)
    status, _, errors = command("train", *flags, "--checkpoint", stored)
    assert status == 2
    assert message in errors
    assert contents(stored) == before
