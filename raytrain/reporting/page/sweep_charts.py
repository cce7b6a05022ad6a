"""The report's charts of a sweep's trials."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

from raytrain.job.keys import MODEL, RATES, value_at
from raytrain.reporting.page.charts import BLUE, GREY, ORANGE, PALETTE, RED, Chart, Trace, axis, line, plain
from raytrain.reporting.page.records import Records, TrialRecord
from raytrain.reporting.trials import best_trial_of, format_value, settings_of
from raytrain.results import Confirmation, RunResult

_SYMBOLS = {"finished": "circle", "stopped": "diamond", "running": "square"}
_IN_BACKGROUND: Trace = {"size": 12, "opacity": 0.5}


def sweep_charts(records: Records) -> Iterator[Chart]:
    trials = [trial for trial in records.trials or () if not (trial["confirms"] or trial.get("role"))]
    if not (leader := records.leader):
        return
    keys = [key for key in trials[0]["values"] if key != "train.rate_changes"]
    if records.result and len(records.result.get("models", ())) > 1:
        yield _speeds(records.result)
        keys.remove(MODEL)
    if has_map := any(key in keys for key in RATES):  # Another model's rates say nothing of the leader's.
        yield _rate_map(
            records, [each for each in trials if each["values"].get(MODEL) == leader["values"].get(MODEL)], leader
        )
    yield _race(records, trials, leader)
    yield _losses(trials, leader)
    if records.result and (seeds := records.result.get("confirmation")):
        yield _seeds(seeds, records.metric, leader)
    yield from (_against(key, records, trials) for key in keys if not (has_map and key in RATES))


def _hover(trial: TrialRecord, metric: str) -> str:
    values = (f"{key} {format_value(value)}" for key, value in settings_of(trial).items())
    score = [] if trial["score"] is None else [f"{metric} {trial['score']:.4f} at step {trial['steps']:,}"]
    return "<br>".join(map(plain, [f"trial {trial['number']}, {trial['status']}", *score, *values]))


def _dots(
    name: str, trials: list[TrialRecord], places: Sequence[Sequence[object]], metric: str, **marker: object
) -> Trace:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [x for x, _ in places],
        "y": [y for _, y in places],
        "hovertext": [_hover(trial, metric) for trial in trials],
        "hoverinfo": "text",
        "marker": marker,
        "cliponaxis": False,
    }


def _rate_map(records: Records, trials: list[TrialRecord], leader: TrialRecord) -> Chart:
    def dots(name: str, own: list[TrialRecord], **marker: object) -> Trace:
        places = [[settings_of(each).get(key, value_at(records.job, key)) for key in RATES] for each in own]
        return _dots(name, own, places, records.metric, **marker)

    traces = []
    for status, symbol in _SYMBOLS.items():
        if own := [trial for trial in trials if trial["status"] == status and trial["score"] is not None]:
            colours = {"color": [trial["score"] for trial in own], "coloraxis": "coloraxis"}
            look = {"size": 22, "line": {"color": "#1c2433", "width": 1}} if status == "finished" else _IN_BACKGROUND
            traces.append(dots(status, own, symbol=symbol, **look, **colours))
    if failed := [trial for trial in trials if trial["status"] == "failed"]:
        traces.append(dots("failed", failed, symbol="x", size=11, color=RED))
    ring = dots("winner" if records.result else "leader", [leader], symbol="circle-open", size=34, color=ORANGE)
    ring["marker"]["line"] = {"width": 3}
    sizes = [34 if trial is leader else 22 if trial["status"] == "finished" else 10 for trial in trials]
    numbers: Trace = dots("", trials, size=sizes, opacity=0) | {"mode": "markers+text", "showlegend": False}
    numbers |= {"text": [trial["number"] for trial in trials], "textposition": "top center"}
    bar = {"title": {"text": plain(records.metric), "side": "right"}, "thickness": 12, "outlinewidth": 0}
    layout = {
        "xaxis": axis("encoder learning rate", log=min(numbers["x"]) > 0, tickformat=".1~e"),
        "yaxis": axis("head learning rate", log=min(numbers["y"]) > 0, tickformat=".1~e"),
        "coloraxis": {"colorscale": "Viridis", "reversescale": records.metric == "loss", "colorbar": bar},
        "height": 440,
    }
    has_stopped = any(trial["status"] == "stopped" for trial in trials)
    note = "A stopped trial has its early score, which may be 0 though it was learning." * has_stopped
    note += f" These are the trials of {records.model}." * (MODEL in leader["values"])
    note += " These are the rates that trials began with." * (records.job.tune.scheduler == "pbt")
    return Chart(f"{records.metric} by learning rates", [*traces, ring, numbers], layout, note)


def _bundle(
    trials: list[TrialRecord], leader: TrialRecord, points_of: Callable[[TrialRecord], list[tuple[int, float]]]
) -> list[Trace]:
    """A line for each trial, and a cross where one was stopped."""
    traces, ends = [], list[tuple[int, float]]()
    for trial in sorted(trials, key=lambda trial: (trial is leader, trial["status"] == "finished")):
        points = points_of(trial)
        colour = ORANGE if trial is leader else BLUE if trial["status"] in ("finished", "running") else GREY
        traces.append(line(f"trial {trial['number']}", points, colour, showlegend=trial is leader))
        traces[-1]["line"]["width"] = 3 if trial is leader else 1.5
        ends += points[-1:] if trial["status"] in ("stopped", "failed") else ()
    crosses = line("stopped", ends, RED, mode="markers", marker={"symbol": "x", "size": 8}, hoverinfo="skip")
    return [*traces, crosses]


def _race(records: Records, trials: list[TrialRecord], leader: TrialRecord) -> Chart:
    def points_of(trial: TrialRecord) -> list[tuple[int, float]]:
        return [(each["step"], each["validation"][records.metric]) for each in trial["curves"].validation]

    layout = {"xaxis": axis("step", rangemode="tozero"), "yaxis": axis(records.metric), "height": 440}
    has_rungs = records.job.tune.scheduler != "none" and records.job.tune.search != "timed"
    note = "Early on, trials are judged by their validation loss." * has_rungs
    return Chart("Validation score of each trial", _bundle(trials, leader, points_of), layout, note)


def _losses(trials: list[TrialRecord], leader: TrialRecord) -> Chart:
    traces = _bundle(trials, leader, lambda trial: [(each["step"], each["loss"]) for each in trial["curves"].training])
    layout = {"xaxis": axis("step", rangemode="tozero"), "yaxis": axis("loss", log=True)}
    return Chart("Training loss of each trial", traces, layout)


def _speeds(result: RunResult) -> Chart:
    """Each model's best trial, and its frozen encoder, against its latency."""
    traces, metric = [], result["metric"]
    for model, colour in zip(result["models"], cycle(PALETTE)):
        best = best_trial_of(model["name"], result["trials"], metric)
        scores = {"circle": best["score"] if best else None, "circle-open": model["frozen_score"]}
        if shown := {symbol: score for symbol, score in scores.items() if score is not None}:
            points = {"x": [model["milliseconds"]] * len(shown), "y": list(shown.values())}
            marker = {"symbol": list(shown), "size": 14, "color": colour, "line": {"width": 2, "color": colour}}
            traces.append(
                {"type": "scatter", "mode": "markers", "name": plain(model["name"]), "marker": marker, **points}
            )
    layout = {"xaxis": axis("milliseconds for one row", rangemode="tozero"), "yaxis": axis(metric), "height": 440}
    note = "A dot is a model's best trial. A ring is its score with the encoder frozen."
    return Chart(f"{metric} against speed", traces, layout | {"showlegend": True}, note)


def _seeds(seeds: Confirmation, metric: str, leader: TrialRecord) -> Chart:
    traces = [
        {
            "type": "box",
            "name": f"trial {each['trial']}",
            "y": each["scores"],
            "boxpoints": "all",
            "pointpos": 0,
            "jitter": 0.4,
            "boxmean": True,
            "line": {"width": 1},
            "marker": {"size": 9, "color": ORANGE if each["trial"] == leader["number"] else BLUE},
        }
        for each in seeds["trials"]
    ]
    layout = {"yaxis": axis(metric), "showlegend": False}
    return Chart("The best trials on new seeds", traces, layout, "Each dot is a training from the start.")


def _against(key: str, records: Records, trials: list[TrialRecord]) -> Chart:
    dimension = records.job.tune.space.get(key)
    is_range = all(type(trial["values"][key]) in (int, float) for trial in trials)
    traces = []
    for status, symbol in _SYMBOLS.items():
        own = [trial for trial in trials if trial["status"] == status and trial["score"] is not None]
        places = [(each["values"][key] if is_range else plain(each["values"][key]), each["score"]) for each in own]
        colour = BLUE if status == "finished" else GREY
        traces.append(_dots(status, own, places, records.metric, symbol=symbol, size=11, color=colour))
    across = axis(key, log=bool(dimension and dimension.log_uniform)) if is_range else axis(key, type="category")
    return Chart(f"{records.metric} by {key}", traces, {"xaxis": across, "yaxis": axis(records.metric)})
