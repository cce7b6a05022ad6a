"""The commands, as functions. Each imports its work when it is called, since Ray and torch take seconds."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Union, overload

from raytrain.job import Job
from raytrain.keys import Values
from raytrain.results import CheckResult, Comparison, OutputRows, PredictionSummary, RunResult, Scores
from raytrain.storage.paths import locate
from raytrain.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from raytrain.commands.load import LoadedModel
    from raytrain.data.inputs import Dataset

_Path = str | os.PathLike[str]
_Data = Union[_Path, Sequence[_Path], Iterable[Mapping[str, object]], "Dataset"]
_Job = Job | Mapping[str, object]
_Values = Values | None


def train(
    job: _Job, *, train: _Data | None = None, validation: _Data | None = None, test: _Data | None = None
) -> RunResult:
    """Train, select the best checkpoint, export it and test it. Returns what `result.json` holds.

    `job` may be a mapping of its keys. Each split may be given as paths, as rows, as a pandas frame or as a
    Dataset of Ray's or of `datasets`, and then takes the place of the job's own.
    """
    from raytrain.commands import train as command

    return command.train(_with_data(job, train=train, validation=validation, test=test), owns_process=False)


def tune(
    job: _Job, *, train: _Data | None = None, validation: _Data | None = None, test: _Data | None = None
) -> RunResult:
    """Search `job.tune.space`, then export and test the winner. Takes and returns what `train` does."""
    from raytrain.commands import tune as command

    return command.tune(_with_data(job, train=train, validation=validation, test=test), owns_process=False)


def check(
    job: _Job,
    *,
    train: _Data | None = None,
    validation: _Data | None = None,
    test: _Data | None = None,
    write_splits: _Path | None = None,
) -> CheckResult:
    """Validate the job and its data, and train nothing. Returns the findings of each split, and the plan.

    `write_splits` is a folder for each split's rows.
    """
    from raytrain.commands import check as command

    job = _with_data(job, train=train, validation=validation, test=test)
    return command.check(job, owns_process=False, write_splits=os.fspath(write_splits) if write_splits else None)


def evaluate(
    model: _Path,
    data: _Data | None = None,
    *,
    validation: _Data | None = None,
    overrides: _Values = None,
    mistakes: _Path | None = None,
) -> Scores:
    """The scores of a run, a checkpoint, an export or a hub model, with intervals. `overrides` are dotted job keys.

    Without `data`, a run is scored on its own test set, or else its validation set. The best threshold is chosen on
    `validation`, or on a run's own validation files. Every wrong row is written to the file `mistakes`.
    """
    from raytrain.commands import evaluate as command

    listed = None if mistakes is None else os.fspath(mistakes)
    return command.evaluate(os.fspath(model), data, validation, overrides or {}, owns_process=False, mistakes=listed)


def compare(*models: _Path, data: _Data | None = None, overrides: _Values = None) -> Comparison:
    """Keys and scores side by side, and each run against the first: on `data`, or on the rows that all held out."""
    from raytrain.commands import compare as command

    return command.compare([os.fspath(model) for model in models], data, overrides or {}, owns_process=False)


@overload
def predict(
    model: _Path,
    data: _Data,
    output: None = None,
    *,
    schema: _Values = None,
    overrides: _Values = None,
    top_k: int | None = None,
) -> OutputRows: ...
@overload
def predict(
    model: _Path,
    data: _Data,
    output: _Path,
    *,
    schema: _Values = None,
    overrides: _Values = None,
    top_k: int | None = None,
) -> PredictionSummary: ...
def predict(
    model: _Path,
    data: _Data,
    output: _Path | None = None,
    *,
    schema: _Values = None,
    overrides: _Values = None,
    top_k: int | None = None,
) -> OutputRows | PredictionSummary:
    """The rows of `data`, each with its `prediction` or an `error`. With `output`, they go there and are counted."""
    from raytrain.commands.predict import predict_rows, predict_to_file

    name, values = os.fspath(model), overrides or {}
    if output is None:
        return predict_rows(name, data, schema, values, owns_process=False, top_k=top_k)
    return predict_to_file(name, data, os.fspath(output), schema, values, owns_process=False, top_k=top_k)


def load(model: _Path, *, schema: _Values = None, overrides: _Values = None, top_k: int | None = None) -> "LoadedModel":
    """A predictor that stays in memory and starts no Ray. It takes a text, a row, a list of them or a Ray Dataset."""
    from raytrain.commands import load as command

    return command.load(os.fspath(model), schema, top_k, overrides or {})


def report(run: _Path) -> str:
    """Write `report.html` for a run or a sweep, finished or not. Returns where it is."""
    from raytrain.reporting.page.render import write_report

    folder = RunFolder(locate(os.fspath(run)))
    write_report(folder)
    return str(folder.report)


def _with_data(job: _Job, **splits: object) -> Job:
    from raytrain.data.inputs import as_sources

    given = {split: data for split, data in splits.items() if data is not None}
    if not isinstance(job, Job):
        job = Job.build({}, copy.deepcopy(dict(job)) | {f"data.{split}": "-" for split in given})
    folder = RunFolder.of(job).path.parent / ".given"
    sources = {f"data.{split}": as_sources(data, split, folder) for split, data in given.items()}
    return job.replace(sources) if sources else job
