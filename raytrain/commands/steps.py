"""The steps before training that `train`, `tune` and `check` share: loading the task, and storing the job."""

from raytrain.cluster.connection import Connection
from raytrain.data.store import LOST_LABELS, REJECTED
from raytrain.data.trained_rows import store_trained_rows
from raytrain.errors import UserError
from raytrain.inference.locating import starting_model
from raytrain.job import Job
from raytrain.job.core import DEFAULT_MODEL
from raytrain.job.keys import AUTO
from raytrain.job.migrate import DEFAULT_MODELS
from raytrain.reporting.findings import warnings_about
from raytrain.reporting.terminal import Terminal
from raytrain.results import StoredFindings
from raytrain.storage.run_folder import RunFolder, write_record
from raytrain.tasks.contract import Task
from raytrain.tasks.registry import create_task
from raytrain.training.run import Run


def load_task(job: Job, cluster: Connection) -> Task:
    """The job's task, with its starting model within every node's reach."""
    if job.model.name == AUTO:  # Stated from here on, so that `job.yaml` and `best.yaml` name the model.
        if not job.tune.models and job.spec.answers_in_text and not job.has_own_task:
            raise UserError(f"model.name: {job.task} has no default model; name one, such as {job.spec.model}")
        name = job.tune.models[0] if job.tune.models else _default_model(RunFolder.of(job))
        job = job.replace({"model.name": name})
    task = create_task(job)
    task.model_folder = starting_model(job, task.model_folder)
    if (start := task.warm_start_file) and not start.exists():
        raise UserError(f"model.warm_start.path: there is no file {start}")
    return cluster.shared(task)


def _default_model(folder: RunFolder) -> str:
    """A run that has begun keeps the default that it began with."""
    begun = folder.read_job().model.name if folder.is_run and folder.has_work else DEFAULT_MODEL
    return begun if begun in DEFAULT_MODELS else DEFAULT_MODEL


def begin(command: str, run: Run, terminal: Terminal) -> None:
    """Store the job and what was found in its data, unless the folder holds a different run."""
    findings = StoredFindings(metric=run.selection_metric(), data=run.corpus.summary(), remedies=run.task.remedies)
    run.folder.begin(command, run.job, run.digests, run.task.stated)
    store_trained_rows(run.job, run.corpus, run.folder)
    run.folder.copy_findings(run.corpus.folder / REJECTED, run.corpus.folder / LOST_LABELS)
    write_record(run.folder.findings, findings)
    for line in warnings_about(findings["data"], run.folder.path):
        terminal.say(line)
