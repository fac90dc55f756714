"""Imports another checkout of this package beside ours, so that their timings can interleave."""

import argparse
import importlib
import sys
from pathlib import Path
from types import ModuleType

import nesterov_optax as nag

NAME = nag.__name__


def parser_with_checkout(description: str | None) -> argparse.ArgumentParser:
    def checkout(text: str) -> Path:
        if not (Path(text) / NAME / "__init__.py").is_file():
            raise argparse.ArgumentTypeError(f"{text} holds no {NAME} package")
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--against", type=checkout, metavar="DIR", help="another checkout to time")
    return parser


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == NAME}


def package_in(directory: Path | None) -> ModuleType:
    """The package in `directory`, or ours for None. Imports inside its functions would get ours."""
    if directory is None:
        return nag
    ours = _take_modules()
    sys.path.insert(0, str(directory))
    try:
        return importlib.import_module(NAME)
    finally:
        sys.path.remove(str(directory))
        _take_modules()
        sys.modules.update(ours)
