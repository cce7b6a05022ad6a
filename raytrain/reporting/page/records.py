"""What a run's folder holds so far."""

from dataclasses import dataclass

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.job.keys import MODEL
from raytrain.results import Extension, Restart, RunResult, Scores, Start, StoredFindings, TrialSummary
from raytrain.search.state import SweepState
from raytrain.storage import migrate
from raytrain.storage.files import read_json_lines
from raytrain.storage.run_folder import RunFolder, read_record


@dataclass(frozen=True)
class Curves:
    """The two kinds of line in `metrics.jsonl`."""

    training: list[Scores]
    validation: list[Scores]

    @classmethod
    def read(cls, folder: RunFolder) -> "Curves":
        lines = read_json_lines(folder.metrics)
        return cls([line for line in lines if "loss" in line], [line for line in lines if "validation" in line])


class TrialRecord(TrialSummary):
    curves: Curves


@dataclass(frozen=True)
class Records:
    job: Job
    model: str
    """A sweep's starting model is that of the trial that leads."""
    findings: StoredFindings
    result: RunResult | None
    mistakes: dict[str, object] | None
    restarts: list[Restart]
    trials: list[TrialRecord] | None
    """It is None unless the run is a sweep."""
    leader: TrialRecord | None
    curves: Curves
    """A sweep's curves are those of the trial that leads."""
    start: Start | None
    extensions: list[Extension]

    @property
    def metric(self) -> str:
        return self.findings["metric"]

    @classmethod
    def read(cls, folder: RunFolder) -> "Records":
        if not (folder.is_run and folder.findings.exists()):
            raise UserError(f"{folder.path}: it is not a run's folder, or its data is still being prepared")
        sweep = SweepState.read(folder)
        trials: list[TrialRecord] = [
            {**trial.summary(), "curves": Curves.read(folder.trial(trial.number))} for trial in sweep.trials
        ]
        result = folder.read_result() if folder.result.exists() else None
        first = (
            sweep.trials[result["best"]["number"] - 1]
            if result and "best" in result and folder.is_finished
            else sweep.leader()
        )
        leader, job = trials[first.number - 1] if first else None, _shown_job(folder)
        start = (folder.trial(first.number) if first else folder).start
        return cls(
            job,
            str(first.values.get(MODEL, job.model.name)) if first else job.model.name,
            read_record(folder.findings, StoredFindings),
            result,
            read_record(folder.mistakes, dict[str, object]) if folder.mistakes.exists() else None,
            read_json_lines(folder.restarts),
            trials or None,
            leader,
            leader["curves"] if leader else Curves.read(folder),
            read_record(start, Start) if start.exists() else None,
            read_json_lines(folder.extensions),
        )


def _shown_job(folder: RunFolder) -> Job:
    """The job is shown with the name and the storage that the run has now."""
    job, place = migrate.shown_job(folder.read_job()), folder.path.absolute()
    moved = {} if folder.first_place() in (None, place) else {"storage": str(place.parent)}
    return job.model_copy(update={"name": place.name, **moved})
