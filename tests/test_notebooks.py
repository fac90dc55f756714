"""Runs the notebooks from top to bottom, and their install cell against a mock of pip.

As a script, it saves each notebook with fresh outputs.
"""

import importlib.metadata
import importlib.util
import re
import subprocess

import nbclient
import nbformat
import pytest

from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
NUMBER = re.compile(r"\d+(?:\.(\d+))?")


def executed(path):
    notebook = nbformat.read(path, as_version=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.delenv("MPLBACKEND", raising=False)
        nbclient.execute(notebook, timeout=300, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:  # what differs from one machine to the next
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def shown(cell):
    """A cell's words, its numbers, and how many pictures it has."""
    outputs = cell.get("outputs", [])
    text = "".join(output.get("text", "") for output in outputs)
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    return NUMBER.sub("#", text).split(), list(NUMBER.finditer(text)), pictures


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_its_saved_outputs_are_current(path):
    saved, fresh = nbformat.read(path, as_version=4), executed(path)
    assert any(shown(cell)[2] for cell in saved.cells)
    for old, new in zip(map(shown, saved.cells), map(shown, fresh.cells), strict=True):
        assert (old[0], old[2]) == (new[0], new[2]), "run `make notebooks`"
        for was, now in zip(old[1], new[1], strict=True):
            last_digit = 1.5 * 10.0 ** -len(was[1]) if was[1] else 0
            assert float(now[0]) == pytest.approx(float(was[0]), rel=0.01, abs=last_digit)


def test_the_first_cell_installs_only_what_is_missing_and_keeps_jax(monkeypatch, tmp_path):
    (cell,) = {nbformat.read(path, as_version=4).cells[0].source for path in NOTEBOOKS}
    assert len(NOTEBOOKS) == 6
    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)

    def run(source):
        exec(cell.replace('SOURCE = ""', f"SOURCE = {str(source)!r}"), {})

    run("https://example.org/repository.git")
    assert not commands
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "nesterov_optax" or None)
    wheel = tmp_path / "nesterov_optax-0.2.0-py3-none-any.whl"
    for source in ("", "nesterov-optax", wheel):
        with pytest.raises(ValueError, match="git URL"):
            run(source)
    wheel.touch()
    for source in (
        "https://example.org/repository.git",
        "git+https://example.org/repository.git",
        wheel,
    ):
        run(source)
    from_git = "nesterov-optax[demo] @ git+https://example.org/repository.git"
    assert [command[-1] for command in commands] == [from_git, from_git, f"{wheel}[demo]"]
    kept = {f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy")}
    assert all(kept <= set(command) for command in commands)


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(executed(path), path)
