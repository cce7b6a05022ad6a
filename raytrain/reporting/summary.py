"""The lines that end a command: scores, a few predictions, and where the model is."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from raytrain.reporting.data_summary import warnings_about
from raytrain.reporting.printing import shortened
from raytrain.reporting.trials import format_values
from raytrain.results import headlines, label_rows, scored_splits
from raytrain.storage.run_folder import RunFolder

_PREDICTIONS_SHOWN = 3
_LABEL_WIDTH = 48


def summarise(result: dict[str, Any], folder: RunFolder) -> Iterator[str]:
    if folder.predictions.exists():
        with folder.predictions.open("rb") as file:
            for row in map(orjson.loads, islice(file, _PREDICTIONS_SHOWN)):
                yield shortened(row["input"])
                yield "  -> " + shortened(_brief(row["prediction"]))
    if best := result.get("best"):
        values = format_values(best["values"])
        yield f"Best of {len(result['trials'])} trials: {values} (validation {result['metric']} {best['score']:.4f})"
        yield from doubts(result)
        yield f"To train it again: raytrain train {folder.path / 'best.yaml'}"
    if result["stopped_early"]:
        yield f"Stopped early at step {result['steps']:,}: train.patience ran out."
    if result["skipped_steps"]:
        yield f"{result['skipped_steps']:,} of {result['steps']:,} steps overflowed in fp16, and were skipped."
    for split, scores in scored_splits(result).items():
        figures = "  ".join(f"{name} {scores[name]:.4f}" for name in headlines(scores, result["metric"]))
        yield f"{split} ({scores['rows']:,} rows): {figures or 'no labels to score'}"
    yield f"Model (step {result['model_step']:,} of {result['steps']:,}): {result['model']}"
    yield f"Report: {folder.report}"


def describe_evaluation(result: dict[str, Any]) -> Iterator[str]:
    metric, rows = result["metric"], label_rows(result)
    if rows:
        names = [" ".join(filter(None, key)).replace("\n", " ") for key in rows]
        width = min(max(map(len, names)), _LABEL_WIDTH)
        yield f"{'':{width}}   gold  precision  recall     F1  95% interval"
        for name, row in zip(names, rows.values(), strict=True):
            figures = (
                f"{row['correct'] + row['missed']:6,} {row['precision']:10.3f} {row['recall']:7.3f} {row['f1']:6.3f}"
            )
            yield f"{name:{width}} {figures}  " + "{:.3f} to {:.3f}".format(*row["f1_interval"] or [row["f1"]] * 2)
        yield ""
    yield from warnings_about({"data": result["data"]})
    for name in headlines(result, metric):
        interval = result["intervals"].get(name)
        yield f"{name} {result[name]:.4f}" + (" (95% interval {:.4f} to {:.4f})".format(*interval) if interval else "")
    if chosen := result["threshold"]:
        yield (
            f"The best threshold on {', '.join(chosen['chosen_on'])} is {chosen['best']:g}. "
            f"With model.threshold={chosen['best']:g}, {metric} here is {chosen['scores'][metric]:.4f}."
        )


def describe_predictions(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['rows']:,} rows are in {summary['output']}"
    if summary["errors"]:
        yield f"Warning: {summary['errors']:,} have an error and no prediction, such as {summary['first_error']}"
    if summary["truncated"]:
        yield f"Warning: {summary['truncated']:,} were cut by model.max_length, and are marked as truncated"


def doubts(result: dict[str, Any]) -> Iterator[str]:
    for key in result["at_edge"]:
        yield f"Warning: the winner's {key} lies at the edge of the space; a better value may lie beyond it."
    if seeds := result["confirmation"]:
        verdict = "exceeds" if seeds["exceeds_noise"] else "does not exceed"
        yield (
            f"On new seeds, the winner's lead over trial {seeds['rival']} is {seeds['lead']:+.4f}, "
            f"which {verdict} the seed noise of {seeds['noise']:.4f}."
        )


def _brief(prediction: Any) -> Any:
    """Without offsets, confidences and what was not found."""
    if isinstance(prediction, list):
        return [_brief(item) for item in prediction]
    if not isinstance(prediction, dict):
        return prediction
    if isinstance(prediction.get("confidence"), float):
        return prediction.get("text", prediction.get("label"))
    return {key: brief for key, value in prediction.items() if (brief := _brief(value))}
