"""The report's charts, as plotly.js takes them: their parts, and the curves of a training."""

import html
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.reporting.page.records import Records
from raytrain.results import Scores, headlines

BLUE, ORANGE, GREEN, RED, GREY = "#2563eb", "#ea7c1c", "#15935b", "#d1342f", "#9aa3b2"
PALETTE = (BLUE, ORANGE, GREEN, "#8b5cf6", RED, "#0e9fb5")
_MOST_POINTS = 2000

Trace = dict[str, Any]
_ON_ANOTHER_SCALE = ("rmse", "mae", "loss", "perplexity")
_PERCENTAGES = ("bleu", "chrf")


class Chart(NamedTuple):
    title: str
    traces: list[Trace]
    layout: Mapping[str, object]
    note: str = ""


def plotly_script() -> str:
    """Reads plotly.js from its package's folder, since the package is slow to import."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_text(encoding="utf-8")


def plain(text: object) -> str:
    """plotly.js obeys some HTML tags, and `%{...}` in hover texts."""
    return html.escape(str(text), quote=False).replace("%", "&#37;")


def axis(title: str = "", *, log: bool = False, **more: object) -> dict[str, object]:
    scale = {"type": "log", "dtick": "D2", "tickformat": "~g"} if log else {}
    return {
        "title": {"text": plain(title)},
        "gridcolor": "#eceff4",
        "zeroline": False,
        "automargin": True,
        **scale,
        **more,
    }


def line(name: str, points: Sequence[tuple[int, float]], colour: str, **more: object) -> Trace:
    kept = [*points[: -1 : -(-len(points) // _MOST_POINTS) or 1], *points[-1:]]
    return {
        "type": "scatter",
        "name": plain(name),
        "x": [x for x, _ in kept],
        "y": [y for _, y in kept],
        "mode": "lines+markers" if len(kept) < 16 else "lines",
        "marker": {"size": 5},
        "line": {"color": colour, "width": 2},
        **more,
    }


def run_charts(records: Records) -> Iterator[Chart]:
    training, validation, metric = records.curves.training, records.curves.validation, records.metric
    restarts = [_upright(restart["step"], RED) for restart in records.restarts]

    def chart(title: str, traces: list[Trace], note: str = "", shapes: Sequence[Trace] = (), **y: Any) -> Chart:
        layout = {"xaxis": axis("step", rangemode="tozero"), "yaxis": axis(**y), "shapes": [*restarts, *shapes]}
        return Chart(title, traces, layout | {"showlegend": len(traces) > 1}, note)

    def of_training(name: str, title: str, colour: str) -> Trace:
        return line(title, [(each["step"], each[name]) for each in training], colour)

    def of_validation(name: str, title: str, colour: str) -> Trace:
        return line(title, [(each["step"], each["validation"].get(name)) for each in validation], colour)

    if validation:
        alike = [
            name
            for name in headlines(validation[-1]["validation"], metric)
            if name not in _ON_ANOTHER_SCALE and (name in _PERCENTAGES) == (metric in _PERCENTAGES)
        ]
        traces = [of_validation(name, name, colour) for name, colour in zip(alike or [metric], cycle(PALETTE))]
        for index, name in enumerate(list(validation[-1].get("validation_sets", ()))[1:], len(traces)):
            points = [(each["step"], each["validation_sets"][name].get(metric)) for each in validation]
            traces.append(line(f"{metric} on {name}", points, PALETTE[index % len(PALETTE)]))
        chosen = [_upright(records.result["model_step"], GREY)] if records.result else []
        title = f"Validation {metric}" if len(traces) == 1 else "Validation scores"
        yield chart(title, traces, "The dashed line is the exported step." * bool(chosen), chosen)
    if not training:
        return
    losses = [
        of_training("loss", "training", BLUE),
        *([of_validation("loss", "validation", ORANGE)] * bool(validation)),
    ]
    values = [value for trace in losses for value in trace["y"]]
    note = "Red lines are restarts." * bool(restarts)
    # Three ticks to a decade would overlap on so long an axis.
    ticks: dict[str, Any] = {"dtick": 1} if 0 < 1000 * min(values) < max(values) else {}
    yield chart("Loss", losses, note, log=0 < 20 * min(values) < max(values), **ticks)
    rates = [of_training("encoder_lr", "encoder", BLUE), of_training("head_lr", "head", ORANGE)]
    yield chart("Learning rates", rates, rangemode="tozero", tickformat=".2~e")
    yield chart("Gradient norm", [of_training("grad_norm", "before clipping", BLUE)], rangemode="tozero")
    yield chart("Rows per second", [of_training("rows_per_second", "rows/s", BLUE)], rangemode="tozero")
    waits = [(each["step"], each["reader_wait_seconds"] / each["step_seconds"]) for each in training]
    span = [0, max(0.05, 1.1 * max(share for _, share in waits))]
    note = "The share of a step spent waiting for data."
    yield chart("Reader wait", [line("wait", waits, BLUE)], note, range=span, tickformat=".0%")


def _upright(step: int, colour: str) -> Trace:
    style = {"color": colour, "width": 1.5, "dash": "dash"}
    return {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": style}


def confidence_charts(scores: Mapping[str, Scores]) -> Iterator[Chart]:
    """For a single-label model: what each threshold would leave unanswered, and how right the rest would be."""
    traces = []
    for (title, own), colour in zip(list(scores.items())[-2:], (BLUE, ORANGE), strict=False):
        if isinstance(confidence := own.get("confidence"), dict) and "answers" in confidence:
            thresholds, shares, accuracies = zip(*confidence["answers"], strict=True)
            texts = [f"model.threshold={each:g}" for each in thresholds]
            traces.append(line(title, list(zip(shares, accuracies, strict=True)), colour, hovertext=texts))
    if traces:
        accuracy = axis("accuracy", autorangeoptions={"clipmax": 1.01})
        layout = {"xaxis": axis("share answered", tickformat=".0%"), "yaxis": accuracy, "showlegend": True}
        note = "Each dot is a value of model.threshold, below which the model would answer unsure."
        yield Chart("Accuracy against the share answered", traces, layout, note)
