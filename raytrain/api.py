"""The commands, as functions. Each imports its work when it is called, since Ray and torch take seconds."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Union, overload

from raytrain.commands.given import as_schema, as_sources, as_values
from raytrain.events import Listener
from raytrain.job import Job
from raytrain.job.keys import Values
from raytrain.results import CheckResult, Comparison, ExportResult, OutputRows, PredictionSummary, RunResult, Scores
from raytrain.storage.paths import locate
from raytrain.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from raytrain.cluster.serve_app import Application
    from raytrain.cluster.tune_plugins import Callback, Searcher, TrialScheduler
    from raytrain.commands.load import LoadedModel
    from raytrain.data.inputs import Dataset

_Path = str | os.PathLike[str]
_Data = Union[_Path, Sequence[_Path], Iterable[Mapping[str, object]], "Dataset"]
_Job = Job | Mapping[str, object] | _Path
_Overrides = Values | Iterable[str] | None
_Schema = Values | _Path | None


def train(
    job: _Job,
    *,
    train: _Data | None = None,
    validation: _Data | None = None,
    test: _Data | None = None,
    overrides: _Overrides = None,
    callbacks: Sequence[Listener] = (),
) -> RunResult:
    """Train a model, then save and test its best checkpoint. Returns what `result.json` holds.

    `job` is a `Job`, a job file, or a mapping of job keys. `train`, `validation` and `test` replace the job's data.
    Each may be paths, a list of rows, a pandas frame, a `datasets.Dataset` or a Ray Dataset. Each of the `callbacks` is
    called with the events of `raytrain.events`, on a thread of this process.
    """
    from raytrain.commands import train as command

    job = _with_data(job, as_values(overrides), train=train, validation=validation, test=test)
    return command.train(job, owns_process=False, callbacks=callbacks)


def tune(
    job: _Job,
    *,
    train: _Data | None = None,
    validation: _Data | None = None,
    test: _Data | None = None,
    overrides: _Overrides = None,
    space: Values | None = None,
    searcher: "Searcher | None" = None,
    scheduler: "TrialScheduler | None" = None,
    callbacks: "Sequence[Listener | Callback]" = (),
) -> RunResult:
    """Search the learning rates, or `tune.space`, then save and test the best model. Otherwise it is like `train`.

    `space`, `searcher` and `scheduler` are Ray Tune's own, and so may the `callbacks` be.
    """
    from raytrain.cluster.tune_plugins import job_keys_for
    from raytrain.commands import tune as command

    values = {**as_values(overrides), **job_keys_for(space, searcher, scheduler)}
    job = _with_data(job, values, train=train, validation=validation, test=test)
    return command.tune(job, owns_process=False, searcher=searcher, scheduler=scheduler, callbacks=callbacks)


def check(
    job: _Job,
    *,
    train: _Data | None = None,
    validation: _Data | None = None,
    test: _Data | None = None,
    overrides: _Overrides = None,
    write_splits: _Path | None = None,
) -> CheckResult:
    """Check the job and its data without training. Returns what was found in each split, and the training plan.

    With `write_splits`, each split's rows are also written to that folder.
    """
    from raytrain.commands import check as command

    job = _with_data(job, as_values(overrides), train=train, validation=validation, test=test)
    return command.check(job, owns_process=False, write_splits=os.fspath(write_splits) if write_splits else None)


def evaluate(
    model: _Path,
    data: _Data | None = None,
    *,
    validation: _Data | None = None,
    overrides: _Overrides = None,
    mistakes: _Path | None = None,
    by: str | None = None,
) -> Scores:
    """Score a run, a checkpoint, a model's folder or a hub model, with 95% confidence intervals.

    Without `data`, a run is scored on its test set, or else its validation set. The best threshold is chosen on
    `validation`, by default the run's validation files. The wrong rows are written to the file `mistakes`, if given.
    With `by`, the rows of each of that column's values are scored too, as `slices`.
    `overrides` maps job keys to values, as in `{"model.threshold": 0.3}`.
    """
    from raytrain.commands import evaluate as command

    listed = None if mistakes is None else os.fspath(mistakes)
    return command.evaluate(
        os.fspath(model), data, validation, as_values(overrides), owns_process=False, mistakes=listed, by=by
    )


def compare(*models: _Path, data: _Data | None = None, overrides: _Overrides = None) -> Comparison:
    """Compare the runs' settings and scores with the first's, on `data` or on their common test or validation set."""
    from raytrain.commands import compare as command

    return command.compare([os.fspath(model) for model in models], data, as_values(overrides), owns_process=False)


@overload
def predict(
    model: _Path,
    data: _Data,
    output: None = None,
    *,
    schema: _Schema = None,
    overrides: _Overrides = None,
    top_k: int | None = None,
) -> OutputRows: ...
@overload
def predict(
    model: _Path,
    data: _Data,
    output: _Path,
    *,
    schema: _Schema = None,
    overrides: _Overrides = None,
    top_k: int | None = None,
) -> PredictionSummary: ...
def predict(
    model: _Path,
    data: _Data,
    output: _Path | None = None,
    *,
    schema: _Schema = None,
    overrides: _Overrides = None,
    top_k: int | None = None,
) -> OutputRows | PredictionSummary:
    """Return the rows, each with a `prediction` or an `error`. With `output`, write them there and return counts."""
    from raytrain.commands.predict import predict_rows, predict_to_file

    name, values, asked = os.fspath(model), as_values(overrides), as_schema(schema)
    if output is None:
        return predict_rows(name, data, asked, values, owns_process=False, top_k=top_k)
    return predict_to_file(name, data, os.fspath(output), asked, values, owns_process=False, top_k=top_k)


def load(
    model: _Path, *, schema: _Schema = None, overrides: _Overrides = None, top_k: int | None = None
) -> "LoadedModel":
    """Load a model once, without starting Ray. Call the result with a text, a row, a list of them or a Ray Dataset."""
    from raytrain.commands import load as command

    return command.load(os.fspath(model), as_schema(schema), top_k, as_values(overrides))


def export(
    model: _Path, folder: _Path, *, int8: bool = False, validation: _Data | None = None, overrides: _Overrides = None
) -> ExportResult:
    """Write a model as ONNX into a new folder. Returns its score, size and latency beside the original's.

    It is scored on `validation`, by default the run's validation set, and refused if it loses more than 0.005.
    """
    from raytrain.commands import export as command

    values = as_values(overrides)
    return command.export(os.fspath(model), os.fspath(folder), validation, values, int8=int8, owns_process=False)


def serve_app(model: _Path | Mapping[str, object]) -> "Application":
    """Return a model as an application of Ray Serve, with the routes of `raytrain serve`.

    A mapping, as a Serve config's `args` are, has `model`, and may have `overrides`, `schema`, `top_k`, `max_bytes` and
    `max_queue`.
    """
    from raytrain.commands.serve import serve_app as build

    return build(model if isinstance(model, Mapping) else {"model": model})


def report(run: _Path) -> str:
    """Write `report.html` for a run or a sweep, finished or not. Returns its path."""
    from raytrain.reporting.page.render import write_report

    folder = RunFolder(locate(os.fspath(run)))
    write_report(folder)
    return str(folder.report)


def _with_data(job: _Job, values: Values, **splits: object) -> Job:
    given = {split: data for split, data in splits.items() if data is not None}
    values = {**values, **{f"data.{split}": "-" for split in given}}
    if isinstance(job, str | os.PathLike):
        job = Job.load(job, values)
    elif not isinstance(job, Job):
        job = Job.build({}, copy.deepcopy(dict(job)) | values)
    elif values:
        job = job.replace(values)
    folder = RunFolder.of(job).path.parent / ".given"
    sources = {f"data.{split}": as_sources(data, split, folder) for split, data in given.items()}
    return job.replace(sources) if sources else job
