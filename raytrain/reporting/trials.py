"""A sweep's trials, in the terminal and in `trials.csv`, and what they have shown, in words."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence, Set

from rich.table import Table

from raytrain.events import Event, Notice, StartLoaded, StepsTrained
from raytrain.job.keys import FOLD, MODEL, RATES, Values
from raytrain.reporting.terminal import Terminal, cells, describe_start, printable
from raytrain.results import Margin, RunResult, Start, TrainingLine, TrialSummary, is_averaged
from raytrain.storage.files import csv_text

_ROWS_SHOWN = 16
_ROLES: Mapping[str | None, str] = {"survey": "measured the model", "final": "trained on all folds"}


def format_values(values: Values) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_value(value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"[{len(value)} in all]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


class TrialTable:
    """A line for each trial that ends, and in a terminal a live table below those."""

    def __init__(self, terminal: Terminal, metric: str) -> None:
        self._terminal = terminal
        self._metric = metric
        self._trials: Sequence[TrialSummary] = ()
        self._live: Set[int] = set()
        self._latest: dict[int | None, TrainingLine] = {}
        self._starts: list[Start] = []

    def update(self, trials: Sequence[TrialSummary], live: Set[int]) -> None:
        self._trials, self._live = trials, set(live)

    def see(self, event: Event) -> None:
        match event:
            case Notice(text):
                self._terminal.say(f"trial {event.trial}: {text}")
            case StartLoaded(start) if start not in self._starts:
                self._starts.append(start)
                for text in describe_start(start):
                    self._terminal.say(text)
            case StepsTrained(line):
                self._latest[event.trial] = line

    def ended(self, trial: TrialSummary) -> None:
        score = "" if trial["score"] is None else f" with {self._metric} {trial['score']:.4f}"
        outcome = trial["error"] or f"at step {trial['steps']:,}{score}"
        outcome = _ROLES.get(trial.get("role") if not trial["error"] else None) or f"{trial['status']} {outcome}"
        message = "  ".join(filter(None, [f"trial {trial['number']}", format_values(trial["values"]), outcome]))
        self._terminal.say(message, in_a_terminal=bool(trial["error"]))

    def render(self) -> Table:
        keys = searched_keys(self._trials)
        table = Table(
            "trial", *(key.removeprefix("train.") for key in keys), "status", "step", "loss", self._metric, box=None
        )
        sign = 1 if self._metric == "loss" else -1
        first = sorted(
            self._trials,
            key=lambda each: (each["number"] not in self._live, -each["steps"], sign * (each["score"] or 0)),
        )
        for trial in sorted(first[:_ROWS_SHOWN], key=lambda each: each["number"]):
            number, latest = trial["number"], self._latest.get(trial["number"])
            status = "waiting" if trial["status"] == "running" and number not in self._live else trial["status"]
            row = [
                str(number),
                *(format_value(settings_of(trial).get(key, "")) for key in keys),
                status,
                f"{latest['step']:,}/{latest['total_steps']:,}" if latest else f"{trial['steps']:,}",
                f"{latest['loss']:.4g}" if latest else "",
                "" if trial["score"] is None else f"{trial['score']:.4f}",
            ]
            table.add_row(*cells(row), style={"stopped": "dim", "failed": "red", "finished": "bold"}.get(status))
        return table


def as_csv(trials: Sequence[TrialSummary], metric: str) -> str:
    keys = searched_keys(trials)
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(map(_as_text, ["trial", "status", "steps", metric, *keys, "confirms", "error"]))
    for trial in (trial for trial in trials if trial.get("role") != "survey"):
        figures = [trial["number"], trial["status"], trial["steps"], trial["score"]]
        writer.writerow(
            map(_as_text, [*figures, *map(settings_of(trial).get, keys), trial["confirms"], trial["error"]])
        )
    return table.getvalue()


def _as_text(cell: object) -> object:
    """Escapes a text, so that no terminal obeys it, and no spreadsheet runs it as a formula."""
    return csv_text(printable(cell)) if isinstance(cell, str) else cell


def settings_of(trial: TrialSummary) -> dict[str, object]:
    """Its searched values, with its rates and its fold. A survey has no rates to speak of."""
    derived = {} if trial.get("role") == "survey" else trial.get("derived", {})
    return trial["values"] | {key: derived[key] for key in (*RATES, FOLD) if key in derived.keys() - trial["values"]}


def searched_keys(trials: Sequence[TrialSummary]) -> list[str]:
    return list(dict.fromkeys(key for trial in trials for key in settings_of(trial)))


def is_one_setting(result: RunResult) -> bool:
    """Tells whether the trials are only the folds or seeds of one job."""
    return "spreads" in result and len(result["trials"]) == 1


def describe_spreads(result: RunResult) -> Iterator[str]:
    for spread in result.get("spreads", ()):
        over = " and ".join(f"{spread[name]} {name}" for name in ("folds", "seeds") if spread[name])
        each = ", ".join(f"{score:.4f}" for score in spread["scores"])
        which = "Validation" if is_one_setting(result) else f"Trial {spread['trial']}: validation"
        yield (
            f"{which} {result['metric']} over {over}: mean {spread['mean']:.4f}, "
            f"standard deviation {spread['deviation']:.4f} ({each})"
        )
    if result.get("spreads") and result["spreads"][0]["folds"]:
        yield "The exported model was trained on all folds."


def _describe_models(result: RunResult) -> Iterator[str]:
    for model in result.get("models", ()):
        facts = [f"ruled out, as {model['ruled_out']}"] if model["ruled_out"] else []
        if not facts and model["milliseconds"] and model["megabytes"]:
            facts = [f"{model['milliseconds']:,.1f} ms a row", f"{model['megabytes']:,.0f} MB"]
            facts += [] if model["frozen_score"] is None else [f"{model['frozen_score']:.4f} with the encoder frozen"]
            best = best_trial_of(model["name"], [result["best"], *result["trials"]], result["metric"])
            facts.append(f"{best['score']:.4f} at best, in trial {best['number']}" if best else "not trained")
        yield f"{model['name']}: {', '.join(facts)}."


def best_trial_of(model: str, trials: Sequence[TrialSummary], metric: str) -> TrialSummary | None:
    own = [each for each in trials if each["values"].get(MODEL, model) == model and each["status"] == "finished"]
    return (min if metric == "loss" else max)(own, key=lambda each: each["score"] or 0, default=None)


def sweep_findings(result: RunResult) -> Iterator[str]:
    if "cost_in_runs" not in result or is_one_setting(result):
        return
    if "minutes" in result:
        yield f"The sweep took {result['minutes']:.1f} minutes."
    if "models" not in result:  # Or its runs have no common length.
        yield f"The sweep cost as many steps as {result['cost_in_runs']:.1f} runs."
    yield from _describe_models(result)
    if average := result.get("average"):
        verdict = "and are exported" if average["exported"] else "which is no better than the winner's own"
        trials = ", ".join(map(str, average["trials"]))
        yield f"The mean weights of trials {trials} have {result['metric']} {average['score']:.4f}, {verdict}."
    gain, start = result["gain"], result.get("starting_trial", 1)
    if not start:
        yield "No trial had the starting values at their full length, so the gain over `raytrain train` is not known."
    elif result["best"]["number"] == start:
        yield "No trial beat the starting values."
    elif gain and gain["other"] is not None and gain["step"] == result["best"]["steps"] and "minutes" in result:
        before, after = gain["other"], result["average"]["score"] if is_averaged(result) else result["best"]["score"]
        yield f"Tuning took validation {result['metric']} from {before:.4f}, with the starting values, to {after:.4f}."
    margins = [gain] if gain else []
    margins += [each for each in result["neighbours"] if not gain or each["trial"] != gain["trial"]]
    if margins:
        yield "Each trial below is named by the values in which it differs from the winner."
    for margin in margins:
        which = "the starting values, " if margin is gain else ""
        yield f"Trial {margin['trial']} ({which}{format_values(margin['values'])}) {_beside(margin, result)}."
    stopped = {trial["number"] for trial in result["trials"] if trial["status"] == "stopped"}
    if any(margin["trial"] in stopped for margin in margins):
        yield (
            "Early scores are noisy, so the validation loss also decides which trials go on. "
            "One that was stopped might have ended as well as the winner."
        )


def _beside(margin: Margin, result: RunResult) -> str:
    step, winner, other = margin["step"], margin["winner"], margin["other"]
    if winner is None or other is None:
        return "failed"
    if step == result["best"]["steps"]:
        tie = "; at a tie, the lower validation loss wins" * (other == winner)
        return f"ended with {result['metric']} {other:.4f}, against the winner's {winner:.4f}{tie}"
    return f"was stopped at step {step:,} with {result['metric']} {other:.4f}; the winner had {winner:.4f} then"


def edge_warnings(result: RunResult) -> Iterator[str]:
    for key in result.get("at_edge", ()):
        if result["best"]["score"] != 1:  # Nothing beats a perfect score.
            yield (
                f"the winner's {key} is at an end of the range that was searched, so a better value may lie "
                "beyond it. To try others, set a wider range in tune.space."
            )


def seed_verdict(result: RunResult) -> Iterator[str]:
    if seeds := result.get("confirmation"):
        verdict = "exceeds" if seeds["exceeds_noise"] else "does not exceed"
        yield (
            f"On new seeds, the winner's lead over trial {seeds['rival']} is {seeds['lead']:+.4f}, "
            f"which {verdict} the seed noise of {seeds['noise']:.4f}."
        )
