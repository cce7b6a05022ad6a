"""`raytrain.load`: a model that stays in memory."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from raytrain.commands.predict import open_to_predict
from raytrain.data.inputs import Dataset, Line, as_lines, in_chunks, read_inputs, rows_of
from raytrain.data.sources import find_files
from raytrain.errors import UserError
from raytrain.inference.predictor import Predictor, Trained
from raytrain.job.keys import Values
from raytrain.reporting.terminal import open_terminal
from raytrain.results import OutputRows
from raytrain.training.world import local_world

_Item = str | Mapping[str, object]


def load(model: str, schema: object, top_k: int | None, values: Values) -> "LoadedModel":
    with open_terminal(owns_process=False) as terminal:
        return LoadedModel(open_to_predict(model, schema, values, terminal, top_k))


class LoadedModel:
    """Answers as `raytrain.predict` does. Threads may share it, and then take turns."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._one_at_a_time = threading.Lock()
        with local_world(trained.task.job, owns_process=False) as world:
            self._predict = Predictor(trained, world.device)

    @overload
    def __call__(self, data: _Item) -> dict[str, Any]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, data: Dataset) -> Any: ...
    @overload
    def __call__(self, data: Iterable[_Item] | os.PathLike[str]) -> OutputRows: ...
    def __call__(self, data: _Item | Dataset | Iterable[_Item] | os.PathLike[str]) -> object:
        """One text or row gives one row, and a `UserError` if it is bad. Among several, a bad one has an `error`."""
        if isinstance(data, str | Mapping):
            [row] = self._answer([data])
            if "error" in row:
                raise UserError(row["error"])
            return row
        if isinstance(data, Dataset):
            from raytrain.cluster.model_pool import predict_dataset  # Ray takes seconds to import.

            return predict_dataset(self._trained, data)
        if isinstance(data, os.PathLike):
            job = self._trained.task.job
            return self._predicted(read_inputs(find_files(os.fspath(data), "data", job), job, Path()))
        return self._answer(list(rows_of(data, "data")))

    def _answer(self, items: Sequence[object]) -> OutputRows:
        encoded = as_lines([dict(item) if isinstance(item, Mapping) else item for item in items], "data")
        lines = [
            Line(f"data:{number}", item if isinstance(item, str) else line)
            for number, (item, line) in enumerate(zip(items, encoded, strict=True), 1)
        ]
        return self._predicted(lines)

    def _predicted(self, lines: Iterable[Line]) -> OutputRows:
        with self._one_at_a_time, local_world(self._trained.task.job, owns_process=False):
            return [row for chunk in in_chunks(lines) for row in self._predict(chunk)]
