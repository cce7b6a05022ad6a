"""Checkpoints, named by parameter so that any strategy and number of workers can load them."""

import zlib
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from raytrain.errors import TrainingError
from raytrain.storage.files import atomic, copy, downloaded, read_json, remove, write_json
from raytrain.storage.paths import AnyPath, files_below
from raytrain.storage.run_folder import FORMAT, RunFolder, check_format
from raytrain.training.strategies.strategy import State, Tensors

_STATE = "state.json"
_WEIGHTS = "model.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_READ_BYTES = 8 * 2**20


class Progress(BaseModel):
    """All of a run's state but its tensors. Rows and randomness follow from the step."""

    step: int = 0
    skipped_steps: int = 0
    first_loss: float | None = None
    baseline: dict[str, Any] | None = None
    """The scores of step 0, as `Validator.score` gives them."""
    best: dict[str, Any] | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0

    @property
    def chosen_step(self) -> int:
        return self.step if self.best_step is None else self.best_step


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder: AnyPath = folder.checkpoints

    def steps(self) -> list[int]:
        return self._steps_with(_STATE)

    def latest(self) -> Progress:
        steps = self.steps()
        return Progress.model_validate(self._state(steps[-1])) if steps else Progress()

    def set_damaged_aside(self) -> Iterator[str]:
        """Until the latest checkpoint is whole. Yields a warning for each."""
        for step in reversed(self.steps()):
            if not (damage := self._damage(step, _WEIGHTS, _OPTIMIZER)):
                return
            aside = self._folder / f"damaged-{step:08d}"
            copy(self._path(step), aside)
            remove(self._path(step))
            yield f"Warning: the checkpoint of step {step:,} is damaged ({damage}), and was moved to {aside}"

    def weights(self, step: int) -> Tensors:
        return self._load(step, _WEIGHTS)

    def verified_weights(self, step: int) -> Tensors:
        if damage := self._damage(step, _WEIGHTS):
            raise TrainingError(f"{self._path(step)} is damaged ({damage}); delete the later ones to train it again")
        return self.weights(step)

    def optimizer(self, step: int) -> Tensors:
        return self._load(step, _OPTIMIZER)

    def save(self, progress: Progress, state: State, keep_last: int) -> None:
        with atomic(self._path(progress.step)) as draft:
            draft.mkdir()
            save_file(state.weights, draft / _WEIGHTS)
            save_file(state.optimizer, draft / _OPTIMIZER)
            checksums = {name: _checksum(draft / name) for name in (_WEIGHTS, _OPTIMIZER)}
            write_json(draft / _STATE, {"format": FORMAT, **progress.model_dump(), "crc32": checksums})
        last = self.steps()[-keep_last:]
        # A run that falls back on an older checkpoint needs the best one of that time.
        self.keep_only(*last, *(self._state(step)["best_step"] for step in last if not self._damage(step)))

    def keep_only(self, *steps: int | None) -> None:
        for step in set(self._steps_with(None)) - set(steps):
            remove(self._path(step) / _STATE)  # First, since remote storage deletes file by file.
            remove(self._path(step))

    def _damage(self, step: int, *files: str) -> str | None:
        try:
            checksums = self._state(step)["crc32"]
        except FileNotFoundError:
            return "it is missing"
        except (ValueError, KeyError, TypeError):
            return f"{_STATE} cannot be read"
        for name in files:
            path = self._path(step) / name
            if not path.exists() or _checksum(path) != checksums[name]:
                return f"{name} is not as it was written"
        return None

    def _state(self, step: int) -> Any:
        stored = read_json(self._path(step) / _STATE)
        check_format(stored, self._path(step))
        return stored

    def _load(self, step: int, name: str) -> Tensors:
        with downloaded(self._path(step) / name) as local:
            return load_file(local)

    def _steps_with(self, file_name: str | None) -> list[int]:
        folders = {file.parent.name for file in files_below(self._folder) if file_name in (None, file.name)}
        return sorted(int(name.removeprefix("step-")) for name in folders if name.startswith("step-"))

    def _path(self, step: int) -> AnyPath:
        return self._folder / f"step-{step:08d}"


def _checksum(path: AnyPath) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
