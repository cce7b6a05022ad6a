"""A run's checkpoints as folders: which are whole, and which are kept. `training.recorder` fills them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from raytrain.errors import DamagedFile, TrainingError
from raytrain.results import Progress
from raytrain.storage.files import atomic, copy, remove
from raytrain.storage.paths import AnyPath, files_below, patiently
from raytrain.storage.run_folder import RunFolder, read_record, write_record

_STATE = "state.json"
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
_READ_BYTES = 8 * 2**20


class _State(Progress):
    crc32: dict[str, int]


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.checkpoints

    def steps(self) -> list[int]:
        return self._steps_with(_STATE)

    def last_step(self) -> int:
        return max(self.steps(), default=0)

    def latest(self) -> Progress:
        steps = self.steps()
        return Progress(**self._state(steps[-1]).model_dump(exclude={"crc32"})) if steps else Progress()

    def set_damaged_aside(self) -> Iterator[str]:
        """Until the latest checkpoint is whole. Yields a warning for each."""
        for step in reversed(self.steps()):
            if not (damage := self._damage(step, WEIGHTS, OPTIMIZER)):
                return
            aside = self._folder / f"damaged-{step:08d}"
            copy(self._path(step), aside)
            remove(self._path(step))
            yield f"Warning: the checkpoint of step {step:,} is damaged ({damage}), and was moved to {aside}"

    def file(self, step: int, name: str) -> AnyPath:
        return self._path(step) / name

    def verified_weights(self, step: int) -> AnyPath:
        if damage := self._damage(step, WEIGHTS):
            raise TrainingError(f"{self._path(step)} is damaged ({damage}); delete the later ones to train it again")
        return self.file(step, WEIGHTS)

    @contextmanager
    def saving(self, progress: Progress, keep_last: int) -> Iterator[Path]:
        """A local folder for the two files of tensors."""
        with atomic(self._path(progress.step)) as draft:
            draft.mkdir()
            yield draft
            checksums = {name: _checksum(draft / name) for name in (WEIGHTS, OPTIMIZER)}
            write_record(draft / _STATE, {**progress.model_dump(), "crc32": checksums})
        last = self.steps()[-keep_last:]
        # A run that falls back on an older checkpoint needs the best one of that time.
        self.keep_only(*last, *(self._state(step).best_step for step in last if not self._damage(step)))

    def keep_only(self, *steps: int | None) -> None:
        for step in set(self._steps_with(None)) - set(steps):
            remove(self._path(step) / _STATE)  # First, since remote storage deletes file by file.
            remove(self._path(step))

    def _damage(self, step: int, *files: str) -> str | None:
        try:
            checksums = self._state(step).crc32
        except FileNotFoundError:
            return "it is missing"
        except DamagedFile:
            return f"{_STATE} cannot be read"
        for name in files:
            path = self._path(step) / name
            if not path.exists() or patiently(path, partial(_checksum, path)) != checksums.get(name):
                return f"{name} is not as it was written"
        return None

    def _state(self, step: int) -> _State:
        return read_record(self._path(step) / _STATE, _State)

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
