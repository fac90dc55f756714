"""A folder that holds the latest checkpoint of one run.

    run.json    the format's version, the settings, and a digest of the training data
    step_N/     orbax's checkpoint of the state and the losses after N steps

Each appears by an atomic rename, and an old step is removed only once a newer one is whole, so the
run may be killed at any moment.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from nesterov_optax.demo.data import Dataset
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.training import Trainer

FORMAT = 1
_IDENTITY, _IDENTITY_DRAFT = "run.json", "run.json.tmp"
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(rf"step_(\d+)({re.escape(_UNFINISHED)}.*)?")


class Checkpoints:
    """Opening the folder restores `trainer` from it, or claims it if it is new."""

    def __init__(self, folder: Path, trainer: Trainer, dataset: Dataset) -> None:
        self._folder, self._trainer = folder.absolute(), trainer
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
            self._restore(self._latest)

    def save(self) -> None:
        losses = np.array(self._trainer.losses, np.float32)
        name = f"step_{len(losses)}"
        try:
            self._checkpointer.save(self._folder / name, _tree(self._trainer.state, losses))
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

    def _restore(self, step: int) -> None:
        target = _tree(self._trainer.state, np.zeros(step, np.float32))
        try:
            restored = self._checkpointer.restore(
                self._folder / f"step_{step}", ocp.args.StandardRestore(target)
            )
        except Exception as error:  # orbax raises a bare Exception for a damaged array
            raise self._refusal(f"has a damaged step_{step} ({str(error)[:200]})") from None
        self._trainer.losses = restored.pop("losses").tolist()
        self._trainer.state = self._trainer.state._replace(**restored)

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"--checkpoint: {self._folder} {cause}. It was left untouched. Repeat the flags of the"
            " run that wrote it, or choose another folder."
        )


def _tree(state: Any, losses: Any) -> dict[str, Any]:
    return {**state._asdict(), "losses": losses}


def _identity(trainer: Trainer, dataset: Dataset) -> dict[str, Any]:
    return {"format": FORMAT, **dataclasses.asdict(trainer.settings), "data": dataset.digest}
