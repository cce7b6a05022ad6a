"""Resolving every `auto` in a job: the model's commit, the lengths, the epochs, the rates and a sweep's method."""

import math
from collections.abc import Callable
from functools import partial
from itertools import starmap

from raytrain.data.prepare import Starmap, prepare
from raytrain.data.store import needs_of
from raytrain.errors import RowsDoNotFit
from raytrain.job.core import starting_values
from raytrain.job.keys import RATES, Values, is_within, value_at
from raytrain.reporting.trials import format_values
from raytrain.search.space import method_of, nearest_in
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.contract import NO_THRESHOLD, Task
from raytrain.training.run import Run

_MOST_EPOCHS = 75
_EVALUATIONS = 10
_FITTED_ON_VALIDATION = ("model.threshold", "classification.temperature")


def resolved_run(
    command: str,
    task: Task,
    folder: RunFolder,
    parallel_map: Starmap,
    say: Callable[[str], None],
    *,
    reread: bool = False,
) -> Run:
    """The lengths come first, since the corpus needs them, and the rates last, since they need its size."""
    return with_choices(command, prepared_run(task, folder, parallel_map, say, reread=reread), say)


def prepared_run(
    task: Task,
    folder: RunFolder,
    parallel_map: Starmap = starmap,
    say: Callable[[str], None] = lambda text: None,
    *,
    reread: bool = False,
) -> Run:
    """With the task's own keys settled, which bear on its corpus. A run that has begun keeps what it began with."""
    task = _pinned(task)
    stored = folder.read_job() if folder.is_run and folder.has_work else None
    if stored and not {"task", "model.name"} & folder.changes("train", task.job, {}).keys():
        begun, stated, keys = task.for_job(task.job), folder.read_stated_job(), _own_keys(task)
        begun.stated = task.stated.replace({key: value_at(stated, key) for key in keys})
        run = _prepared(begun, folder, parallel_map, {key: value_at(stored, key) for key in keys}, reread=reread)
        if run.corpus.has_digests(folder.digests()):
            return run
    return _fitted_to_the_data(task, partial(_prepared, task, folder, parallel_map, reread=reread), say)


def variant_run(
    task: Task, folder: RunFolder, parallel_map: Starmap, say: Callable[[str], None], chosen: Values | None
) -> Run:
    """Another model or fold of a sweep makes its own choices, unless it has `chosen` before."""
    if chosen is None:
        run = _fitted_to_the_data(task := _pinned(task), partial(_prepared, task, folder, parallel_map), say)
        return _with_new_choices("tune", run, lambda text: None)
    left = [*task.stated.auto_keys(), "model.revision"]
    return _prepared(task, folder, parallel_map, {key: value for key, value in chosen.items() if key in left})


def _pinned(task: Task) -> Task:
    """A branch may move, and every worker and every resume must load the same files."""
    return task.with_values({"model.revision": task.model_commit()}) if task.job.model.revision else task


def _prepared(task: Task, folder: RunFolder, parallel_map: Starmap, values: Values, *, reread: bool = False) -> Run:
    own = task.with_values(values)
    return Run(own, prepare(own.job, own, folder.cache, parallel_map, reread=reread), folder)


def _own_keys(task: Task) -> list[str]:
    return [key for key in task.stated.auto_keys() if not is_within(key, ("train", "tune"))]


def _fitted_to_the_data(task: Task, prepared: Callable[[Values], Run], say: Callable[[str], None]) -> Run:
    job, usual = task.job, task.chosen_values()
    first = {key: usual.get(key, value_at(job, key)) for key in _own_keys(task)}
    if "model.revision" in first and (commit := task.model_commit()):
        first["model.revision"] = commit
    run, raised = _fitted(prepared, first)
    if raised:
        say(f"Chosen to fit the data: {format_values(raised)}")
    if job.model.threshold != starting_values()["model.threshold"] and not run.task.may_use_threshold(run.labels):
        say(f"Warning: {NO_THRESHOLD}")
    return run


def _fitted(prepared: Callable[[Values], Run], first: Values) -> tuple[Run, Values]:
    """Raises the `first` values until no row needs more, and gives those that it raised."""
    raised: dict[str, object] = {}
    while True:
        values = {**first, **raised}
        try:
            outcome: Run | RowsDoNotFit = prepared(values)
        except RowsDoNotFit as refusal:
            outcome = refusal
        fitting = outcome.task.values_for(outcome.labels) if isinstance(outcome, Run) else {}
        if other := {key: value for key, value in fitting.items() if first.get(key, value) != value}:
            first, raised = {**first, **other}, {}
            continue
        needs = needs_of(outcome.corpus.splits) if isinstance(outcome, Run) else outcome.needs
        numbers = {key: value if isinstance(value, int) else 0 for key, value in values.items()}
        if more := {key: needs[key] for key, value in numbers.items() if needs.get(key, 0) > value}:
            raised |= more
        elif isinstance(outcome, Run):
            return outcome, raised
        else:
            raise outcome


def with_choices(command: str, run: Run, say: Callable[[str], None] = lambda text: None) -> Run:
    """Settle the run's length and its rates. One that has begun keeps what it began with.

    An `auto` threshold or temperature is fitted at each evaluation.
    """
    if not (run.folder.is_run and run.folder.has_work):
        return _with_new_choices(command, run, say)
    stated, stored = run.folder.read_stated_job(), run.folder.read_job()
    left = [key for key in run.task.stated.auto_keys() if is_within(key, ("train", "tune", *_FITTED_ON_VALIDATION))]
    run = run.with_values({key: value_at(stated, key) for key in left if key not in stated.auto_keys()})
    return run.with_chosen({key: value_at(stored, key) for key in left})


def _with_new_choices(command: str, run: Run, say: Callable[[str], None]) -> Run:
    job, left = run.job, run.task.stated.auto_keys()
    run = run.with_chosen({key: value for key, value in _length(run, say).items() if key in left})
    rates = {
        key: rate for key, rate in zip(RATES, run.task.rates_for(run.steps, run.labels), strict=True) if key in left
    }
    if command == "tune":
        rates = {key: nearest_in(job.tune.space.get(key), rate) for key, rate in rates.items()}
    method = method_of(run.task.stated) if command == "tune" else {}
    if rates and method.get("tune.search", job.tune.search) != "timed":
        say(f"Learning rates chosen for this model and {run.steps:,} steps: {format_values(rates)}")
    return run.with_chosen(rates | method)


def _length(run: Run, say: Callable[[str], None]) -> Values:
    """What a fresh head needs is steps, and three epochs of a small data set have too few."""
    train, per_epoch = run.job.train, run.plan.steps_per_epoch
    epochs = min(math.ceil(run.task.least_steps() / per_epoch), _MOST_EPOCHS)
    if train.max_steps or "train.epochs" not in run.task.stated.auto_keys() or epochs <= train.epochs:
        return {}
    say(f"The data set is small, so it is trained for {epochs} epochs. Set train.epochs for another number.")
    every = math.ceil(epochs / _EVALUATIONS) * per_epoch
    return {"train.epochs": epochs, "train.eval_every": every, "train.save_every": every}
