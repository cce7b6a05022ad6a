"""What a sweep searches, and where in a trial it is judged."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrain._errors import UserError
from raytrain._keys import flatten
from raytrain._run_folder import RunFolder
from raytrain.job import Dimension, Job
from raytrain.training._run import Run
from raytrain.training._schedule import warmup_steps

REDUCTION = 3
"""At each rung, the best third of the trials go on, for three times as long."""
_FIRST_RUNG = 0.2
_DEFAULT_RANGES = {"train.encoder_lr": (1e-6, 3e-4), "train.head_lr": (2e-5, 5e-3)}
_SEARCHABLE = ("train.", "model.dropout", "extraction.augment.", "extraction.drop_negative_spans")


def own_values(job: Job) -> dict[str, Any]:
    return flatten(job.model_dump())


def search_space(job: Job) -> dict[str, Dimension]:
    """By default the two rates, in ranges that reach well past the job's own values."""
    own = own_values(job)
    return job.tune.space or {
        key: Dimension(log_uniform=[min(low, own[key] / 3), max(high, own[key] * 3)])
        for key, (low, high) in _DEFAULT_RANGES.items()
        if own[key]
    }


def check_sweep(run: Run) -> None:
    run.selection_metric()
    if "validation" not in run.corpus.splits:
        raise UserError("data.validation: a sweep needs validation data to choose its winner")
    for key, dimension in search_space(run.job).items():
        if not key.startswith(_SEARCHABLE) or key == "train.metric":
            raise UserError(f"tune.space: {key} cannot be searched, as the trials share their data and metric")
        for value in dimension.choice or dimension.log_uniform or dimension.uniform or ():
            try:
                run.job.replace({key: value})
            except UserError as error:
                raise UserError(f"tune.space: {error}") from None


def first_rung(run: Run) -> float:
    """As a share of a trial's steps. No trial is judged during its warm-up."""
    return min(max(_FIRST_RUNG, warmup_steps(run.job.train, run.steps) / run.steps), 1.0)


def rung_steps(run: Run, first: float) -> dict[int, float]:
    """The share of the trial that each step of judgement stands for."""
    shares = [first * REDUCTION**rung for rung in range(math.ceil(math.log(1 / first, REDUCTION)))]
    return {step: share for share in shares if (step := math.ceil(share * run.steps)) < run.steps}


def trial_folder(sweep: Run, number: int) -> RunFolder:
    return RunFolder(sweep.folder.trials / f"{number:03d}")


def trial_run(sweep: Run, number: int, values: Mapping[str, Any]) -> Run:
    alone = {"scaling": {}, "train.eval_at_start": False}
    return replace(sweep.with_values({**values, **alone}), folder=trial_folder(sweep, number))
