"""The package's folders, and the versions that it declares."""

import ast
import re
import tomllib
from importlib.metadata import version

import nesterov_optax as nag
from tests.support import ROOT

PACKAGE = ROOT / "nesterov_optax"
# From the top down. A part may import from its own layer and those below.
LAYERS = [
    {"demo", "__main__"},
    {"__init__"},
    {"plot", "diagnostics"},
    {"solve"},
    {"training", "convex"},
    {"prox", "points", "schedules"},
    {"_core"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports():
    """Each file, its part of the package, and the dotted name of each import of ours."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in ((prefix + alias.name).split(".") for alias in node.names):
                    if name[0] == PACKAGE.name:
                        yield path, part, name[1:] or ["__init__"]


def test_imports_point_down_and_reach_no_other_folders_private_names():
    found = list(imports())
    assert {part for _, part, _ in found} == DEPTH.keys()
    for path, part, (target, *inside) in found:
        assert DEPTH[target] >= DEPTH[part], f"{path} imports {target}"
        assert target == part or not any(name[0] == "_" for name in inside), (path, inside)


def test_tests_mirror_the_folders():
    for folder in PACKAGE.glob("[a-z]*/__init__.py"):
        assert any((ROOT / "tests" / folder.parent.name).glob("test_*.py")), folder


def test_the_oldest_environment_has_the_oldest_versions_allowed():
    def versions(lines, relation):
        found = re.findall(rf"([\w-]+){relation}([\d.]+)", "\n".join(lines))
        return {name: re.sub(r"(\.0)+$", "", number) for name, number in found}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    allowed = versions(project["dependencies"] + project["optional-dependencies"]["demo"], ">=")
    assert versions((ROOT / ".ci/oldest.txt").read_text().splitlines(), "==") == allowed


def test_the_changelog_opens_with_this_version():
    first = re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert nag.__version__ == version("nesterov-optax") == first[1]
