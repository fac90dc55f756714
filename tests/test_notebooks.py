"""Runs the notebooks from top to bottom, and their install cell against a mock of pip."""

import importlib.util
import subprocess

import nbclient
import nbformat
import pytest

from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_first_cell_installs_only_what_is_missing_and_never_by_name(monkeypatch, tmp_path):
    (cell,) = {nbformat.read(path, as_version=4).cells[0].source for path in NOTEBOOKS}
    assert len(NOTEBOOKS) == 4
    installed = []
    monkeypatch.setattr(subprocess, "check_call", lambda command: installed.append(command[-1]))

    def run(source):
        exec(cell.replace('SOURCE = ""', f"SOURCE = {str(source)!r}"), {})

    run("https://example.org/repository.git")
    assert not installed
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    wheel = tmp_path / "nesterov_optax-0.1.0-py3-none-any.whl"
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
    assert installed == [from_git, from_git, f"{wheel}[demo]"]
