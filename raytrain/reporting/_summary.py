"""The lines that end a command: scores, a few predictions, and where the model is."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from raytrain._run_folder import RunFolder
from raytrain.reporting._text import shortened
from raytrain.reporting._trials import format_values

_PREDICTIONS_SHOWN = 3
_HEADLINES = ("accuracy", "macro_f1", "mcc", "pearson", "spearman", "bleu", "chrf", "exact_match", "perplexity")


def summarise(result: dict[str, Any], folder: RunFolder) -> Iterator[str]:
    if folder.predictions.exists():
        with folder.predictions.open("rb") as file:
            for row in map(orjson.loads, islice(file, _PREDICTIONS_SHOWN)):
                yield shortened(row["input"])
                yield "  -> " + shortened(_brief(row["prediction"]))
    if best := result.get("best"):
        values = format_values(best["values"])
        yield f"Best of {len(result['trials'])} trials: {values} (validation {result['metric']} {best['score']:.4f})"
        yield from _doubts(result)
        yield f"To train it again: raytrain train {folder.path / 'best.yaml'}"
    if result["stopped_early"]:
        yield f"Stopped early at step {result['steps']:,}: train.patience ran out."
    if result["skipped_steps"]:
        yield f"{result['skipped_steps']:,} of {result['steps']:,} steps overflowed in fp16, and were skipped."
    sets = {f"Validation {name}": scores for name, scores in result.get("validation_sets", {}).items()}
    splits = {"Before training": result["baseline"], **(sets or {"Validation": result["validation"]})}
    for split, scores in (splits | {"Test": result["test"]}).items():
        if scores:
            shown = [name for name in scores if name in _HEADLINES or (name.endswith("_f1") and "macro" not in name)]
            figures = "  ".join(
                f"{name} {scores[name]:.4f}" for name in dict.fromkeys([result["metric"], *shown]) if name in scores
            )
            yield f"{split} ({scores['rows']:,} rows): {figures or 'no labels to score'}"
    yield f"Model (step {result['model_step']:,} of {result['steps']:,}): {result['model']}"


def _doubts(result: dict[str, Any]) -> Iterator[str]:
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
