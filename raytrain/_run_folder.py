"""The folder of a run: what lies where, who may write it, and whether a job may continue it."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raytrain._errors import UserError
from raytrain._files import read_json, remove, remove_unfinished, write_json, write_text
from raytrain._keys import flatten
from raytrain.job import Job

FORMAT = 1
# These change how fast or how loudly a run goes, but not what it learns. Data is compared by content.
_FREE_KEYS = (
    *("name", "storage", "scaling.", "data.train", "data.validation", "data.test"),
    *("train.max_tokens", "train.gradient_checkpointing", "train.compile", "train.cuda_graphs"),
    *("train.log_every", "train.save_every", "train.keep_last", "train.detect_anomaly", "train.profile"),
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        if "://" in job.storage:
            raise UserError(f"storage: '{job.storage}' is a URI; only a folder on a mounted disk can be used")
        return cls(Path(job.storage).expanduser().absolute() / job.name)

    @property
    def cache(self) -> Path:
        return self.path.parent / ".prepared"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def profile(self) -> Path:
        return self.path / "profile"

    @property
    def restarts(self) -> Path:
        return self.path / "restarts.jsonl"

    @property
    def predictions(self) -> Path:
        return self.path / "test_predictions.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def trials(self) -> Path:
        return self.path / "trials"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with its process, so a killed run's name is free at once."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self.path} is in use by a live run; choose another name") from None
        except OSError as error:
            raise UserError(f"storage: cannot write to {self.path}: {error.strerror}") from None
        try:
            remove_unfinished(self.path)
            yield
        finally:
            lock.release()

    def begin(self, command: str, job: Job, digests: Mapping[str, str]) -> None:
        """Record the job, unless the folder holds the work of a different one."""
        identity, job_file = self.path / "run.json", self.path / "job.yaml"
        if self.result.exists() or any(self.path.glob("**/checkpoints/step-*")):
            if not identity.exists():
                raise UserError(f"{self.path} holds files that raytrain did not write; choose another name")
            stored = read_json(identity)
            check_format(stored, identity)
            before = _recipe(stored["command"], Job.load(job_file), stored["data"])
            now = _recipe(command, job, digests)
            if changed := [key for key in before | now if before.get(key) != now.get(key)]:
                changes = "".join(f"\n  {key}: {before.get(key)} -> {now.get(key)}" for key in changed)
                raise UserError(
                    f"{self.path} holds a different run:{changes}\n"
                    "To start afresh, choose another name, or delete that folder."
                )
        write_json(identity, {"format": FORMAT, "command": command, "data": digests})
        write_text(job_file, job.to_yaml())

    def copy_findings(self, *files: Path) -> None:
        for file in files:
            remove(self.path / file.name)
            if file.stat().st_size:
                shutil.copyfile(file, self.path / file.name)


def check_format(stored: Mapping[str, Any], path: Path) -> None:
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}, from a newer raytrain; upgrade to open it")


def _recipe(command: str, job: Job, digests: Mapping[str, str]) -> dict[str, Any]:
    free = _FREE_KEYS if command == "tune" else (*_FREE_KEYS, "tune.")
    keys = {key: value for key, value in flatten(job.model_dump()).items() if not key.startswith(free)}
    return {
        "command": command,
        **keys,
        **{f"the content of data.{split}": digests[split] for split in digests},
    }
