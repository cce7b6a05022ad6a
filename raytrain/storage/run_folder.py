"""The folder of a run: what lies where, and whether a job may continue it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.keys import flatten, is_within
from raytrain.storage.files import copy, downloaded, read_json, remove, remove_unfinished, write_json, write_text
from raytrain.storage.lease import locked
from raytrain.storage.paths import AnyPath, files_below, locate, reason, stamp

FORMAT = 1
EXPORT_RECORD = "raytrain.json"
"""In an export: what `predict` and `evaluate` need to read rows as training did."""
NEUTRAL_KEYS = (
    *("name", "storage", "storage_options", "scaling", "track", "data.max_rejected"),
    *("train.max_tokens", "train.gradient_checkpointing", "train.compile", "train.cuda_graphs"),
    *("train.log_every", "train.save_every", "train.save_minutes", "train.keep_last"),
    *("train.detect_anomaly", "train.profile", "tune.keep", "tune.concurrency"),
)
"""These change how fast or how loudly a run goes, but not what it learns."""
_COMPARED_BY_CONTENT = ("data.train", "data.validation", "data.test")
_BUDGET_KEYS = ("tune.trials", "tune.minutes", "tune.confirm_seeds")


def _entry(name: str) -> Any:
    return property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    path: AnyPath

    log = _entry("train.log")
    metrics = _entry("metrics.jsonl")
    restarts = _entry("restarts.jsonl")
    checkpoints = _entry("checkpoints")
    profile = _entry("profile")
    model = _entry("model")
    adapter = _entry("adapter")
    predictions = _entry("test_predictions.jsonl")
    mistakes = _entry("mistakes.json")
    findings = _entry("findings.json")
    job = _entry("job.yaml")
    result = _entry("result.json")
    report = _entry("report.html")
    tensorboard = _entry("tensorboard")
    trackers = _entry("trackers.json")
    trials = _entry("trials")
    ledger = _entry("sweep.json")
    scratch = _entry(".ray")

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(locate(job.storage, job.storage_options).absolute() / job.name)

    @property
    def cache(self) -> AnyPath:
        return self.path.parent / ".prepared"

    @property
    def is_run(self) -> bool:
        return bool((self.path / "run.json").exists() and self.job.exists())

    def trial(self, number: int) -> "RunFolder":
        return RunFolder(self.trials / f"{number:03d}")

    def read_job(self) -> Job:
        with downloaded(self.job) as local:
            return Job.load(local)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path))
            except OSError as error:
                raise UserError(f"storage: cannot write to {self.path}: {reason(error)}") from None
            remove_unfinished(self.path)
            yield

    def begin(self, command: str, job: Job, digests: Mapping[str, str]) -> None:
        """Record the job, unless the folder holds the work of a different one. A new budget reopens a sweep."""
        identity = self.path / "run.json"
        if self.result.exists() or self.ledger.exists() or files_below(self.checkpoints):
            if not identity.exists():
                raise UserError(f"{self.path} holds files that raytrain did not write; choose another name")
            stored = read_json(identity)
            check_format(stored, identity)
            before = _recipe(stored["command"], self.read_job(), stored["data"])
            now = _recipe(command, job, digests)
            changed = [key for key in before | now if before.get(key) != now.get(key)]
            budget = ("tune.confirm_seeds",) if job.tune.scheduler == "pbt" else _BUDGET_KEYS
            if refused := [key for key in changed if key not in budget]:
                changes = "".join(f"\n  {key}: {before.get(key)} -> {now.get(key)}" for key in refused)
                raise UserError(
                    f"{self.path} holds a different run:{changes}\n"
                    "To start afresh, give it another name with name=NEW, or delete that folder."
                )
            if changed:
                remove(self.result)
        write_json(identity, {"format": FORMAT, "command": command, "data": digests})
        write_text(self.job, job.to_yaml())

    def copy_findings(self, *files: AnyPath) -> None:
        for file in files:
            remove(self.path / file.name)
            if stamp(file).size:
                copy(file, self.path / file.name)


def check_format(stored: Mapping[str, Any], path: AnyPath) -> None:
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}, from a newer raytrain; upgrade to open it")


def _recipe(command: str, job: Job, digests: Mapping[str, str]) -> dict[str, Any]:
    free = (*NEUTRAL_KEYS, *_COMPARED_BY_CONTENT, *(() if command == "tune" else ("tune",)))
    keys = {key: value for key, value in flatten(job.model_dump()).items() if not is_within(key, free)}
    return {
        "command": command,
        **keys,
        **{f"the content of data.{name}": digest for name, digest in digests.items()},
    }
