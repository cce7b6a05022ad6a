"""Runs and sweeps that earlier releases left unfinished, resumed on one real Ray."""

from pathlib import Path

import pytest

import raytrain
from raytrain.storage.run_folder import RunFolder
from tests.release import stored, surface
from tests.release.stored import assert_holds

EXPECTED = {version: stored.read("expected.json", version) for version in stored.FORMATS}
of_format_2 = pytest.mark.parametrize("version", [2], ids=["format2"])


@pytest.fixture
def version():
    return 1


@pytest.fixture(autouse=True)
def unpacked(cluster, version, tmp_path, monkeypatch):
    """After Ray has started, since its workers import the user's task from the folder that it started in."""
    stored.unpack(tmp_path, version)
    monkeypatch.chdir(tmp_path)


def resume(command, name, kind, version=1, job_file=None):
    """Holds the result and every step to those of the release, left undisturbed."""
    folder, expected = Path("unfinished", name), EXPECTED[version][name]
    with stored.going_on(folder, expected):
        result = command(raytrain.Job.load(job_file or folder / "job.yaml"))

    assert_holds(result, expected["result"])
    assert not set(stored.read("surface.json", version)["result_keys"][kind]) - set(surface.result_keys(result))
    assert stored.read_json(folder / "result.json") == result
    assert Path(result["model"]) == (folder / "model").absolute()
    assert (folder / "report.html").exists()
    return result


@pytest.mark.parametrize(("name", "has_corpus"), [("ddp", True), ("zero", False), ("own", True)])
def test_a_run_goes_on_to_the_losses_of_the_release(name, has_corpus):
    if name == "zero":
        pytest.importorskip("deepspeed")
    if has_corpus:
        stored.adopt_corpus(EXPECTED[1][name]["corpus"], "unfinished")
    assert stored.steps_of(f"unfinished/{name}")[-1]["step"] == 5
    assert resume(raytrain.train, name, "run")["steps"] == 10
    assert len(list(Path("unfinished/.prepared").glob("*/manifest.json"))) == 1


def test_a_sweep_goes_on_to_the_trials_and_the_winner_of_the_release():
    trials = stored.read_json("unfinished/sweep/sweep.json")["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "stopped", "running"]
    result = resume(raytrain.tune, "sweep", "sweep")
    assert (len(result["trials"]), result["best"]["number"]) == (4, 3)
    again, released = (raytrain.Job.load(f"{storage}/sweep/best.yaml") for storage in ("unfinished", "finished"))
    assert again.resolved().train == released.resolved({"train.reuse_masks": False}).train


@of_format_2
def test_a_short_job_file_goes_on_with_the_lengths_that_its_run_began_with(version):
    """`test_release_resumed.py` has the other runs of this format, which need no Ray."""
    assert stored.steps_of("unfinished/extraction")[-1]["step"] == 95
    assert resume(raytrain.train, "extraction", "run", version, "jobs/extraction.yaml")["steps"] == 100


@of_format_2
def test_a_search_of_rates_goes_on_to_the_trials_and_the_winner_of_the_release(version):
    trials = stored.read_json("unfinished/sweep/sweep.json")["trials"]
    assert [(trial["status"], len(trial["curve"])) for trial in trials] == [("running", 1)] * 3
    result = resume(raytrain.tune, "sweep", "sweep", version, "jobs/sweep.yaml")
    assert sorted(trial["status"] for trial in result["trials"]) == ["finished", "finished", "stopped", "stopped"]
    assert RunFolder(Path("unfinished/sweep")).read_job().tune.search == "rates"
    again, released = (raytrain.Job.load(f"{storage}/sweep/best.yaml") for storage in ("unfinished", "finished"))
    assert again.resolved().train == released.resolved({"train.reuse_masks": False}).train


def test_named_validation_sets_are_scored_under_the_keys_of_the_release():
    """No stored run has them. A sweep of one trial is the quickest way to a result."""
    sets = {"few": "data/own-few.jsonl", "all": "data/own.jsonl"}
    values = {"name": "named", "data.validation": sets, "train.max_steps": 1, "tune.trials": 1}
    result = raytrain.tune(raytrain.Job.load("finished/own/job.yaml").replace(values))
    assert {name: scores["rows"] for name, scores in result["validation_sets"].items()} == {"few": 8, "all": 15}
    assert result["validation"] == result["validation_sets"]["few"]
