"""`steps`, `ravine`, and `--plot`."""

import json
import re
import shlex

import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose

from tests.support import ROOT


def test_steps_gives_the_textbook_table(command):
    rows = json.loads(command("steps", "--json")[1])["steps"]
    expected = [
        [1, 1, 1, 1, -0.1, 0.9],
        [2, 0.9, 0.81, 0.81, -0.171, 0.729],
        [3, 0.729, 0.5751, 0.5751, -0.21141, 0.51759],
    ]
    assert_allclose([list(row.values()) for row in rows], expected, rtol=1e-14)
    flags = ["--start", -4, "--learning-rate", 0.5, "--momentum", 0.5, "--steps", 2]
    assert command("steps", *flags)[1].splitlines()[-1].split() == [
        "2",
        "-2",
        "-1",
        "-1",
        "1.5",
        "-0.5",
    ]


@pytest.mark.parametrize(
    ("flags", "distances"),
    [
        ([], [7.951729e-01, 4.461507e-02, 7.565238e-03]),
        (["--learning-rate", 0.035], [2.836164e-01, 4.525317e-02, 1.741581e25]),
    ],
)
def test_ravine(command, flags, distances):
    methods = json.loads(command("ravine", "--json", *flags)[1])["methods"].values()
    assert_allclose([method["distance"] for method in methods], distances, rtol=1e-6)
    assert [method["diverged"] for method in methods] == [False, False, bool(flags)]


def test_the_manual_shows_what_the_commands_print(command):
    transcripts = re.findall(
        r"```console\n\$ nesterov-optax (.*)\n([^`]*)```", (ROOT / "docs/commands.md").read_text()
    )
    assert len(transcripts) == 4
    for arguments, printed in transcripts:
        assert command(*shlex.split(arguments)) == (0, printed, "")


@pytest.mark.parametrize("name", ["steps", "ravine"])
def test_overflow_is_valid_json_and_still_drawn(command, name, tmp_path):
    flags = ["--learning-rate", 1e30, "--steps", 40, "--plot", tmp_path / "a.svg"]
    status, output, _ = command(name, "--json", *flags)
    json.loads(output, parse_constant=pytest.fail)
    assert (status, "null" in output) == (0, True)
    assert "(diverged)" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("name", ["steps", "ravine", "train"])
def test_help_and_plot(command, name, tmp_path):
    assert "--plot FILE" in command(name, "--help")[1]
    assert command(name, "--steps", 4, "--plot", tmp_path / "a.png")[0] == 0
    assert imread(tmp_path / "a.png").std() > 0
    for path, message in [("missing/a.png", "cannot write"), ("a.txt", "picture format")]:
        status, output, errors = command(name, "--plot", tmp_path / path)
        assert (status, output, errors.count("\n"), message in errors) == (2, "", 1, True)


@pytest.mark.parametrize("start", [0, 1e200])
def test_a_start_with_no_gap_to_draw(command, start, tmp_path):
    assert command("steps", "--start", start, "--plot", tmp_path / "a.png")[0] == 0
    assert imread(tmp_path / "a.png").std() > 0


def test_a_failed_run_leaves_the_picture_path_as_it_was(command, tmp_path):
    (tmp_path / "old.png").write_text("precious")
    for name in ("old.png", "new.png"):
        status, _, errors = command("steps", "--steps", 10**9, "--plot", tmp_path / name)
        assert (status, "memory" in errors) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
