"""Runs the examples of the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import nesterov_optax as nag
from tests.support import ROOT, import_nnx

# A `text` block straight after a `python` block is what that code prints.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if EXAMPLE.search(p.read_text())]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code, printed in EXAMPLE.findall(page.read_text()):
        if "import nnx" in code:
            import_nnx()
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out == printed


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(nag.__path__, "nesterov_optax.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    imports = {"jax": jax, "jnp": jnp, "optax": optax, "nag": nag}
    results = [doctest.testmod(module, extraglobs=imports) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
