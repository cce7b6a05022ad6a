"""The record of a sweep's trials, for `result.json`, `trials.csv` and the terminal."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel


class Trial(BaseModel):
    number: int
    values: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    steps: int = 0
    score: float | None = None
    """The selection metric: the best one if the trial finished, else the latest."""
    error: str | None = None


def format_values(values: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
    )


def describe(trial: Trial, metric: str) -> str:
    outcome = trial.error or f"at step {trial.steps:,} with {metric} {trial.score:.4f}"
    return f"trial {trial.number}  {format_values(trial.values)}  {trial.status} {outcome}"


def as_csv(trials: Sequence[Trial], metric: str) -> str:
    keys = list(trials[0].values)
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["trial", "status", "steps", metric, *keys, "error"])
    for trial in trials:
        writer.writerow(
            [trial.number, trial.status, trial.steps, trial.score, *map(trial.values.get, keys), trial.error]
        )
    return table.getvalue()
