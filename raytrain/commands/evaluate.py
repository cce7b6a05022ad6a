"""`raytrain evaluate`: a trained model's scores on some data, in this process."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from raytrain.commands.given import as_sources
from raytrain.data.sources import find_files
from raytrain.errors import UserError, did_you_mean
from raytrain.inference.labelled import (
    AllMistakes,
    Rows,
    RowsChanged,
    describe_change,
    find_again,
    held_out_rows,
    prepared,
    reading_of,
    require_labels,
)
from raytrain.inference.output import check_output, write_output
from raytrain.inference.predictor import Trained, open_trained
from raytrain.inference.slices import Slices
from raytrain.job.keys import Values
from raytrain.reporting.terminal import open_terminal
from raytrain.results import ScoredOn, Scores, Threshold, label_rows
from raytrain.storage.origin import places_of_data
from raytrain.storage.paths import locate
from raytrain.storage.run_folder import FORMAT
from raytrain.tasks.outcome import Outcome
from raytrain.training.evaluation import Evaluator, best_threshold
from raytrain.training.run import Run
from raytrain.training.tally import Sample, Tally, intervals, is_labelled
from raytrain.training.world import World, local_world


def evaluate(
    model: str,
    data: object,
    validation: object,
    values: Values,
    *,
    owns_process: bool,
    mistakes: str | None = None,
    by: str | None = None,
    least: Mapping[str | None, float] | None = None,
) -> Scores:
    """`least` has the lowest score that passes for each metric. None stands for the main one."""
    with ExitStack() as stack:
        terminal = stack.enter_context(open_terminal(owns_process=owns_process))
        trained = open_trained(model, values)
        world = stack.enter_context(local_world(trained.task.job, owns_process=owns_process))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        named = _own_rows(model, trained) if data is None else Rows(as_sources(data, "data", scratch))
        try:
            rows, run = find_again(trained, named, scratch / "data", values)
        except RowsChanged as error:
            raise UserError(f"{error}; name the data to score, as in: raytrain evaluate {model} test.jsonl") from None
        if rows.split != named.split:
            terminal.say(f"Warning: {model}: {describe_change(named)}")
        labels, metric = run.corpus.splits["test"].labels, run.selection_metric()
        searches = run.task.has_threshold(labels) and metric != "loss"
        if validation is not None and not searches:
            raise UserError("--validation: it is only used to choose a threshold, and this model has none")
        held_out = _own_validation(trained) if validation is None else as_sources(validation, "validation", scratch)
        tuned_on = Rows(held_out, reading=reading_of(trained.run) if trained.run and validation is None else {})
        tuning = prepared(trained, tuned_on, scratch / "validation", values) if searches and held_out else None
        listed = None if mistakes is None else locate(mistakes, run.job.storage_options)
        if listed:
            inputs = [file for source in (*rows.sources, *held_out) for file in find_files(source, "DATA", run.job)]
            check_output(listed, inputs, "--mistakes")

        gates, slices = _gates(run, least or {}), None if by is None else Slices(run, by)
        evaluator = Evaluator(run, "test", world)  # First, since it may need another model for a while.
        network, sample, wrong = trained.load(world.device), Sample(), AllMistakes(run)

        def see(outcomes: dict[int, Outcome]) -> None:
            for outcome in filter(is_labelled, outcomes.values()):
                sample.add(outcome)
            if listed:
                wrong.see(outcomes)
            if slices:
                slices.see(outcomes)

        scores = evaluator.score(network, see)
        require_labels(scores, metric, rows)
        found: Scores = {
            "intervals": _intervals(run, sample, scores),
            "threshold": tuning and _best_threshold(tuning, run, network, world),
            "data": run.corpus.summary()["test"],
        }
        if named.split:
            found["scored_on"] = ScoredOn(files=rows.sources, split=rows.split)
        if slices:
            found |= {"by": by, "slices": list(slices.scored())}
        if gates:
            found["fell_short"] = {name: bar for name, bar in gates.items() if not scores.get(name, -math.inf) >= bar}
        if listed:
            write_output(listed, wrong.surest_first(), "--mistakes")
            found["mistakes"] = {"output": str(listed), "rows": len(wrong)}
    return {"format": FORMAT, "metric": metric, **scores, **found}


def _gates(run: Run, least: Mapping[str | None, float]) -> dict[str, float]:
    names, main = run.task.metric_names(run.corpus.splits["test"].labels), run.main_score()
    for name in least.keys() - {None, *names}:
        raise UserError(
            f"--fail-under: there is no score '{name}' of which more is better; {did_you_mean(str(name), names)}"
        )
    return {name or main: bar for name, bar in sorted(least.items(), key=lambda each: each[1])}  # The higher of two.


def _own_rows(model: str, trained: Trained) -> Rows:
    if not (rows := trained.run and held_out_rows(trained.run)):
        lack = "the run has no test or validation set" if trained.run else "it is not a run"
        raise UserError(f"{model}: {lack}, so name the data to score, as in: raytrain evaluate {model} test.jsonl")
    return rows


def _own_validation(trained: Trained) -> list[str]:
    """The run's, if it had files for it and they can be found from here."""
    if not trained.run or not isinstance(own := (job := trained.run.read_job()).data.validation, list | dict):
        return []
    sources = places_of_data(trained.run, own if isinstance(own, list) else next(iter(own.values())))[0]
    try:
        return [source for source in sources if find_files(source, "data.validation", job)]
    except UserError:
        return []


def _intervals(run: Run, sample: Sample, scores: Scores) -> dict[str, list[float]]:
    """Of the metrics. Those of the labels' F1 go into `scores`."""
    labels = run.corpus.splits["test"].labels
    names = run.task.metric_names(labels)

    def score(tally: Tally) -> dict[object, float]:
        found = tally.scores(run.task, labels)
        return dict(
            [*((name, found[name]) for name in names), *((key, row["f1"]) for key, row in label_rows(found).items())]
        )

    found = intervals(sample, score)
    for key, row in label_rows(scores).items():
        row["f1_interval"] = found.get(key)
    return {name: found[name] for name in names}


def _best_threshold(tuning: Run, scored: Run, network: nn.Module, world: World) -> Threshold:
    metric, own = scored.selection_metric(), scored.job.model.threshold
    curve = Evaluator(tuning, "test", world).score_at(network)
    if metric not in curve[0.5]:
        raise UserError(f"--validation: its rows have no labels for {metric}")
    best = best_threshold(curve, metric, own)
    scores = Evaluator(scored, "test", world).score_at(network, [best])[best]
    return {
        "chosen_on": tuning.job.data.train,
        "best": best,
        "validation": [[threshold, each[metric]] for threshold, each in curve.items()],
        "scores": {name: value for name, value in scores.items() if isinstance(value, float)},
    }
