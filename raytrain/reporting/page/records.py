"""What a run's folder holds so far."""

from dataclasses import dataclass
from typing import Any

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.storage.files import read_json, read_json_lines
from raytrain.storage.paths import AnyPath
from raytrain.storage.run_folder import RunFolder, check_format

Line = dict[str, Any]


@dataclass(frozen=True)
class Curves:
    training: list[Line]
    validation: list[Line]

    @classmethod
    def read(cls, folder: RunFolder) -> "Curves":
        lines = read_json_lines(folder.metrics)
        return cls([line for line in lines if "loss" in line], [line for line in lines if "validation" in line])


@dataclass(frozen=True)
class Records:
    job: Job
    findings: dict[str, Any]
    result: dict[str, Any] | None
    mistakes: dict[str, Any] | None
    restarts: list[Line]
    trials: list[Line] | None
    """None unless it is a sweep. Each has its `steps` and `score` so far, and its `curves`."""
    curves: Curves
    """Of a sweep, those of the trial that leads."""

    @property
    def metric(self) -> str:
        return str(self.findings["metric"])

    @property
    def leader(self) -> Line | None:
        return _leader(self.trials or [])

    @classmethod
    def read(cls, folder: RunFolder) -> "Records":
        if not (folder.is_run and (findings := _stored(folder.findings))):
            raise UserError(f"{folder.path}: it is not a run's folder, or its data is still being prepared")
        ledger = _stored(folder.ledger)
        trials = ledger and [_trial(folder, trial) for trial in ledger["trials"]]
        leader = _leader(trials or [])
        return cls(
            folder.read_job(),
            findings,
            _stored(folder.result),
            _stored(folder.mistakes),
            read_json_lines(folder.restarts),
            trials,
            leader["curves"] if leader else Curves.read(folder),
        )


def _stored(path: AnyPath) -> Any:
    if not path.exists():
        return None
    check_format(stored := read_json(path), path)
    return stored


def _trial(sweep: RunFolder, trial: Line) -> Line:
    last = trial["curve"][-1] if trial["curve"] else {"step": 0, "score": None}
    return trial | {"steps": last["step"], "score": last["score"], "curves": Curves.read(sweep.trial(trial["number"]))}


def _leader(trials: list[Line]) -> Line | None:
    judged = [trial for trial in trials if trial["curve"] and trial["status"] != "failed" and not trial["confirms"]]
    return max(judged, key=lambda trial: (trial["curve"][-1]["share"], trial["curve"][-1]["merit"]), default=None)
