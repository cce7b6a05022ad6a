"""`raytrain list`, `status`, `logs`, `stop` and `fetch`. They need only the run's folder, and no Ray."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from raytrain.errors import DamagedFile, UserError
from raytrain.reporting.page.records import Curves
from raytrain.reporting.status import RunStatus
from raytrain.results import RunResult, RunState, StoredFindings, objective
from raytrain.search.state import SweepState
from raytrain.storage import migrate
from raytrain.storage.control import read_status
from raytrain.storage.exports import WITHHELD_PATHS, model_files, take_warnings, updating
from raytrain.storage.files import copy, read_json_lines, write_text, writing_to
from raytrain.storage.lease import is_held
from raytrain.storage.ownership import has_status
from raytrain.storage.paths import folders_in, locate, location, read_whole, stamp
from raytrain.storage.run_folder import RunFolder, read_record, write_record

_POLL_SECONDS = 1.0
_KILLED = "its command was killed, or its machine failed"


def find_run(name: str) -> RunFolder:
    """A bare name may also be that of a run in the default storage."""
    for place in (locate(name), Path("runs", name)):
        if _is_run(folder := RunFolder(place.absolute())):
            return folder
    raise UserError(f"{name}: there is no run in this folder; raytrain list STORAGE names the runs")


def runs_in(storage: str) -> list[RunFolder]:
    if not (place := locate(storage).absolute()).is_dir():
        raise UserError(f"{storage}: there is no such folder; name the job's storage")
    return list(filter(_is_run, map(RunFolder, folders_in(place))))


def _is_run(folder: RunFolder) -> bool:
    return folder.is_run or has_status(folder)


def list_runs(storage: str) -> list[RunStatus]:
    """The latest run comes first. One that cannot be read hides no other."""
    found = []
    for folder in runs_in(storage):
        try:
            found.append(status(folder))
        except UserError as error:
            found.append(_bare_status(folder, "failed", str(error)))
    return sorted(found, key=lambda each: -each.updated)


def status(folder: RunFolder) -> RunStatus:
    is_live = is_held(folder.path)  # First, so that a run that ends meanwhile is not taken for a killed one.
    stored = read_status(folder)
    if is_live or folder.is_finished:
        found = _bare_status(folder, "running" if is_live else "finished", None)
    elif stored.state == "running":
        found = _bare_status(folder, "failed", _KILLED)
    else:  # One that had finished has since been given more to do.
        found = _bare_status(folder, "failed" if stored.error else "stopped", stored.error)
    found.command, found.task, found.awaits = stored.command, stored.task, stored.awaits if is_live else None
    if not folder.findings.exists():
        return found

    found.metric = metric = read_record(folder.findings, StoredFindings)["metric"]
    found.restarts = read_json_lines(folder.restarts)
    sweep = SweepState.read(folder)
    found.trials = dict(Counter(sorted(trial.status for trial in sweep.trials)))
    shown = sweep.leader() or next(iter(sweep.trials), None)
    curves = Curves.read(folder.trial(shown.number) if shown else folder)
    if scored := [line["validation"] for line in curves.validation if line["step"] and metric in line["validation"]]:
        found.score = max(scored, key=lambda scores: objective(scores, metric))[metric]
    if last := next(reversed(curves.training), None):
        found.step, found.total_steps = last["step"], last["total_steps"]
        if is_live and not (stored.awaits or sweep.trials):
            found.rows_per_second = last["rows_per_second"]
            found.seconds_left = (last["total_steps"] - last["step"]) * last["step_seconds"]
    if found.state == "finished":
        result = folder.stored_result()
        found.score, found.test_score = ((each or {}).get(metric) for each in (result["validation"], result["test"]))
        found.score = result["spreads"][0]["mean"] if "spreads" in result else found.score
    return found


def _bare_status(folder: RunFolder, state: RunState, error: str | None) -> RunStatus:
    files = (folder.status, folder.identity, folder.metrics, folder.sweep, folder.result)
    updated = max(stamp(file).changed[0] for file in files if file.exists()) / 1e9
    return RunStatus(name=folder.path.name, folder=location(folder.path), state=state, error=error, updated=updated)


def logs(folder: RunFolder, *, follow: bool, everything: bool) -> Iterator[str]:
    """What the run has told its terminal, line by line. `follow` goes on until the run ends."""
    file = folder.log if everything else migrate.transcript(folder)
    position, goes_on = 0, True
    while goes_on:
        goes_on = follow and is_held(folder.path)
        if file.exists() and stamp(file).size > position:
            *lines, _ = read_whole(file, partial(_read_from, position)).split(b"\n")
            position += sum(len(line) + 1 for line in lines)
            yield from (line.decode(errors="replace") for line in lines)
        time.sleep(_POLL_SECONDS * goes_on)


def _read_from(position: int, file: IO[bytes]) -> bytes:
    file.seek(position)
    return file.read()


def stop(folder: RunFolder) -> RunStatus:
    """Returns once the run has saved and ended."""
    while is_held(folder.path):
        if not folder.stop.exists():  # A run that is just starting clears the wish, as one that is left over.
            with writing_to(folder.path):
                write_text(folder.stop, "")
        time.sleep(_POLL_SECONDS)
    return status(folder)


def fetch(folder: RunFolder, target: Path | None) -> tuple[list[str], list[str]]:
    """Copies the model, the report and the result. Returns where each is, and warnings about the user's files there."""
    if not folder.result.exists():
        raise UserError(f"{folder.path}: the run has not finished, so it has no model yet; see raytrain status")
    local, result = RunFolder(target or Path(folder.path.name)), folder.read_result()
    stored = (folder.result, folder.model, folder.adapter, folder.report, folder.mlflow)
    wanted = [each for each in stored if each.exists()]
    fetched, otherwise = _fetched_before(local, folder), "name another folder, as in: raytrain fetch RUN FOLDER"
    if _is_run(local):
        raise UserError(f"{local.path}: a run is already there; {otherwise}")
    if not fetched and (taken := next((each for each in wanted if (local.path / each.name).exists()), None)):
        raise UserError(f"{local.path / taken.name} is already there; {otherwise}")
    models = [each for each in (folder.model, folder.adapter) if each in wanted]
    others = [each for each in (folder.report, folder.mlflow, folder.path / WITHHELD_PATHS) if each.exists()]
    is_unchanged = fetched is not None and {**fetched, "model": ""} == {**result, "model": ""}
    with writing_to(local.path):
        with updating(local, [each.name for each in models], is_unchanged=is_unchanged) as draft:
            write_record(draft / folder.result.name, result)
            for file in others:
                copy(file, draft / file.name)
            for file in (file for model in models for file in model_files(model)):
                copy(file, draft / str(file.relative_to(folder.path)))
        return [str(local.path / each.name) for each in wanted], take_warnings(local)


def _fetched_before(local: RunFolder, run: RunFolder) -> RunResult | None:
    """The result there, if it is this run's, perhaps from before the run was moved."""
    try:
        fetched = local.stored_result() if local.result.exists() else None
    except (DamagedFile, OSError):  # Another program's.
        return None
    results = (run.read_result(), run.stored_result(), *run.results_before_extensions())
    return fetched if fetched and any(fetched["model"] == each["model"] for each in results) else None
