"""Controlling runs through their folders."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import raytrain
from raytrain.commands import runs, steps
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.control import Status
from raytrain.storage.files import write_text
from raytrain.storage.paths import files_below, folders_in
from raytrain.storage.run_folder import RunFolder, write_record
from tests.rigs.hosts import wait_until
from tests.rigs.ranks import Killed, fit, fit_and_finish, kill_at, make_run
from tests.rigs.samples import MIXED, ROOT, SHORT, command, make_job


@pytest.fixture(scope="module")
def storage(tmp_path_factory, encoder):
    """A run that has finished, one whose driver was killed, and a folder that is no run."""
    job = make_job(tmp_path_factory.mktemp("storage"), encoder(), SHORT, train=MIXED, validation=MIXED, test=MIXED)
    for name in ("done", "killed\x1b[2J"):
        run = make_run(job.replace({"name": name, "train.metric": "loss"}))
        run.folder.begin("train", run.job, run.digests)
        write_record(run.folder.findings, {"metric": "loss", "data": run.corpus.summary(), "remedies": {}})
        if name == "done":
            write_record(run.folder.result, fit_and_finish(run))
            continue
        write_record(run.folder.status, Status(command="train", task=job.task).model_dump())
        with pytest.raises(Killed):
            fit(run, report=kill_at(5))
    (run.folder.path.parent / "notes").mkdir()
    return run.folder.path.parent


def printed(*arguments):
    done = command(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def test_runs_are_listed_the_latest_first(storage):
    killed, done = printed("list", storage)
    result = json.loads((storage / "done/result.json").read_text())
    assert (done["state"], done["step"], done["score"]) == ("finished", 9, result["validation"]["loss"])
    assert (killed["state"], killed["step"], killed["total_steps"]) == ("failed", 5, 9)
    assert "killed" in killed["error"]
    lines = command("list", storage).stdout.splitlines()
    assert lines[0].split() == ["name", "task", "state", "step", "score", "age"]
    assert lines[1].split()[:4] == [r"killed\x1b[2J", "extraction", "failed", "5/9"]
    assert f"test loss {result['test']['loss']:.4f}" in command("status", storage / "done").stdout


def test_a_damaged_run_hides_no_other(storage, tmp_path):
    copied = shutil.copytree(storage, tmp_path / "runs")
    (copied / "done/result.json").write_text("{")
    assert ["result.json" in run["error"] for run in printed("list", copied)] == [True, False]


@pytest.mark.parametrize("name", ["status", "logs", "stop", "fetch"])
def test_a_folder_that_is_no_run_is_refused(storage, name):
    done = command(name, storage / "notes")
    assert (done.exit_code, "there is no run in this folder" in done.stderr) == (2, True)


def test_fetch_overwrites_only_what_it_fetched_before(storage, tmp_path):
    for _ in range(2):
        assert str(tmp_path / "model") in printed("fetch", storage / "done", tmp_path)["files"]
    (tmp_path / "result.json").unlink()
    for target in (tmp_path, storage / "done"):
        assert "is already there" in command("fetch", storage / "done", target).stderr
    assert "has not finished" in command("fetch", storage / "killed\x1b[2J", tmp_path / "other").stderr


def test_clean_removes_only_what_no_run_needs(storage, tmp_path, monkeypatch):
    runs = shutil.copytree(storage, tmp_path / "runs")
    killed = RunFolder(runs / "killed\x1b[2J")
    needed = [corpus.name for corpus in folders_in(runs / ".prepared")]
    write_record(killed.status, Status(command="train", task="extraction", corpora=needed).model_dump())
    unused, draft = runs / ".prepared" / ("0f" * 8), killed.checkpoints / ".unfinished-0f1e2d3c-step-00000008"
    for folder in (unused, draft):
        write_text(folder / "file", "12345")
    before = set(files_below(runs))

    def listed(*options):
        return {Path(each["path"]) for each in printed("clean", runs, *options)}

    assert listed() == {draft}
    monkeypatch.setattr("raytrain.commands.clean._SECONDS_UNTOUCHED", 0)
    assert listed("--checkpoints") == {draft, unused, runs / "done/checkpoints"}
    assert set(files_below(runs)) == before
    with killed.locked():
        write_text(draft / "file", "12345")
        assert listed("--yes") == {unused}
    assert listed("--yes", "--checkpoints") == {draft, runs / "done/checkpoints"}
    gone = before - set(files_below(runs))
    assert {file.relative_to(runs).parts[1] for file in gone} == {unused.name, "checkpoints"}
    assert Checkpoints(killed).last_step() == 4
    assert listed("--checkpoints") == set()


def test_the_version():
    assert command("--version").stdout == "raytrain 0.2.0\n"


@pytest.mark.ray
def test_a_local_run_is_watched_and_stopped(tmp_path, encoder):
    values = SHORT | {"train.max_steps": 100_000, "train.save_every": 100_000}
    (tmp_path / "job.yaml").write_text((job := make_job(tmp_path, encoder(), values, train=MIXED)).to_yaml())
    folder, arguments = RunFolder.of(job), [sys.executable, "-m", "raytrain", "train", tmp_path / "job.yaml"]
    with subprocess.Popen([*arguments, "--stop-is-success"], cwd=ROOT) as driver:
        try:
            wait_until(folder.status.exists, "the run to begin")
            wait_until(lambda: printed("status", folder.path)["awaits"] == "its workers to start", "Ray")
            wait_until(lambda: printed("status", folder.path)["seconds_left"], "a step")
            stopped = printed("stop", folder.path)
            assert driver.wait(60) == 0
        finally:
            driver.terminate()
    assert (stopped["state"], stopped["step"]) == ("stopped", Checkpoints(folder).last_step())
    lines = command("logs", folder.path, "--follow").stdout.splitlines()
    assert lines[0].startswith("Chosen to fit the data: extraction.max_width=9")
    assert lines[1].startswith("Learning rates chosen for this model and 100,000 steps")
    assert lines[2] == f"Rows: {len(MIXED)} train"
    assert lines[-1] == "The run has stopped."

    with subprocess.Popen(arguments, cwd=ROOT) as driver:  # Before it trains, there is nothing to wait for.
        wait_until(lambda: printed("status", folder.path)["state"] == "running", "the run to begin again")
        time.sleep(0.5)
        assert printed("stop", folder.path)["step"] == stopped["step"]
    assert driver.returncode == 130


@pytest.mark.ray
@pytest.mark.parametrize("start", [raytrain.train, raytrain.tune])
def test_an_interrupt_that_a_library_discards_still_stops_the_run_before_it_trains(
    start, tmp_path, encoder, monkeypatch
):
    def load_task(*arguments, load=steps.load_task):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return load(*arguments)

    monkeypatch.setattr(steps, "load_task", load_task)
    job = make_job(tmp_path, encoder(), SHORT, train=MIXED, validation=MIXED)
    with pytest.raises(KeyboardInterrupt):
        start(job)
    assert not [line for line in runs.logs(RunFolder.of(job), follow=False, everything=False) if line.startswith("Tr")]


def test_a_wish_to_stop_that_a_starting_run_clears_is_repeated(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with ThreadPoolExecutor() as pool, folder.locked(1):
        write_record(folder.status, Status(command="train", task="extraction").model_dump())
        stopping = pool.submit(runs.stop, folder)
        wait_until(folder.stop.exists, "the wish")
        folder.stop.unlink()
        wait_until(folder.stop.exists, "the wish to be repeated")
    assert stopping.result().state != "running"
