"""A command's result in words: the plan, the scores, and where the model is."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import PurePosixPath

import orjson
from rich.table import Column

from raytrain.data.store import LOST_LABELS, REJECTED
from raytrain.errors import counted
from raytrain.reporting.causes import errors_by_cause
from raytrain.reporting.findings import describe_split, split_warnings, thin_validation
from raytrain.reporting.learning import fall_from_start, learning_warnings
from raytrain.reporting.terminal import shortened, tabulate
from raytrain.reporting.trials import (
    describe_spreads,
    edge_warnings,
    format_values,
    is_one_setting,
    seed_verdict,
    sweep_findings,
)
from raytrain.results import (
    Change,
    CheckResult,
    MemoryPlan,
    PredictionSummary,
    RunResult,
    ScoredOn,
    Scores,
    Slice,
    exceeds_chance,
    headlines,
    is_averaged,
    label_rows,
    scored_splits,
)
from raytrain.storage.run_folder import RunFolder

_LISTED = {REJECTED: "row that is left out", LOST_LABELS: "lost label, cut text or flagged row"}
_PREDICTIONS_SHOWN = 3
_LABEL_WIDTH = 48
_PREVIEW_WIDTH = 200


def describe_check(result: CheckResult) -> Iterator[str]:
    yield f"task: {result['task']}"
    for row in result["preview"]:
        yield f"  {row['at']}: {_one_line(row['input'])}"
        yield from [f"    -> {_one_line(row['answer'])}"] if row["answer"] else ()
    yield ""
    for name, split in result["data"].items():
        yield from map(str, describe_split(name, split, result["remedies"]))
        yield ""
    yield from thin_validation(result["data"])
    plan = result["plan"]
    yield "plan"
    yield f"  {plan['steps']:,} steps of {plan['batch_size']:,} rows; {plan['steps_per_epoch']:,} in an epoch"
    yield f"  learning rates: encoder_lr {plan['encoder_lr']:g}, head_lr {plan['head_lr']:g}"
    for corpus in plan["mixture"] or ():
        yield f"  {corpus['source']}: {corpus['drawn']:,} draws from {corpus['rows']:,} rows"
    if plan["device"]:
        yield f"  workers: {plan['workers']} on {plan['device'].upper()}"
        yield f"  processes that build batches (scaling.collators): {plan['collators']} for each worker"
    else:
        yield f"  Warning: this machine or cluster has no room now for {plan['waits_for']}"
    yield f"  {plan['parameters'] / 1e6:,.1f} M parameters"
    yield f"  disk for the checkpoints, the model and the prepared rows: about {plan['disk_bytes'] / 1e9:,.2f} GB"
    yield from _describe_memory(plan["memory"]) if plan["memory"] else ()
    yield from (f"Every {_LISTED[PurePosixPath(path).name]} is listed in {path}" for path in result["lists"])
    yield from (f"Written to {path}" for path in result["written"])


def _describe_memory(memory: MemoryPlan) -> Iterator[str]:
    needs, room, own, cheapest = memory["needed_bytes"], memory["room_bytes"], memory["strategy"], memory["cheapest"]
    has = "" if room is None else f" of the {room / 1e9:,.1f} GB available"
    yield f"  memory for each worker: about {needs[own] / 1e9:,.1f} GB{has}, with scaling.strategy={own}"
    if room is None:
        yield "    with others: " + ", ".join(f"{name} {needs[name] / 1e9:,.1f} GB" for name in needs if name != own)
    elif not cheapest:
        yield (
            "  Warning: no strategy fits. Raise scaling.workers and use fsdp, set train.lora.rank or "
            "train.gradient_checkpointing=true, or lower train.max_tokens"
        )
    elif needs[own] > room:
        yield f"  Warning: that does not fit. Set scaling.strategy={cheapest}: about {needs[cheapest] / 1e9:,.1f} GB"
    elif cheapest != own:
        yield f"    scaling.strategy={cheapest} fits too, and sends less between the workers"


def _one_line(text: str) -> str:
    return (text if len(text) <= _PREVIEW_WIDTH else text[: _PREVIEW_WIDTH - 3] + "...").replace("\n", "\\n")


def summarise(result: RunResult, folder: RunFolder) -> Iterator[str]:
    if folder.predictions.exists():
        yield "Predictions for the first test rows:"
        with folder.predictions.open("rb") as file:
            for row in map(orjson.loads, islice(file, _PREDICTIONS_SHOWN)):
                yield "  " + shortened(row["input"])
                yield "    -> " + shortened(_brief(row["prediction"]))
    if (best := result.get("best")) and not is_one_setting(result):
        values, trials = format_values(best["values"]), counted(len(result["trials"]), "trial")
        yield f"Best of {trials}: {values} (validation {result['metric']} {best['score']:.4f})"
        yield from sweep_findings(result)
        yield from (f"Warning: {text}" for text in edge_warnings(result))
        yield from seed_verdict(result)
        yield f"To train it again: raytrain train {folder.path / 'best.yaml'}"
    yield from describe_spreads(result)
    if result["stopped_early"]:
        cause = "the time was up" if best and best.get("cut_short") else "train.patience was reached"
        yield f"Stopped early at step {result['steps']:,}: {cause}."
    if result["skipped_steps"]:
        yield f"{result['skipped_steps']:,} of {result['steps']:,} steps overflowed in fp16, and were skipped."
    for split, scores in scored_splits(result).items():
        figures = "  ".join(f"{name} {scores[name]:.4f}" for name in headlines(scores, result["metric"]))
        yield f"{split} ({counted(scores['rows'], 'row')}): {figures}" if figures else f"{split}: no labels to score"
    if "fitted_threshold" in result:
        yield f"The model predicts what has a confidence above {result['fitted_threshold']:g}, chosen on validation."
    yield from (f"Warning: {text}" for text in learning_warnings(result, folder))
    yield from describe_changes(result.get("validation_changes", {}))
    if (earlier := folder.results_before_extensions()) and earlier[-1]["model_step"] == result["model_step"]:
        yield "The added steps gave no better validation score, so the earlier model is kept."
    which = "best checkpoint" if result["validation"] else "last checkpoint"
    which = "mean of the best trials" if is_averaged(result) else which
    which = "worse than the starting model" if fall_from_start(result, folder) else which
    yield f"Model ({which}, step {result['model_step']:,} of {result['steps']:,}): {result['model']}"
    yield f"Report: {folder.report}"


def describe_changes(changes: Mapping[str, Change]) -> Iterator[str]:
    for name, change in changes.items():
        yield f"Before and after training, {name}: {change['metric']} {change['before']:.4f} -> {change['after']:.4f}"
    yield from (f"Warning: {text}" for text in forgetting_warnings(changes))


def forgetting_warnings(changes: Mapping[str, Change]) -> Iterator[str]:
    for name, change in changes.items():
        if exceeds_chance(change):
            yield (
                f"the model got worse on {name}: {change['metric']} {describe_gain(change)}. "
                "If it has forgotten, add rows like these to data.train, or lower the learning rates."
            )


def describe_gain(change: Change) -> str:
    interval = _interval(" (95% interval {:+.4f} to {:+.4f})", change["interval"])
    return f"{change['after'] - change['before']:+.4f}{interval}"


def describe_evaluation(result: Scores) -> Iterator[str]:
    metric = result["metric"]
    if rows := [_label_cells(key, row) for key, row in label_rows(result).items()]:
        columns = [Column(max_width=_LABEL_WIDTH, overflow="fold"), *(Column(justify="right") for _ in range(4))]
        yield from tabulate([["", " gold", "precision", "recall", "F1", "95% interval of F1"], *rows], *columns)
        yield ""
    for title, total, causes in errors_by_cause(result):
        yield f"{title}: {total:,}"
        width = len(f"{total:,}")
        yield from (f"  {count:>{width},}  {count / total:4.0%}  {cause}" for cause, count in causes.items())
        yield ""
    of = f" of {describe_rows(result['scored_on'])}" if "scored_on" in result else ""
    yield f"Scored on {counted(result['rows'], 'row')}{of}"
    yield from split_warnings({"data": result["data"]})
    for name in headlines(result, metric):
        yield f"{name} {result[name]:.4f}" + _interval(
            " (95% interval {:.4f} to {:.4f})", result["intervals"].get(name)
        )
    if "calibration_error" in result:
        yield f"calibration_error {result['calibration_error']:.4f} (the mean gap between confidence and accuracy)"
    if slices := result.get("slices"):
        yield from ["", *_describe_slices(result["by"], slices, metric), ""]
    for name, least in result.get("fell_short", {}).items():
        yield (
            f"Failed: {name} is {result[name]:.6g}, below {least:g}"
            if name in result
            else f"Failed: no row has a {name}"
        )
    if chosen := result["threshold"]:
        yield (
            f"The best threshold on {', '.join(chosen['chosen_on'])} is {chosen['best']:g}. "
            f"With model.threshold={chosen['best']:g}, {metric} here is {chosen['scores'][metric]:.4f}."
        )
    if listed := result.get("mistakes"):
        if listed["rows"]:
            yield f"The wrong rows ({listed['rows']:,}) are in {listed['output']}, the most confident first"
        else:
            yield f"No row is wrong, so {listed['output']} is empty"


def _describe_slices(column: str, slices: Sequence[Slice], metric: str) -> Iterator[str]:
    names = list(dict.fromkeys(name for each in slices for name in headlines(each["scores"], metric)))
    rows = [
        [
            each["value"] or "(none)",
            f"{each['scores']['rows']:,}",
            *(f"{each['scores'][name]:.4f}" if name in each["scores"] else "" for name in names),
            _interval("{:.4f} to {:.4f}", next(iter(each["intervals"].values()), None)),
        ]
        for each in slices
    ]
    main = next((name for each in slices for name in each["intervals"]), metric)
    columns = [Column(max_width=_LABEL_WIDTH, overflow="fold"), *(Column(justify="right") for _ in ["rows", *names])]
    yield from tabulate([[column, "rows", *names, f"95% interval of {main}"], *rows], *columns)


def _label_cells(key: tuple[str, str], row: Scores) -> list[str]:
    gold, scores = f"{row['correct'] + row['missed']:,}", (f"{row[name]:.3f}" for name in ("precision", "recall", "f1"))
    return [" ".join(filter(None, key)), gold, *scores, _interval("{:.3f} to {:.3f}", row["f1_interval"])]


def _interval(form: str, bounds: Sequence[float] | None) -> str:
    """Resampling rows that are all right, or all wrong, gives no width, which would read as certainty."""
    return form.format(*bounds) if bounds and bounds[0] < bounds[1] else ""


def describe_rows(rows: ScoredOn) -> str:
    files = ", ".join(rows["files"])
    if rows["split"] == "validation":
        return f"the validation set (from {files}), which chose the model, so the scores are optimistic"
    return f"the test set (from {files})" if rows["split"] else files


def describe_predictions(summary: PredictionSummary) -> Iterator[str]:
    yield f"{summary['rows']:,} rows are in {summary['output']}"
    if summary["errors"]:
        yield f"Warning: {summary['errors']:,} have an error and no prediction, such as {summary['first_error']}"
    if summary["truncated"]:
        yield f"Warning: {summary['truncated']:,} were cut by model.max_length, and are marked as truncated"


def _brief(prediction: object) -> object:
    """Leaves out offsets, confidences and what was not found."""
    if isinstance(prediction, list):
        return [_brief(item) for item in prediction]
    if not isinstance(prediction, dict):
        return prediction
    if isinstance(prediction.get("confidence"), float):
        return prediction.get("text", prediction.get("label"))
    return {key: brief for key, value in prediction.items() if (brief := _brief(value))}
