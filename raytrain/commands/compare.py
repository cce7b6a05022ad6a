"""`raytrain compare`: the keys that differ, the stored scores, and a paired test of each model against the first."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from raytrain.commands.given import as_sources
from raytrain.data.sources import CORPUS, named_validation_splits
from raytrain.errors import UserError
from raytrain.inference.labelled import (
    SPLIT,
    Rows,
    RowsChanged,
    check_files,
    describe_change,
    find_again,
    held_out_rows,
    places_of,
    prepared,
    require_labels,
)
from raytrain.inference.predictor import Trained, open_trained
from raytrain.job.core import has_trait
from raytrain.job.credentials import without_credentials
from raytrain.job.keys import Trait, Values, flatten, is_within
from raytrain.reporting.terminal import open_terminal
from raytrain.results import (
    Change,
    Comparison,
    LabelChange,
    Paired,
    RunResult,
    Scores,
    headlines,
    label_rows,
    scored_splits,
)
from raytrain.storage.run_folder import FORMAT
from raytrain.tasks.outcome import Outcome
from raytrain.training.evaluation import Evaluator
from raytrain.training.run import Run
from raytrain.training.tally import Sample, Tally, is_labelled, paired_intervals, slim
from raytrain.training.world import World, local_world

_CHANGED_BY_EXPORT = ("model.name", "train.precision")

_Key = tuple[str, str]


class _Scored(NamedTuple):
    run: Run
    rows: dict[tuple[str, int], Outcome]
    """By `file:line`, and by order within a line."""

    @property
    def metric_names(self) -> list[str]:
        return self.run.task.metric_names(self.run.corpus.splits[SPLIT].labels)

    def scores(self, tally: Tally) -> Scores:
        return tally.scores(self.run.task, self.run.corpus.splits[SPLIT].labels)

    def figures(self, tally: Tally) -> dict[str | _Key, float]:
        """The metrics, and each label's F1."""
        scores = self.scores(tally)
        labels: dict[str | _Key, float] = {key: row["f1"] for key, row in label_rows(scores).items()}
        return labels | {name: scores[name] for name in self.metric_names if name in scores}


def compare(names: Sequence[str], data: object, values: Values, *, owns_process: bool) -> Comparison:
    if len(names) < 2:
        raise UserError("name two or more runs, as in: raytrain compare runs/first runs/second")
    with ExitStack() as stack:
        stack.enter_context(open_terminal(owns_process=owns_process))
        models = [open_trained(name, values) for name in names]
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        rows = _common_rows(models, values) if data is None else Rows(as_sources(data, "data", scratch))
        if len({model.task.job.task for model in models}) > 1:
            rows = "the models are for different tasks"
        comparison = Comparison(
            format=FORMAT,
            models=list(names),
            keys=_differing_keys(models),
            scores=[_stored_scores(model) for model in models],
            scored_on=None,
            paired=[],
            unpaired_because=rows if isinstance(rows, str) else None,
            warnings=list(_unlike_splits(names, models)),
        )
        if isinstance(rows, str):
            return comparison
        finder = next((place for place, model in enumerate(models) if model.run), 0)
        values = {**models[finder].search_keys, **values}  # Every model searches the same passages.
        try:
            found, own = find_again(models[finder], rows, scratch / "found", values)
        except RowsChanged as error:
            return comparison | {"unpaired_because": f"{error}; name rows with --data"}
        if found.split != rows.split:
            comparison["warnings"].append(f"{names[finder]}: {describe_change(rows)}")
        world = stack.enter_context(local_world(models[0].task.job, owns_process=owns_process))
        runs = [
            own if place == finder else prepared(model, found, scratch / str(place), values)
            for place, model in enumerate(models)
        ]
        first, *others = (_score(model, run, found, world) for model, run in zip(models, runs, strict=True))
        comparison["scored_on"] = {"files": found.sources, "split": found.split}
        comparison["paired"] = [_pair(first, other) for other in others]
    return comparison


def _unlike_splits(names: Sequence[str], models: Sequence[Trained]) -> Iterator[str]:
    """Stored scores stand side by side as if they were of the same rows."""
    digests: dict[str, dict[str, str]] = defaultdict(dict)
    for name, model in zip(names, models, strict=True):
        if model.run:
            stored, sets = model.run.digests(), named_validation_splits(model.run.read_job().data)
            splits = {each: each for each in ("validation", "test", CORPUS)} | {
                f"validation {key}": sets[key] for key in sets
            }
            for title, split in splits.items():
                digests[title] |= {name: stored[split]} if split in stored else {}
    for title, own in digests.items():
        if others := [name for name, digest in own.items() if digest != next(iter(own.values()))]:
            first, listed = next(iter(own)), ", ".join(others)
            yield f"{first} has different {title} rows from {listed}, so their stored scores there do not compare"


def _common_rows(models: Sequence[Trained], values: Values) -> Rows | str:
    """Or why there are none. Rows that only one run held out may be among the training rows of another."""
    held_out = [held_out_rows(model.run) for model in models if model.run]
    if not held_out or not (first := held_out[0]):
        return "there is no test or validation set; name rows with --data"
    if any(not rows or rows.digest != first.digest for rows in held_out):
        return "the runs held out different rows; name some with --data"
    try:
        check_files(first, models[0], values)
    except UserError as error:
        return f"{error}; name rows with --data"
    return first


def _result(model: Trained) -> RunResult | None:
    """None for a checkpoint too, since the run's scores are those of its export."""
    run = model.run
    return run.read_result() if run and model.export == run.model and run.result.exists() else None


def _differing_keys(models: Sequence[Trained]) -> dict[str, list[object]]:
    """Of a sweep, the winner's. An export knows only some of its job, so with one, only those keys are compared."""
    jobs, results = [], list(map(_result, models))
    are_sweeps = all(result and "best" in result for result in results)
    ignored = ("name", "storage") if are_sweeps else ("name", "storage", "tune")
    for model, result in zip(models, results, strict=True):
        job = model.run.read_job() if model.run else model.task.job
        job = job.replace(result["best"]["values"]) if result and "best" in result else job
        keys = flatten(job.model_dump() | {"task_options": without_credentials(job.task_options, "task_options")})
        jobs.append({key: value for key, value in keys.items() if not is_within(key, ignored)})
    names = dict.fromkeys(key for job in jobs for key in job)
    if not all(model.run for model in models):
        names = dict.fromkeys(key for key in names if has_trait(key, Trait.EXPORTED) and key not in _CHANGED_BY_EXPORT)
    found = {key: [job.get(key) for job in jobs] for key in names}
    return {key: own for key, own in found.items() if any(value != own[0] for value in own)}


def _stored_scores(model: Trained) -> dict[str, dict[str, float]]:
    if not (result := _result(model)):
        return {}
    splits = scored_splits(result).items()
    return {title: {name: own[name] for name in headlines(own, result["metric"])} for title, own in splits}


def _score(model: Trained, run: Run, rows: Rows, world: World) -> _Scored:
    scored, seen = _Scored(run, {}), Counter[str]()

    def see(outcomes: dict[int, Outcome]) -> None:
        for place, outcome in zip(places_of(run, list(outcomes)), outcomes.values(), strict=True):
            scored.rows[place, seen[place]] = slim(outcome)
            seen[place] += 1

    scores = Evaluator(run, SPLIT, world).score(model.load(world.device), see)
    require_labels(scores, "loss", rows)
    return scored


def _pair(first: _Scored, other: _Scored) -> Paired:
    places = [place for place in first.rows if place in other.rows]
    rows = [[each.rows[place] for place in places] for each in (first, other)]
    if not all(any(map(is_labelled, own)) for own in rows):
        raise UserError("the models can read no labelled row in common; raytrain evaluate shows what each leaves out")
    before, after = first.scores(Sample(rows[0]).tally()), other.scores(Sample(rows[1]).tally())
    intervals = paired_intervals(rows[0], rows[1], first.figures, other.figures)
    names = [name for name in first.metric_names if name in intervals]
    chosen = first.run.selection_metric()
    metrics = [
        Change(metric=name, before=before[name], after=after[name], interval=intervals[name])
        for name in headlines({name: before[name] for name in names}, chosen if chosen in names else names[0])
    ]
    old, new = label_rows(before), label_rows(after)
    labels = [
        LabelChange(
            kind=key[0], label=key[1], metric="f1", before=row["f1"], after=new[key]["f1"], interval=intervals.get(key)
        )
        for key, row in old.items()
        if key in new and row["f1"] != new[key]["f1"]
    ]
    labels.sort(key=lambda change: change["before"] - change["after"])
    left_out = len(first.rows.keys() | other.rows.keys()) - len(places)
    return Paired(rows=len(places), left_out=left_out, metrics=metrics, labels=labels)
