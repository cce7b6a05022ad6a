"""The curves of one training."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from raytrain.reporting.page.charts import BLUE, GREY, ORANGE, PALETTE, RED, Chart, Trace, axis, line
from raytrain.reporting.page.records import Records
from raytrain.results import headlines

_ON_ANOTHER_SCALE = ("loss", "perplexity")
_PERCENTAGES = ("bleu", "chrf")


def run_charts(records: Records) -> Iterator[Chart]:
    training, validation, metric = records.curves.training, records.curves.validation, records.metric
    restarts = [_upright(restart["step"], RED) for restart in records.restarts]

    def chart(title: str, traces: list[Trace], note: str = "", shapes: Any = (), **y: Any) -> Chart:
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
    yield chart("Loss", losses, note, log=0 < 20 * min(values) < max(values))
    rates = [of_training("encoder_lr", "encoder", BLUE), of_training("head_lr", "head", ORANGE)]
    yield chart("Learning rates", rates, rangemode="tozero", tickformat=".2~e")
    yield chart("Gradient norm", [of_training("grad_norm", "before clipping", BLUE)], rangemode="tozero")
    yield chart("Rows per second", [of_training("rows_per_second", "rows/s", BLUE)], rangemode="tozero")
    waits = [(each["step"], each["reader_wait_seconds"] / each["step_seconds"]) for each in training]
    span = [0, max(0.05, 1.1 * max(share for _, share in waits))]
    note = "The share of a step spent waiting for data."
    yield chart("Reader wait", [line("wait", waits, BLUE)], note, range=span, tickformat=".0%")


def _upright(step: int, colour: str) -> dict[str, Any]:
    style = {"color": colour, "width": 1.5, "dash": "dash"}
    return {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": style}
