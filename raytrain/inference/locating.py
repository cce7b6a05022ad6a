"""From the name of a run, a sweep, a checkpoint or an export to a folder that holds an ordinary model."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from raytrain.errors import DamagedFile, UserError
from raytrain.job import Job
from raytrain.search.state import SweepState
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import atomic, read_json_lines, writing_to
from raytrain.storage.paths import AnyPath, location
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder, read_record

EXPORTED_CHECKPOINTS = ".exported"
"""In a storage. A model stays there when its checkpoint is pruned, so a run that started from it can resume."""
_STATE, _SOURCE = "state.json", "checkpoint.json"


class ExportRecord(BaseModel):
    job: dict[str, object]
    labels: object
    fixed_schema: bool = False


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
    return Found(run.model, run)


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
    if (export / EXPORT_RECORD).exists() and state in (None, (export / _SOURCE).read_bytes()):
        return Found(export, run if run.is_run else None)
    if state is None:
        steps = ", ".join(f"step-{step:08d}" for step in Checkpoints(trained_in).steps())
        raise UserError(f"{place}: there is no such checkpoint; the run has {steps or 'none'}")
    if not run.is_run:
        raise UserError(f"{place}: a checkpoint can be used only inside its run's folder, which has its job")
    with writing_to(export.parent), atomic(export) as draft:
        _export_checkpoint(run, trained_in, int(place.name.removeprefix("step-")), draft)
        (draft / _SOURCE).write_bytes(state)
    return Found(export, run)


def _export_checkpoint(folder: RunFolder, trained_in: RunFolder, step: int, draft: Path) -> None:
    # Here, since torch takes seconds to import and `submit` needs it for nothing else.
    from raytrain.data.prepare import prepare
    from raytrain.tasks.registry import create_task
    from raytrain.training.export import write_model

    job = folder.read_job()
    if trained_in != folder:
        job = job.replace(SweepState.read(folder).trials[int(trained_in.path.name) - 1].values)
    fitted = [line for line in read_json_lines(trained_in.metrics) if line["step"] == step and "threshold" in line]
    task = create_task(job.replace({"model.threshold": fitted[-1]["threshold"]}) if fitted else job)
    task.model_folder = starting_model(job, task.model_folder)
    if trained_in == folder and (folder.model / EXPORT_RECORD).exists():
        labels = read_record(folder.model / EXPORT_RECORD, ExportRecord).labels
    else:  # Until there is an export, only the training rows tell which label each output stands for.
        split = prepare(job, task, folder.cache).splits["train"]
        if trained_in == folder and split.digest != folder.digests()["train"]:
            raise UserError(f"{folder.path}: data.train has changed, so the labels of its checkpoints are unknown")
        labels = split.labels
    write_model(task, labels, Checkpoints(trained_in).with_verified_weights(step), draft)
