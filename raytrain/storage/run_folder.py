"""The folder of a run: what lies where, and whether a job may continue it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypeVar, cast

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from raytrain.errors import DamagedFile, UserError
from raytrain.job import Job
from raytrain.job.core import keys_with, starting_values
from raytrain.job.keys import Trait, Values, flatten, is_within, value_at
from raytrain.job.migrate import resolved_job, stated_job
from raytrain.job.yaml_file import read_mapping
from raytrain.results import RunResult
from raytrain.storage import files, migrate
from raytrain.storage.lease import locked
from raytrain.storage.paths import AnyPath, files_below, locate, location, stamp, uri_of

FORMAT = 1
EXPORT_RECORD = "raytrain.json"
"""In an export: what `predict` and `evaluate` need to read rows as training did."""
MODEL_FILES = ("model.name", *keys_with(Trait.FILE))
"""The keys, beside those of the data, that may name a file or a folder."""
_CONTENT = "the content of data."
_T = TypeVar("_T")


class _Entry:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: type) -> AnyPath:
        return folder.path / self._name


class _Identity(TypedDict):
    """`run.json`"""

    command: str
    data: dict[str, str]
    working_folder: NotRequired[str]
    """Where the relative paths in `job.yaml` start."""
    folder: NotRequired[str]
    """Where the run was when its command last ran."""
    chosen: NotRequired[dict[str, object]]
    """The run's value of each key that may be `auto` in `job.yaml`."""


@dataclass(frozen=True)
class RunFolder:
    path: AnyPath

    log = _Entry("train.log")
    transcript = _Entry("terminal.log")
    status = _Entry("status.json")
    stop = _Entry(".stop")
    metrics = _Entry("metrics.jsonl")
    restarts = _Entry("restarts.jsonl")
    extensions = _Entry("extensions.jsonl")
    start = _Entry("start.json")
    checkpoints = _Entry("checkpoints")
    profile = _Entry("profile")
    model = _Entry("model")
    adapter = _Entry("adapter")
    predictions = _Entry("test_predictions.jsonl")
    mistakes = _Entry("mistakes.json")
    findings = _Entry("findings.json")
    job = _Entry("job.yaml")
    result = _Entry("result.json")
    earlier_result = _Entry("earlier-result.json")
    """A sweep that has been given more to do keeps its result here, until it has finished again."""
    labels = _Entry("labels.json")
    report = _Entry("report.html")
    tensorboard = _Entry("tensorboard")
    wandb = _Entry("wandb")
    mlflow = _Entry("mlflow.db")
    """Only a run that a Ray job began with no `MLFLOW_TRACKING_URI` has this file."""
    trackers = _Entry("trackers.json")
    trials = _Entry("trials")
    heads = _Entry("heads")
    """The heads that a sweep has fitted on frozen encoders."""
    annotations = _Entry("annotations")
    """The rows with what a starting model said of them, such as their mined negatives."""
    sweep = _Entry("sweep.json")
    identity = _Entry("run.json")
    scratch = _Entry(".ray")
    """Only a run that an earlier release left when it was killed has this folder."""
    experiment = _Entry("ray_tune")
    searcher = _Entry("searcher.pkl")
    """A sweep has this file only if it uses a searcher of Ray Tune's."""

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(locate(job.storage, job.storage_options).absolute() / job.name)

    @property
    def cache(self) -> AnyPath:
        return self.path.parent / ".prepared"

    @property
    def is_run(self) -> bool:
        return self.identity.exists() and self.job.exists()

    @property
    def has_work(self) -> bool:
        return self.result.exists() or self.sweep.exists() or bool(files_below(self.checkpoints))

    @property
    def is_finished(self) -> bool:
        return self.result.exists() and not self.earlier_result.exists()

    def trial(self, number: int) -> "RunFolder":
        return RunFolder(self.trials / f"{number:03d}")

    def read_job(self) -> Job:
        """Returns the job as it runs, with the values that the run chose."""
        job, chosen = self._stored_job(), self._chosen()
        return job.replace(chosen).resolved() if chosen else resolved_job(job)

    def read_stated_job(self) -> Job:
        return self._stored_job() if self._chosen() else stated_job(self._stored_job())

    def _identity(self) -> _Identity:
        return read_record(self.identity, _Identity)

    def _chosen(self) -> Values | None:
        return self._identity().get("chosen") if self.identity.exists() else None

    def _stored_job(self) -> Job:
        with files.downloaded(self.job) as local:
            return Job.build(read_mapping(local, model=Job)[0], {})

    def stored_result(self) -> RunResult:
        return read_record(self.result, RunResult)

    def read_result(self) -> RunResult:
        """The result names this folder's own model, also if the run was copied or moved here."""
        result = self.stored_result()
        result["model"] = location(self.model.absolute())
        if "ray_experiment" in result:
            result["ray_experiment"] = uri_of(self.experiment.absolute())
        return result

    def results_before_extensions(self) -> list[RunResult]:
        return [line["result"] for line in files.read_json_lines(self.extensions) if line["result"]]

    def working_folders(self) -> list[Path]:
        """Where the relative paths in its job may start, the likeliest first."""
        stored, storage = self._identity().get("working_folder"), locate(self._stored_job().storage)
        here = _above(self.path, storage)  # A project is often moved or copied whole.
        first = Path(stored) if stored else _above(self.first_place(), storage)
        return list(dict.fromkeys(filter(None, [here, first, Path.cwd()])))

    def first_place(self) -> AnyPath | None:
        """Where the run was when its command last ran."""
        stored = self._identity().get("folder")
        return locate(stored) if stored else migrate.first_place(self)

    @contextmanager
    def locked(self, timeout: float = 0) -> Iterator["RunFolder"]:
        """The folder to write to, for as long as this run holds it."""
        with ExitStack() as stack:
            with files.writing_to(self.path):
                held = RunFolder(stack.enter_context(locked(self.path, timeout)))
            files.remove_unfinished(self.path)
            yield held

    def digests(self) -> dict[str, str]:
        """Returns a digest of each split's rows, as they were when the run began."""
        return self._identity()["data"]

    def changes(self, command: str, job: Job, digests: Mapping[str, str]) -> dict[str, tuple[object, object]]:
        """The stored and the new value of all that differs and bears on the work that the folder holds."""
        if not self.has_work:
            return {}
        if not self.identity.exists():
            raise UserError(f"{self.path} holds files that raytrain did not write; choose another name")
        stored, earlier = self._identity(), self.read_job()
        before, now = _recipe(stored["command"], earlier, stored["data"]), _recipe(command, job, digests)
        return {
            key: (before.get(key), now.get(key))
            for key in before | now
            if before.get(key) != now.get(key)
            and not migrate.holds_credential(earlier, key)
            and not (key in MODEL_FILES and self._is_same_file(before.get(key), now.get(key)))
        }

    def _is_same_file(self, before: object, now: object) -> bool:
        """The same file has another relative name when the command runs in another folder."""
        if not (isinstance(before, str) and isinstance(now, str) and Path(now).expanduser().exists()):
            return False
        earlier = (folder / Path(before).expanduser() for folder in self.working_folders())
        return next((each.samefile(Path(now).expanduser()) for each in earlier if each.exists()), False)

    def begin(self, command: str, job: Job, digests: Mapping[str, str], stated: Job | None = None) -> None:
        """Record the job, unless the folder holds the work of a different one. A new budget reopens a sweep."""
        if changed := self.changes(command, job, digests):
            # A population has one size from its first generation to its last.
            budget = ["tune.confirm_seeds"] if job.tune.scheduler == "pbt" else keys_with(Trait.BUDGET)
            if refused := [key for key in changed if key not in budget]:
                changes = "".join(f"\n  {_describe_change(key, *changed[key])}" for key in refused)
                raise UserError(
                    f"{self.path} holds a different run:{changes}\n"
                    "To start afresh, give it another name with name=NEW, or delete that folder."
                )
            if self.is_finished:
                files.copy(self.result, self.earlier_result)
        self.store_job(command, job, digests, stated or job)

    def store_job(self, command: str, job: Job, digests: Mapping[str, str], stated: Job) -> None:
        chosen = {key: value_at(job, key) for key in starting_values() if key != "model.name"}  # `stated` has it.
        places = {"working_folder": str(Path.cwd()), "folder": str(self.path)}
        printable = {name: place for name, place in places.items() if place.isprintable()}  # JSON holds only Unicode.
        write_record(self.identity, {"command": command, "data": digests, **printable, "chosen": chosen})
        files.write_text(self.job, stated.to_yaml())

    def copy_findings(self, *lists: AnyPath) -> None:
        for file in lists:
            files.remove(self.path / file.name)
            if stamp(file).size:
                files.copy(file, self.path / file.name)


def write_record(path: AnyPath, record: Mapping[str, object]) -> None:
    files.write_json(path, {"format": FORMAT, **record})


def read_record(path: AnyPath, kind: type[_T], newest: int = FORMAT) -> _T:
    """A JSON file of raytrain's own. `kind` is a `TypedDict` or a pydantic model, whose context is `path`."""
    stored = files.read_json(path)
    if not (isinstance(stored, dict) and isinstance(stored.get("format"), int)):
        raise DamagedFile(str(path), "it does not name its format")
    if stored["format"] > newest:
        raise UserError(f"{path} has format {stored['format']}, from a newer raytrain; upgrade to open it")
    try:
        checked = TypeAdapter(kind).validate_python(stored, context=path)
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedFile(str(path), f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    return cast(_T, stored) if isinstance(checked, dict) else checked  # As stored, with its keys in their order.


def _above(run: AnyPath | None, storage: AnyPath) -> Path | None:
    """The folder from which a relative `storage` leads to the run."""
    if not (isinstance(run, Path) and isinstance(storage, Path)):
        return None
    parts = Path(os.path.normpath(run.absolute())).parent.parts
    depth = len(parts) - len(storage.parts)
    return Path(*parts[:depth]) if depth > 0 and parts[depth:] == storage.parts else None


def _describe_change(key: str, before: object, now: object) -> str:
    """Digests mean nothing to a reader."""
    return f"{key} has changed" if key.startswith(_CONTENT) else f"{key}: {before} -> {now}"


def _recipe(command: str, job: Job, digests: Mapping[str, str]) -> dict[str, object]:
    free = [*keys_with(Trait.NEUTRAL), *keys_with(Trait.DATA), *(() if command == "tune" else ("tune",))]
    keys = {key: value for key, value in flatten(job.resolved().model_dump()).items() if not is_within(key, free)}
    return {
        "command": command,
        **keys,
        **{f"{_CONTENT}{name}": digest for name, digest in digests.items()},
    }
