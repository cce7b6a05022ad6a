"""Runs and a sweep that the first release left unfinished, resumed on one real Ray."""

from pathlib import Path

import pytest

import raytrain
from tests.release import stored, surface
from tests.release.stored import assert_holds

EXPECTED = stored.read("expected.json")
RESULT_KEYS = stored.read("surface.json")["result_keys"]


@pytest.fixture(autouse=True)
def unpacked(cluster, tmp_path, monkeypatch):
    """After Ray has started, since its workers import the user's task from the folder that it started in."""
    stored.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


def resume(command, name, kind):
    """Holds the result and every step to those of the release, left undisturbed."""
    folder, expected = Path("unfinished", name), EXPECTED[name]
    before = {path: stored.read_lines(path) for path in folder.rglob("metrics.jsonl")}
    result = command(raytrain.Job.load(folder / "job.yaml"))

    assert before
    for path, lines in before.items():  # With their timings, which would differ had any step been trained again.
        assert stored.read_lines(path)[: len(lines)] == lines != []
    assert_holds({each: stored.steps_of(folder / each) for each in expected["steps"]}, expected["steps"], "the steps")
    assert_holds(result, expected["result"])
    assert not set(RESULT_KEYS[kind]) - set(surface.result_keys(result))
    assert stored.read_json(folder / "result.json") == result
    assert Path(result["model"]) == (folder / "model").absolute()
    assert (folder / "report.html").exists()
    return result


@pytest.mark.parametrize(("name", "has_corpus"), [("ddp", True), ("zero", False), ("own", True)])
def test_a_run_goes_on_to_the_losses_of_the_release(name, has_corpus):
    if name == "zero":
        pytest.importorskip("deepspeed")
    if has_corpus:
        stored.adopt_corpus(EXPECTED[name]["corpus"], "unfinished")
    assert stored.steps_of(f"unfinished/{name}")[-1]["step"] == 5
    assert resume(raytrain.train, name, "run")["steps"] == 10
    assert len(list(Path("unfinished/.prepared").glob("*/manifest.json"))) == 1


def test_a_sweep_goes_on_to_the_trials_and_the_winner_of_the_release():
    trials = stored.read_json("unfinished/sweep/sweep.json")["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "stopped", "running"]
    result = resume(raytrain.tune, "sweep", "sweep")
    assert (len(result["trials"]), result["best"]["number"]) == (4, 3)
    again, released = (raytrain.Job.load(f"{storage}/sweep/best.yaml") for storage in ("unfinished", "finished"))
    assert again.train == released.train


def test_named_validation_sets_are_scored_under_the_keys_of_the_release():
    """No stored run has them. A sweep of one trial is the quickest way to a result."""
    sets = {"few": "data/own-few.jsonl", "all": "data/own.jsonl"}
    values = {"name": "named", "data.validation": sets, "train.max_steps": 1, "tune.trials": 1}
    result = raytrain.tune(raytrain.Job.load("finished/own/job.yaml").replace(values))
    assert {name: scores["rows"] for name, scores in result["validation_sets"].items()} == {"few": 8, "all": 15}
    assert result["validation"] == result["validation_sets"]["few"]
