"""Checkpoints, named by parameter so that any strategy and number of workers can load them."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from raytrain._files import atomic, read_json, remove, write_json
from raytrain._run_folder import FORMAT, RunFolder, check_format
from raytrain.training.strategies._base import State, Tensors


class Progress(BaseModel):
    """All of a run's state but its tensors. Rows and randomness follow from the step."""

    step: int = 0
    skipped_steps: int = 0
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
        self._folder = folder.checkpoints

    def latest(self) -> Progress:
        steps = self._steps()
        if not steps:
            return Progress()
        path = self._path(steps[-1]) / "state.json"
        stored = read_json(path)
        check_format(stored, path)
        return Progress.model_validate(stored)

    def weights(self, step: int) -> Tensors:
        return load_file(self._path(step) / "model.safetensors")

    def optimizer(self, step: int) -> Tensors:
        return load_file(self._path(step) / "optimizer.safetensors")

    def save(self, progress: Progress, state: State, keep_last: int) -> None:
        with atomic(self._path(progress.step)) as draft:
            write_json(draft / "state.json", {"format": FORMAT, **progress.model_dump()})
            save_file(state.weights, draft / "model.safetensors")
            save_file(state.optimizer, draft / "optimizer.safetensors")
        for step in set(self._steps()[:-keep_last]) - {progress.best_step}:
            remove(self._path(step))

    def _steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self._folder.glob("step-*"))

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"
