"""`raytrain submit`: pack what the job needs from this machine into a folder, and run it as a Ray job."""

import importlib.util
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from raytrain.cluster.hub_token import hub_token_for
from raytrain.cluster.jobs_api import MOST_BYTES, JobsApi
from raytrain.cluster.requirements import check_installed
from raytrain.cluster.session import check_storage_lasts
from raytrain.data.formats.parallel import with_targets
from raytrain.data.sources import find_files
from raytrain.data.trained_rows import record_files, starting_run
from raytrain.errors import UserError
from raytrain.inference.locating import find_model
from raytrain.job import Job
from raytrain.job.core import has_trait, keys_with
from raytrain.job.keys import AUTO, Trait, flatten, value_at
from raytrain.job.migrate import DEFAULT_MODELS
from raytrain.job.yaml_file import read_mapping
from raytrain.reporting.terminal import printable
from raytrain.storage.files import copy
from raytrain.storage.paths import SENT, files_below, locate, uri_of
from raytrain.storage.run_folder import RunFolder

_JOB_FILE = "submitted-job.yaml"
_COMMANDS = ("status {}", "logs {} --follow", "stop {}", "fetch {}")
_SHIPPED = (".py", ".html", ".css")


def submit(command: str, job: Job, address: str, runtime_env: Path | None, *, detach: bool) -> int:
    """Returns the job's exit status."""
    check_storage_lasts(job, submitting=True)
    settings, api = read_mapping(runtime_env)[0] if runtime_env else {}, JobsApi(address)
    run = uri_of(RunFolder.of(job).path)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        pack_job(job, folder := Path(scratch, "job"))
        if warning := check_installed(api.installed(settings), job):
            print(printable(warning), file=sys.stderr)
        metadata = {"name": job.name, "folder": run}
        job_id = api.submit(["raytrain", command, _JOB_FILE], folder, settings, metadata, hub_token_for(job))
    commands = "".join(f"\n  raytrain {each.format(shlex.quote(run))}" for each in _COMMANDS)
    print(printable(f"Submitted {job_id}. From any machine that sees the storage:{commands}"), file=sys.stderr)
    try:
        if not detach:
            return api.follow(job_id)
        print(job_id, flush=True)
        return api.wait_for_start(job_id)
    except KeyboardInterrupt:
        print(printable(f"\nThe run goes on without this command:{commands}"), file=sys.stderr)
        return 130


def pack_job(job: Job, folder: Path) -> None:
    """The job file, raytrain itself, the user's own modules, and the local data and model if they are small."""
    classes = [name for name in (job.task, job.tune.search, job.tune.scheduler, *job.tune.callbacks) if ":" in name]
    for module in {"raytrain", *(name.partition(":")[0].partition(".")[0] for name in classes)} - {"ray"}:
        _copy_module(module, folder)
    packer = _Packer(folder)
    values: dict[str, Any] = {"data": job.data.model_dump()}
    for key, sources in flatten(values).items():
        if isinstance(sources, list) and has_trait(key, Trait.DATA):
            section, _, name = key.removeprefix("data.").partition(".")
            packed = [path for source in sources for path in packer.data(source, key, job)]
            (values["data"][section] if name else values["data"])[name or section] = packed
    if job.model.name == AUTO:  # The cluster chooses, since this machine may not see which model the run began with.
        for model in filter(Path.is_dir, map(Path, DEFAULT_MODELS)):
            packer.take(files_below(model), model, "model.name")
    else:
        values["model.name"] = packer.model(job.model.name, job)
    if job.tune.models and "model.name" not in job.tune.space:
        values["tune.models"] = [packer.model(name, job) for name in job.tune.models]
    for key in keys_with(Trait.FILE):
        name = value_at(job, key)
        if isinstance(name, str) and isinstance(path := locate(name), Path) and packer.take([path], path, key):
            values[key] = str(_inside(path))
    (folder / _JOB_FILE).write_text(job.replace(values).to_yaml(), encoding="utf-8")


class _Packer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._room = MOST_BYTES - sum(file.stat().st_size for file in files_below(folder))

    def model(self, name: str, job: Job) -> str:
        """What stands for the model on the cluster. Of a run, only its export travels."""
        export = find_model(model).export if (model := Path(name).expanduser()).is_dir() else None
        if not (isinstance(export, Path) and self.take(files_below(export), model, "model.name")):
            return name
        if (job.data.shares or job.data.folds) and (run := starting_run(job.replace({"model.name": name}))):
            # So that its training rows stay out of the shares.
            self.take([file for file in record_files(run) if isinstance(file, Path)], model, "model.name")
        return str(_inside(export))

    def data(self, source: str, key: str, job: Job) -> list[str]:
        """What stands for `source` on the cluster."""
        path = locate(source)
        if not isinstance(path, Path):
            return [source]
        try:
            files = [file for file in find_files(source, key, job) if isinstance(file, Path)]
        except UserError:
            if Path(source).is_absolute():  # It may be on a mount that only the cluster has.
                return [source]
            raise
        read = [file for file in with_targets(files, job.data) if isinstance(file, Path)]
        named = [path] if job.data.weights else files  # A weight belongs to a whole entry.
        return [str(_inside(file)) for file in named] if self.take(read, path, key) else [source]

    def take(self, files: list[Path], named: Path, key: str) -> bool:
        """Returns False for what is too large, but has an absolute path that the cluster may share."""
        if not files or not all(file.is_file() for file in files):
            raise UserError(f"{key}: there is no file at {named}")
        size = sum(file.stat().st_size for file in files if not (self._folder / _inside(file)).exists())
        if size > self._room:
            if named.is_absolute():
                return False
            raise UserError(
                f"{key}: with {named}, more than {MOST_BYTES // 2**20} MiB would be uploaded with the job. "
                "Put it where the cluster can read it, and give its URI or absolute path."
            )
        self._room -= size
        for file in files:
            copy(file, self._folder / _inside(file))
        return True


def _inside(path: Path) -> Path:
    """The path in the upload stays as near to the user's own as it can, since errors name it."""
    whole = Path(os.path.normpath(path.absolute()))
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else Path(SENT, *whole.parts[1:])


def _copy_module(name: str, folder: Path) -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not (spec := importlib.util.find_spec(name)):
        return  # It may be installed on the cluster.
    for source in map(Path, spec.submodule_search_locations or ()):
        for file in (file for file in source.rglob("*") if file.suffix in _SHIPPED and file.is_file()):
            copy(file, folder / name / file.relative_to(source))
    if not spec.submodule_search_locations and spec.origin:
        copy(Path(spec.origin), folder / Path(spec.origin).name)
