"""A folder that holds the latest checkpoint of one run.

    run.json    the format's version, the settings, and a digest of the training data
    step_N/     orbax's checkpoint of the state and the losses after N steps, and their checksums

Each appears by an atomic rename, and an old step is removed only once a newer one is whole, so the
run may be killed at any moment. orbax works on a temporary copy, because it takes brackets in a
path for a pattern.
"""

import dataclasses
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from nesterov_optax.demo.data import Dataset
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.training import Trainer, TrainState

FORMAT = 1
_IDENTITY, _IDENTITY_DRAFT = "run.json", "run.json.tmp"
_CHECKSUMS = "checksums.json"  # version 0.1.0 wrote none
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(rf"step_(\d+)({re.escape(_UNFINISHED)}.*)?")


class Checkpoints:
    """Opening the folder restores `trainer` from it, or claims it if it is new."""

    def __init__(self, folder: Path, trainer: Trainer, dataset: Dataset) -> None:
        self._folder, self._trainer = folder.absolute(), trainer
        if set(scratch := tempfile.gettempdir()) & set("[*?"):
            raise UsageError(f"--checkpoint: orbax cannot work in {scratch}. Set TMPDIR elsewhere.")
        self._checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._latest = max(
                (int(found[1]) for found in self._entries() if not found[2]), default=0
            )
            self._claim(_identity(trainer, dataset))
        except OSError as error:
            raise UsageError(f"--checkpoint: cannot use {folder}: {error.strerror}.") from None
        if self._latest:
            _uninterrupted(self._restore)

    def save(self) -> None:
        _uninterrupted(self._save)

    def _save(self) -> None:
        losses = np.array(self._trainer.losses, np.float32)
        name = f"step_{len(losses)}"
        try:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, name)
                self._checkpointer.save(copy, _tree(self._trainer.state, losses))
                (copy / _CHECKSUMS).write_text(json.dumps(_checksums(copy), indent=2))
                draft = self._folder / f"{name}{_UNFINISHED}"
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(copy, draft).rename(self._folder / name)
            if self._latest:  # renamed first, so that a half-removed one is never taken for whole
                previous = self._folder / f"step_{self._latest}"
                previous.rename(previous.with_name(f"{previous.name}{_UNFINISHED}-old"))
            self._latest = len(losses)
            for found in self._entries():
                if found[2]:
                    shutil.rmtree(self._folder / found[0])
        except (OSError, ValueError) as error:  # orbax's store reports a full disk as the latter
            raise UsageError(f"--checkpoint: cannot write to {self._folder}: {error}") from None

    def _entries(self) -> list[re.Match[str]]:
        return [found for path in self._folder.iterdir() if (found := _STEP.fullmatch(path.name))]

    def _claim(self, identity: dict[str, Any]) -> None:
        path, draft = self._folder / _IDENTITY, self._folder / _IDENTITY_DRAFT
        if path.exists():
            stored = self._read(path)
            # A run that saved nothing, such as one that diverged at once, has no claim to keep.
            if self._latest or not stored.keys() >= {"format", "data"}:
                self._compare(stored, identity)
                return
        elif any(entry != draft and entry.name[0] != "." for entry in self._folder.iterdir()):
            raise self._refusal("holds files that are not a checkpoint of this command")
        draft.write_text(json.dumps(identity, indent=2) + "\n")
        draft.replace(path)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise self._refusal(f"has a {_IDENTITY} that cannot be read") from None

    def _compare(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        differences = [
            f"{name} {stored.get(name)}, not {value}"
            for name, value in json.loads(json.dumps(identity)).items()
            if stored.get(name) != value
        ]
        if differences:
            raise self._refusal(f"belongs to another run, with {'; '.join(differences)}")

    def _restore(self) -> None:
        name = f"step_{self._latest}"
        damaged = UsageError(
            f"--checkpoint: {self._folder} has a damaged {name}. It was left untouched. Put back a"
            " copy of it, or remove it to train from the start."
        )
        with tempfile.TemporaryDirectory() as scratch:
            try:
                copy = shutil.copytree(self._folder / name, Path(scratch, name))
            except OSError as error:
                raise UsageError(
                    f"--checkpoint: cannot read {self._folder / name}: {error}"
                ) from None
            try:
                if (copy / _CHECKSUMS).exists():
                    stored = json.loads((copy / _CHECKSUMS).read_bytes())
                    if not stored.items() <= _checksums(copy).items():
                        raise damaged
                # As it was saved, in any format, and on the host, whatever devices it came from.
                shapes = self._checkpointer.metadata(copy).item_metadata.tree
                target = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
                restored = self._checkpointer.restore(copy, ocp.args.StandardRestore(target))
                losses = restored.pop("losses").tolist()
                self._trainer.resume(TrainState(**restored), losses)
            except Exception:  # orbax raises a bare Exception for a damaged array
                raise damaged from None

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"--checkpoint: {self._folder} {cause}. It was left untouched. Repeat the flags of the"
            " run that wrote it, or choose another folder."
        )


def _uninterrupted(job: Callable[[], None]) -> None:
    """Ctrl-C waits for `job`. Inside orbax's event loop, it would print a page of tracebacks."""
    with ThreadPoolExecutor(1) as worker:
        worker.submit(job).result()


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


def _tree(state: Any, losses: Any) -> dict[str, Any]:
    return {**state._asdict(), "losses": losses}


def _identity(trainer: Trainer, dataset: Dataset) -> dict[str, Any]:
    return {"format": FORMAT, **dataclasses.asdict(trainer.settings), "data": dataset.digest}
