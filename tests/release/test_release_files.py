"""What earlier releases stored, opened without Ray."""

import html
import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain.training.evaluation import THRESHOLDS
from tests.release import stored
from tests.release.stored import assert_holds

EXPECTED = {version: stored.read("expected.json", version) for version in stored.FORMATS}
RUNS = [(version, name) for version, runs in EXPECTED.items() for name in runs]
UNFINISHED = [(1, "ddp", "."), (1, "zero", "."), (1, "own", "."), (1, "sweep", "trials/001")]
UNFINISHED += [(2, name, ".") for name in EXPECTED[2] if name != "sweep"]
each_run = pytest.mark.parametrize(("version", "name"), RUNS)


@pytest.fixture
def version():
    return 1


@pytest.fixture
def expected(version, name):
    return EXPECTED[version][name]


@pytest.fixture(autouse=True)
def unpacked(version, tmp_path, monkeypatch):
    stored.unpack(tmp_path, version)
    monkeypatch.chdir(tmp_path)


def job_of(name):
    if name == "zero":
        pytest.importorskip("deepspeed")
    return raytrain.Job.load(f"finished/{name}/job.yaml")


@each_run
def test_an_export_predicts_as_it_did_with_no_run_or_starting_model_beside_it(name, expected):
    Path("finished", name, "model").rename("export")
    for folder in ("finished", "unfinished", "models"):
        shutil.rmtree(folder)
    found = raytrain.predict("export", expected["corpus"]["files"]["test"])
    assert_holds(found, expected["predictions"])


def on_todays_grid(evaluation):
    """The releases tried more thresholds, and one that is no longer tried cannot be the best."""
    if not (tried := evaluation.get("threshold")):
        return evaluation
    kept = tried if tried["best"] in THRESHOLDS else {"chosen_on": tried["chosen_on"]}
    curve = [point for point in tried["validation"] if point[0] in THRESHOLDS]
    return evaluation | {"threshold": kept | {"validation": curve}}


@each_run
def test_a_run_scores_as_it_did(name, expected):
    found = raytrain.evaluate(f"finished/{name}", expected["corpus"]["files"]["test"])
    # A boundary model's loss depended on its micro-batches, and its prompt had the choices once for each instance.
    changed = {"loss", "data"} if name == "boundary" else set()
    kept = {key: value for key, value in expected["evaluation"].items() if key not in changed}
    assert_holds(found, on_todays_grid(kept))


@each_run
def test_a_finished_job_is_known_again_from_data_that_is_prepared_anew(name):
    result = stored.read_json(f"finished/{name}/result.json")
    command = raytrain.tune if name == "sweep" else raytrain.train
    assert_holds(command(job_of(name)), result)
    assert stored.read_json(f"finished/{name}/result.json") == result


@pytest.mark.parametrize(("version", "name"), [(2, name) for name in EXPECTED[2]])
def test_a_finished_job_is_known_again_from_its_short_job_file(name):
    """That file leaves to the run what a later release may choose otherwise."""
    if name == "zero":
        pytest.importorskip("deepspeed")
    result = stored.read_json(f"finished/{name}/result.json")
    command = raytrain.tune if name == "sweep" else raytrain.train
    assert_holds(command(raytrain.Job.load(f"jobs/{name}.yaml", ["storage=finished"])), result)
    assert stored.read_json(f"finished/{name}/result.json") == result


@each_run
def test_a_prepared_corpus_is_used_as_it_is(name, expected):
    manifest = stored.adopt_corpus(expected["corpus"], "finished") / "manifest.json"
    written = manifest.stat().st_mtime_ns
    command = raytrain.tune if name == "sweep" else raytrain.train
    assert_holds(command(job_of(name))["data"], expected["result"]["data"])
    assert list(Path("finished/.prepared").glob("*/manifest.json")) == [manifest]
    # `check` reads anew, and a boundary model's prompt no longer has a structure's choices for each instance.
    changed = {"tokens"} if name == "boundary" else set()
    data = {split: {key: own[key] for key in own.keys() - changed} for split, own in expected["result"]["data"].items()}
    assert_holds(raytrain.check(job_of(name))["data"], data)
    assert manifest.stat().st_mtime_ns == written


@pytest.mark.parametrize("changed", ["job", "data"])
def test_a_changed_job_is_still_refused(changed):
    job = job_of("own")
    if changed == "job":
        job = job.replace({"task_options.buckets": 16})
    else:
        Path("data/own.jsonl").write_text(Path("data/own.jsonl").read_text().replace("Oslo", "Rome"))
    with pytest.raises(raytrain.UserError, match="task_options.buckets" if changed == "job" else "data.train"):
        raytrain.train(job)


def page_of(folder):
    return html.unescape(Path(raytrain.report(folder)).read_text(encoding="utf-8"))


@each_run
def test_a_finished_run_is_reported_with_its_scores(name, expected):
    page, result = page_of(f"finished/{name}"), expected["result"]
    assert ">finished<" in page
    assert f">{result['test'][result['metric']]:.4f}<" in page
    assert f">{result['test']['loss']:.4f}<" in page


@pytest.mark.parametrize(("version", "name", "leader"), UNFINISHED)
def test_an_unfinished_run_is_reported_with_its_last_validation(name, leader):
    page = page_of(f"unfinished/{name}")
    last = [line for line in stored.steps_of(f"unfinished/{name}/{leader}") if "validation" in line][-1]
    assert ">not finished<" in page
    assert f">{last['validation']['loss']:.4f}<" in page


@pytest.mark.parametrize("version", [2])
def test_an_unfinished_search_of_rates_is_reported_with_the_score_of_each_trial():
    page, trials = page_of("unfinished/sweep"), stored.read_json("unfinished/sweep/sweep.json")["trials"]
    assert ">not finished<" in page
    assert [f">{trial['curve'][-1]['score']:.4f}<" in page for trial in trials] == [True] * 3
