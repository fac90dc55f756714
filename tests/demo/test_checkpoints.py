import json
import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support import ROOT, python

# The flags of the run in tests/stored/train, which was stopped after 10 of its 20 steps.
SMALL = ["--model", "cnn", "--optimizer", "accelerated_adamw", "--period", "3", "--hidden", "4"]
STORED = [*SMALL, "--steps", "20", "--batch-size", "20"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "train", tmp_path / "run")


# Sends itself a signal as it is about to call a function for the second time.
SIGNALLED = """
import itertools, os, pathlib, signal, sys, time
import orbax.checkpoint
from nesterov_optax.demo.cli import main

name, function, *flags = sys.argv[1:]
owner = {"rename": pathlib.Path, "save": orbax.checkpoint.Checkpointer}[function]
original, calls = getattr(owner, function), itertools.count(1)

def signalled(*arguments):
    if next(calls) == 2:
        os.kill(os.getpid(), getattr(signal, name))
    return original(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)
setattr(owner, function, signalled)
sys.exit(main(["train", *flags]))
"""


def test_a_run_killed_at_any_moment_ends_bitwise_equal(tmp_path):
    def train(folder, signal="SIGCONT", before="save"):
        flags = ["--optimizer", "averaged_adamw", "--steps", "200", "--checkpoint", folder]
        return python("-c", SIGNALLED, signal, before, *flags)

    broken, unbroken = tmp_path / "run[1]*", tmp_path / "unbroken"
    # With a checkpoint written but not yet named, and then with its predecessor still there.
    for left in ("step_*tmp*", "step_*[0-9]"):
        assert train(broken, "SIGKILL", "rename").stdout == ""
        assert any(broken.glob(left))
    interrupted = train(broken, "SIGINT")
    assert interrupted.returncode == 130
    assert interrupted.stderr.endswith("error: interrupted\n")
    assert "Traceback" not in interrupted.stderr
    assert train(broken).stdout == train(unbroken).stdout != ""
    broken = broken.rename(tmp_path / "broken")
    assert not any(broken.glob("*tmp*"))
    assert sorted(path.name for path in unbroken.iterdir()) == ["run.json", "step_200"]
    restore = ocp.PyTreeCheckpointer().restore

    def arrays(folder):
        layout = ocp.PyTreeCheckpointer().metadata(folder).item_metadata.tree
        return restore(
            folder, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), layout)
        )

    chex.assert_trees_all_equal(arrays(broken / "step_200"), arrays(unbroken / "step_200"))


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


def test_an_average_of_format_2_is_upgraded(command, tmp_path):
    flags = ["train", "--optimizer", "averaged_adamw", "--hidden", 4, "--steps", 20, "--json"]
    flags += ["--batch-size", 120]
    stored = shutil.copytree(ROOT / "tests" / "stored" / "train_averaged", tmp_path / "run")
    status, resumed, progress = command(*flags, "--checkpoint", stored)
    assert (status, " 0/20 " in progress) == (0, False)
    expected = json.loads(command(*flags)[1])["test_loss"]
    assert json.loads(resumed)["test_loss"] == pytest.approx(expected, 1e-5)


def test_a_run_that_saved_nothing_leaves_its_folder_free(command, tmp_path):
    flags = ["train", "--steps", 5, "--checkpoint", tmp_path]
    assert command(*flags, "--learning-rate", 1e30)[0] == 1
    assert command(*flags)[0] == 0


@pytest.mark.parametrize("is_truncated", [False, True])
def test_one_damaged_byte_is_refused_in_one_line(command, tmp_path, is_truncated):
    flags = ["train", "--steps", 5, "--checkpoint", tmp_path]
    assert command(*flags)[0] == 0
    largest, content = max(contents(tmp_path).items(), key=lambda item: len(item[1] or b""))
    middle = len(content) // 2
    rest = b"" if is_truncated else bytes([content[middle] ^ 1]) + content[middle + 1 :]
    largest.write_bytes(content[:middle] + rest)
    before = contents(tmp_path)
    status, _, errors = command(*flags)
    assert (status, errors.count("\n"), "has a damaged step_5" in errors) == (2, 1, True)
    assert contents(tmp_path) == before


def test_a_temporary_folder_with_brackets_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "t[1]"))
    status, _, errors = command("train", "--steps", 5, "--checkpoint", tmp_path)
    assert (status, "Set TMPDIR" in errors, contents(tmp_path)) == (2, True, {})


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
