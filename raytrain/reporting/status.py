"""The state of one run in words, of several as a table, and what they have left behind."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from raytrain.results import Leftover, RunStatus

_UNITS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


def describe_status(run: RunStatus) -> Iterator[str]:
    yield f"{run['name']}: {run['state']}" + (f" ({run['command']}, {run['task']})" if run["task"] else "")
    if run["trials"]:
        yield "  trials: " + ", ".join(f"{count} {state}" for state, count in run["trials"].items())
    elif run["total_steps"]:
        yield f"  step {_steps(run)}"
    if run["seconds_left"] is not None:
        yield f"  {run['rows_per_second']:,.1f} rows/s, {timedelta(seconds=round(run['seconds_left']))} left"
    for title, score in {"best validation": run["score"], "test": run["test_score"]}.items():
        if score is not None:
            yield f"  {title} {run['metric']} {score:.4f}"
    if restarts := run["restarts"]:
        yield f"  restarts: {len(restarts)}, the last from step {restarts[-1]['step']:,}: {restarts[-1]['cause']}"
    if run["awaits"]:
        yield f"  waiting for {run['awaits']}"
    if run["error"]:
        yield f"  Error: {run['error']}"
    yield f"  last changed {_age(run)} ago, in {run['folder']}"


def tabulate_runs(runs: Sequence[RunStatus]) -> Iterator[str]:
    rows = [["name", "task", "state", "step", "score", "age"]]
    for run in runs:
        step = f"{sum(run['trials'].values())} trials" if run["trials"] else _steps(run) if run["total_steps"] else ""
        score = "" if run["score"] is None else f"{run['metric']} {run['score']:.4f}"
        rows.append([" ".join(run["name"].split()), run["task"] or "", run["state"], step, score, _age(run)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_leftovers(leftovers: Sequence[Leftover], *, removed: bool) -> Iterator[str]:
    yield from (f"{each['bytes'] / 1e6:10,.1f} MB  {each['path']}: {each['what']}" for each in leftovers)
    total = f"{sum(each['bytes'] for each in leftovers) / 1e6:,.1f} MB"
    yield "Nothing to remove." if not leftovers else f"Removed {total}." if removed else f"--yes removes these {total}."


def _steps(run: RunStatus) -> str:
    return f"{run['step']:,}/{run['total_steps']:,}"


def _age(run: RunStatus) -> str:
    seconds = time.time() - run["updated"]
    return next((f"{seconds // size:.0f} {unit}" for unit, size in _UNITS.items() if seconds >= size), "0 s")
