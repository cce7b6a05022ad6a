"""From the name of a run, a sweep, a checkpoint or an export to a folder that holds an ordinary model."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, ValidationInfo, model_validator

from raytrain.errors import DamagedFile, UserError
from raytrain.job import Job
from raytrain.job.core import has_trait
from raytrain.job.keys import Trait
from raytrain.search.state import SweepState, Trial
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import atomic, read_json_lines, writing_to
from raytrain.storage.origin import with_files_found, with_model_found
from raytrain.storage.paths import AnyPath, location
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder, read_record

if TYPE_CHECKING:
    from raytrain.data.store import Split
    from raytrain.tasks.contract import Task

EXPORTED_CHECKPOINTS = ".exported"
"""In a storage. A model stays there when its checkpoint is pruned, so a run that started from it can resume."""
_STATE, _SOURCE = "state.json", "checkpoint.json"
_LABELS_CHECKED = ".labels-checked"
"""An earlier release gave a trial's checkpoint the labels of the day's files, so an export without it is redone."""


class ExportRecord(BaseModel):
    job: dict[str, Any]
    labels: object
    fixed_schema: bool = False
    had_local_start: bool = False
    """Whether a user's own task started from a local model, whose path the export leaves out."""
    is_onnx: bool = False
    """Whether a graph takes the place of the weights. Users may also keep a graph of their own beside those."""

    @model_validator(mode="after")
    def _find_files(self, info: ValidationInfo) -> Self:
        """A user's own task may load files by the paths in its job. The context is the record's own path."""
        if ":" not in str(self.job.get("task")) or not info.context:
            return self
        from raytrain.training.shareable import restore_paths  # It imports torch.

        export, model = info.context.parent, self.job.get("model", {})
        if "model.name" in restore_paths(self.job, export):
            return self
        if self.had_local_start:  # The export most often has the same tokenizer and config.
            model["name"] = location(export)
        elif (run := RunFolder(export.parent)).is_run and (job := run.read_job()).model.name == model.get("name"):
            model["name"] = with_model_found(run, job).model.name
        return self


class _Labels(BaseModel):
    labels: object


class Found(NamedTuple):
    export: AnyPath
    run: RunFolder | None
    """The run or sweep that was named, or whose checkpoint was."""


def names_checkpoint(place: AnyPath) -> bool:
    """By its name alone, since it may have been pruned after it was exported."""
    return place.parent.name == "checkpoints" and bool(re.fullmatch(r"step-\d+", place.name))


def find_model(place: AnyPath, storage: AnyPath | None = None) -> Found:
    """Any other folder is returned as it is. A checkpoint is exported into `storage`, by default its own."""
    if names_checkpoint(place := place.absolute()):
        return _find_checkpoint(place, storage)
    if not (run := RunFolder(place)).is_run:
        return Found(place, None)
    if not (run.model / EXPORT_RECORD).exists():
        last = Checkpoints(run).last_step()
        otherwise = f", or name its checkpoint {Checkpoints(run).path(last)}" if last else ""
        raise UserError(
            f"{place}: the run has no model yet; repeat the command that started it to finish it{otherwise}"
        )
    _reach_own_task(run)
    return Found(run.model, run)


def _reach_own_task(run: RunFolder) -> None:
    """Its module may lie where the run was started. A run that came from elsewhere is not trusted with that."""
    if run.is_run and run.read_job().has_own_task and isinstance(run.path, Path):
        first = run.first_place()
        if isinstance(first, Path) and first.resolve() == run.path.resolve():
            sys.path += [str(each) for each in run.working_folders() if str(each) not in sys.path]


def starting_model(job: Job, folder: AnyPath | None) -> AnyPath | None:
    """What `model.name` stands for. `folder` is where it points, if that exists or is a URI."""
    named = folder or Path(job.model.name).expanduser()
    if not (folder or names_checkpoint(named)):
        return None
    try:
        return find_model(named, RunFolder.of(job).path.parent).export
    except DamagedFile:
        raise
    except UserError as error:
        raise UserError(f"model.name: {error}") from None


def _find_checkpoint(place: AnyPath, storage: AnyPath | None) -> Found:
    trained_in = RunFolder(place.parent.parent)
    is_trial = not trained_in.is_run and trained_in.path.parent.name == "trials"
    run = RunFolder(trained_in.path.parent.parent) if is_trial else trained_in
    state = (place / _STATE).read_bytes() if (place / _STATE).exists() else None
    if state is None and (place / "config.json").exists():  # Another program's, and a model already.
        return Found(place, None)
    name = hashlib.sha256(os.fsencode(location(place))).hexdigest()[:16]
    export = (storage or run.path.parent) / EXPORTED_CHECKPOINTS / name
    _reach_own_task(run)
    is_sound = (export / EXPORT_RECORD).exists() and (
        state is None or not is_trial or (export / _LABELS_CHECKED).exists()
    )
    if is_sound and state in (None, (export / _SOURCE).read_bytes()):
        return Found(export, run if run.is_run else None)
    if state is None:
        steps = ", ".join(f"step-{step:08d}" for step in Checkpoints(trained_in).steps())
        raise UserError(f"{place}: there is no such checkpoint; the run has {steps or 'none'}")
    if not run.is_run:
        raise UserError(f"{place}: a checkpoint can be used only inside its run's folder, which has its job")
    with writing_to(export.parent), atomic(export) as draft:
        _export_checkpoint(run, trained_in, int(place.name.removeprefix("step-")), draft)
        (draft / _SOURCE).write_bytes(state)
        (draft / _LABELS_CHECKED).touch()
    return Found(export, run)


def _export_checkpoint(folder: RunFolder, trained_in: RunFolder, step: int, draft: Path) -> None:
    # Here, since torch takes seconds to import and `submit` needs it for nothing else.
    from raytrain.tasks.registry import create_task
    from raytrain.training.export import write_model
    from raytrain.training.shareable import write_withheld

    job = with_model_found(folder, _job_of(folder, trained_in))
    fitted = [line for line in read_json_lines(trained_in.metrics) if line["step"] == step and "threshold" in line]
    task = create_task(job.replace({"model.threshold": fitted[-1]["threshold"]}) if fitted else job)
    task.model_folder = starting_model(job, task.model_folder)
    checkpoint = Checkpoints(trained_in).with_verified_weights(step)
    write_withheld(draft, write_model(task, _labels(folder, trained_in, task), checkpoint, draft))


def _job_of(folder: RunFolder, trained_in: RunFolder) -> Job:
    """With the storage in which the run lies now."""
    job = folder.read_job().replace({"name": folder.path.name, "storage": location(folder.path.parent)})
    if trained_in == folder:
        return job
    return job.replace(SweepState.read(folder).settings_of(_trial(folder, trained_in)))


def _trial(sweep: RunFolder, trained_in: RunFolder) -> Trial:
    return SweepState.read(sweep).trials[int(trained_in.path.name) - 1]


def _labels(folder: RunFolder, trained_in: RunFolder, task: "Task") -> object:
    """Those that the checkpoint was trained with. Earlier releases stored them only in the export."""
    if trained_in.labels.exists():
        return read_record(trained_in.labels, _Labels).labels
    if (folder.model / EXPORT_RECORD).exists() and (trained_in == folder or _has_winners_corpus(folder, trained_in)):
        return read_record(folder.model / EXPORT_RECORD, _Labels).labels
    from raytrain.data.prepare import prepare
    from raytrain.tasks.registry import create_task

    def training_rows(own: "Task") -> "Split":
        job = with_files_found(folder, own.job)
        return prepare(job, own.for_job(job), folder.cache).splits["train"]

    base = task
    if trained_in != folder:  # A trial may read the same files otherwise.
        base = create_task(with_model_found(folder, _job_of(folder, folder)))
        base.model_folder = starting_model(base.job, base.model_folder)
    if training_rows(base).digest != folder.digests()["train"]:
        raise UserError(
            f"{folder.path}: data.train has changed, so the labels of its checkpoints are unknown; "
            "put back the rows that it was trained on"
        )
    return training_rows(task).labels


def _has_winners_corpus(sweep: RunFolder, trained_in: RunFolder) -> bool:
    best = sweep.read_result().get("best") if sweep.result.exists() else None
    own = _trial(sweep, trained_in).values
    differing = (key for key in own if not best or own[key] != best["values"].get(key))
    return all(has_trait(key, Trait.SAME_CORPUS) for key in differing)
