"""What commands return and store. A `TypedDict` here is a plain dict at run time, and its JSON file has its keys."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12.

Scores = dict[str, Any]
"""`rows`, `loss`, and whatever the task's `metrics` returns."""
OutputRows = list[dict[str, Any]]
"""Rows of input, each with its `prediction` or an `error`."""
RunState = Literal["running", "finished", "failed", "stopped"]
TrialStatus = Literal["running", "finished", "stopped", "failed"]
_HEADLINES = {"accuracy", "macro_f1", "mcc", "pearson", "spearman", "bleu", "chrf", "exact_match", "perplexity"}
_HEADLINES |= {"rmse", "mae", "token_accuracy", "rouge1", "rouge2", "rougeL", "answered", "answered_accuracy"}
_HEADLINES |= {"map", "ndcg_at_10", "mrr", "recall_at_10", "margin"}


class Validation(TypedDict):
    validation: Scores
    validation_sets: NotRequired[dict[str, Scores]]
    threshold: NotRequired[float]
    """What `model.threshold` was for these scores, if it was fitted."""


class Figures(TypedDict):
    """Means over the steps since the last line, and the memory of the fullest worker."""

    loss: float
    grad_norm: float | None
    step_seconds: float
    reader_wait_seconds: float
    rows_per_step: float
    rows_per_second: float
    tokens_per_second: float
    padding_share: float
    peak_allocated_bytes: NotRequired[int]
    peak_reserved_bytes: NotRequired[int]
    peak_resident_bytes: NotRequired[int]
    loss_scale: NotRequired[float]
    skipped_steps: NotRequired[int]


class TrainingLine(Figures):
    """A line of `metrics.jsonl`. Its other kind is a `Validation` with a `step`."""

    step: int
    total_steps: int
    epoch: float
    encoder_lr: float
    head_lr: float


class Progress(BaseModel):
    """All of a run's state but its tensors. Rows and randomness follow from the step."""

    step: int = 0
    skipped_steps: int = 0
    first_loss: float | None = None
    baseline: Validation | None = None
    best: Validation | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0

    @property
    def chosen_step(self) -> int:
        return self.step if self.best_step is None else self.best_step


class SplitSummary(TypedDict):
    """`data.store.Findings` explains the counts."""

    rows: int
    rejected: int
    past_limit: int
    truncated: int
    windowed: int
    duplicates: int
    shared_with_train: int
    lost_labels: dict[str, int]
    remarks: dict[str, int]
    examples: dict[str, list[str]]
    tokens: dict[str, int]
    label_counts: dict[str, int]
    gold_labels: int
    learnable_labels: int
    best_recall: float | None
    unlabelled: NotRequired[int]
    doubts: NotRequired[list[str]]
    left_out: NotRequired[dict[str, int]]
    unread_fields: NotRequired[dict[str, int]]
    unread_files: NotRequired[list[str]]


class StoredFindings(TypedDict):
    """`findings.json`"""

    metric: str
    data: dict[str, SplitSummary]
    remedies: dict[str, str]


class Start(TypedDict):
    """`start.json`: what became of the starting model's modules, and of its labels if it had any."""

    unused: list[str]
    fresh: list[str]
    kept: NotRequired[list[str]]
    added: NotRequired[list[str]]
    dropped: NotRequired[list[str]]


class Change(TypedDict):
    """A score on the same rows, before and after."""

    metric: str
    before: float
    after: float
    interval: list[float] | None
    """The central 95% of `after - before`, from a paired bootstrap."""


class Restart(TypedDict):
    cause: str
    step: int
    time: float
    max_tokens: NotRequired[int]


class Pace(BaseModel):
    """What a trial's work costs, in seconds, as measured while it ran."""

    start: float
    """Loading the model, which takes about as long as saving it."""
    step: float
    evaluation: float
    """Scoring all validation rows."""
    ending: float
    """The export, the test and the report, if this trial wins."""
    whole: float
    """The trial, from its start to its last planned step."""


class ModelSummary(TypedDict):
    """A starting model, as a sweep measured it before any trial."""

    name: str
    frozen_score: float | None
    """The validation score with a head fitted on the frozen encoder, if the task fits one."""
    step_seconds: float | None
    milliseconds: float | None
    """For the answer to one row."""
    megabytes: float | None
    ruled_out: str | None


class Spread(TypedDict):
    """The validation scores of one setting on each fold and seed."""

    trial: int
    scores: list[float]
    mean: float
    deviation: float
    folds: int | None
    seeds: int | None


class Average(TypedDict):
    """The mean of several trials' weights."""

    trials: list[int]
    score: float
    exported: bool


class TrialSummary(TypedDict):
    number: int
    values: dict[str, object]
    derived: NotRequired[dict[str, object]]
    """The values that follow from those, such as its model's default rates."""
    role: NotRequired[Literal["survey", "final"] | None]
    cut_short: NotRequired[bool]
    """Whether the deadline ended it before its last planned step."""
    status: TrialStatus
    error: str | None
    confirms: int | None
    start_seconds: float | None
    steps: int
    score: float | None
    curve: list[dict[str, int | float]]


class SeedScores(TypedDict):
    trial: int
    scores: list[float]


class Confirmation(TypedDict):
    trials: list[SeedScores]
    rival: int
    lead: float
    noise: float
    exceeds_noise: bool


class Margin(TypedDict):
    """The winner beside another trial, at the last step that both reached."""

    trial: int
    values: dict[str, object]
    """The other trial's values, where they differ from the winner's."""
    step: int
    winner: float | None
    other: float | None
    """It is None if the other trial failed."""


class SweepSummary(TypedDict, total=False):
    best: TrialSummary
    cost_in_runs: float
    starting_trial: int | None
    """The one with the job's own values. A sweep with a deadline may have had no time for it."""
    gain: Margin | None
    """The margin over the job's own values, unless they won."""
    neighbours: list[Margin]
    """The nearest trials that differ from the winner in one rate alone."""
    at_edge: list[str]
    confirmation: Confirmation | None
    trials: list[TrialSummary]
    models: list[ModelSummary]
    spreads: list[Spread]
    """The winner's comes first."""
    average: Average
    minutes: float
    """How much of `tune.minutes` was used."""
    ray_experiment: str
    """The folder that `ray.tune.ExperimentAnalysis` opens."""


class RunResult(SweepSummary):
    """`result.json`. Only a sweep has the keys of `SweepSummary`."""

    format: int
    steps: int
    stopped_early: bool
    skipped_steps: int
    restarts: list[Restart]
    model: str
    model_step: int
    metric: str
    data: dict[str, SplitSummary]
    baseline: Scores | None
    validation: Scores | None
    validation_sets: NotRequired[dict[str, Scores]]
    validation_changes: NotRequired[dict[str, Change]]
    """How each named set's score has changed since step 0. Only a drop has an interval."""
    fitted_threshold: NotRequired[float]
    """The export's `model.threshold`, if it was fitted on validation."""
    fitted_values: NotRequired[dict[str, object]]
    """The export's other job keys that were fitted on validation."""
    test: Scores | None
    timeline: NotRequired[dict[str, float]]
    """The seconds of each phase, in the command that finished the run."""


class Leftover(TypedDict):
    path: str
    what: str
    bytes: int


class Extension(TypedDict):
    """A line of `extensions.jsonl`: at `step`, the run's length changed from `planned` to `steps`."""

    step: int
    planned: int
    steps: int
    time: float
    result: RunResult | None
    """What it had finished with, if it had."""


class CorpusDraws(TypedDict):
    source: str
    rows: int
    drawn: int


class MemoryPlan(TypedDict):
    """The memory of the fullest worker: on its GPU, or in main memory if it has none."""

    strategy: str
    needed_bytes: dict[str, int]
    """An estimate for each strategy."""
    room_bytes: int | None
    """It is None for a GPU of another machine, whose size Ray does not tell."""
    cheapest: str | None
    """Of the strategies that fit, the one that sends the least between workers."""


class TrainingPlan(TypedDict):
    steps: int
    steps_per_epoch: int
    batch_size: int
    encoder_lr: float
    head_lr: float
    workers: int | None
    device: str | None
    collators: int | None
    waits_for: str | None
    parameters: int
    disk_bytes: int
    memory: MemoryPlan | None
    mixture: list[CorpusDraws] | None


class RowPreview(TypedDict):
    at: str
    input: str
    answer: str


class CheckResult(TypedDict):
    format: int
    task: str
    preview: list[RowPreview]
    written: list[str]
    data: dict[str, SplitSummary]
    remedies: dict[str, str]
    lists: list[str]
    plan: TrainingPlan


class PredictionSummary(TypedDict):
    output: str
    rows: int
    errors: int
    truncated: int
    first_error: str | None


class ModelFigures(TypedDict):
    score: float
    bytes: int
    """Of its weights' files."""
    seconds: float
    """For one row."""


class ExportResult(TypedDict):
    folder: str
    weights: str
    metric: str
    rows: int
    threads: int
    original: ModelFigures
    exported: ModelFigures


class Threshold(TypedDict):
    """Part of what `evaluate` returns."""

    chosen_on: list[str]
    best: float
    validation: list[list[float]]
    scores: dict[str, float]


class ScoredOn(TypedDict):
    files: list[str]
    split: str | None
    """It is set if the rows are a run's own."""


class Slice(TypedDict):
    """The rows that have one value in the column that `evaluate --by` names."""

    value: str | None
    scores: dict[str, float]
    intervals: dict[str, list[float]]


class LabelChange(Change):
    kind: str
    label: str


class Paired(TypedDict):
    """One model against the first, on the rows that both can read."""

    rows: int
    left_out: int
    metrics: list[Change]
    labels: list[LabelChange]
    """The labels whose F1 changed, from the largest gain to the largest loss."""


class Comparison(TypedDict):
    format: int
    models: list[str]
    keys: dict[str, list[object]]
    """The job keys that differ, with each model's value."""
    scores: list[dict[str, dict[str, float]]]
    """Each model's stored scores, by split."""
    scored_on: ScoredOn | None
    paired: list[Paired]
    unpaired_because: str | None
    warnings: list[str]


def headlines(scores: Mapping[str, object], metric: str) -> list[str]:
    """The names of the few scores that are worth a line, `metric` first."""
    shown = [name for name in scores if name in _HEADLINES or (name.endswith("_f1") and "macro" not in name)]
    return [name for name in dict.fromkeys([metric, *shown]) if isinstance(scores.get(name), int | float)]


def is_averaged(result: RunResult) -> bool:
    """Tells whether the export is the mean of several trials."""
    return "average" in result and result["average"]["exported"]


def exceeds_chance(change: Change) -> bool:
    low, high = change["interval"] or (0, 0)
    return low > 0 or high < 0


def objective(scores: Scores, metric: str) -> float:
    """The metric, signed so that higher is better."""
    return float(-scores[metric] if metric == "loss" else scores[metric])


def numbers_in(figures: Mapping[str, object], prefix: str = "") -> dict[str, float]:
    return {prefix + name: value for name, value in figures.items() if isinstance(value, int | float)}


def label_rows(scores: Scores) -> dict[tuple[str, str], Scores]:
    """The rows of `per_label`, by kind and label. Only extraction has kinds."""
    rows: dict[tuple[str, str], Scores] = {}
    for name, entry in scores["per_label"].items() if isinstance(scores.get("per_label"), dict) else ():
        if isinstance(entry, dict):  # A user's task may mean something else by that name.
            is_row = isinstance(entry.get("f1"), float)
            rows |= {("", name): entry} if is_row else {(name, label): row for label, row in entry.items()}
    return rows


def scored_splits(result: RunResult) -> dict[str, Scores]:
    """A result's scores, by the title of their split."""
    sets = {f"Validation {name}": scores for name, scores in result.get("validation_sets", {}).items()}
    splits = {"Before training": result["baseline"], "Validation": None if sets else result["validation"]}
    return {title: scores for title, scores in (splits | sets | {"Test": result["test"]}).items() if scores}
