"""What the first release stored, opened without Ray."""

import html
import shutil
from pathlib import Path

import pytest

import raytrain
from tests.release import stored
from tests.release.stored import assert_holds

EXPECTED = stored.read("expected.json")
each_run = pytest.mark.parametrize("name", EXPECTED)


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    stored.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


def job_of(name):
    if name == "zero":
        pytest.importorskip("deepspeed")
    return raytrain.Job.load(f"finished/{name}/job.yaml")


@each_run
def test_an_export_predicts_as_it_did_with_no_run_or_starting_model_beside_it(name):
    Path("finished", name, "model").rename("export")
    for folder in ("finished", "unfinished", "models"):
        shutil.rmtree(folder)
    found = raytrain.predict("export", EXPECTED[name]["corpus"]["files"]["test"])
    assert_holds(found, EXPECTED[name]["predictions"])


@each_run
def test_a_run_scores_as_it_did(name):
    found = raytrain.evaluate(f"finished/{name}", EXPECTED[name]["corpus"]["files"]["test"])
    assert_holds(found, EXPECTED[name]["evaluation"])


@each_run
def test_a_finished_job_is_known_again_from_data_that_is_prepared_anew(name):
    result = stored.read_json(f"finished/{name}/result.json")
    command = raytrain.tune if name == "sweep" else raytrain.train
    assert_holds(command(job_of(name)), result)
    assert stored.read_json(f"finished/{name}/result.json") == result


@each_run
def test_a_prepared_corpus_is_used_as_it_is(name):
    manifest = stored.adopt_corpus(EXPECTED[name]["corpus"], "finished") / "manifest.json"
    written = manifest.stat().st_mtime_ns
    command = raytrain.tune if name == "sweep" else raytrain.train
    assert_holds(command(job_of(name))["data"], EXPECTED[name]["result"]["data"])
    assert list(Path("finished/.prepared").glob("*/manifest.json")) == [manifest]
    assert_holds(raytrain.check(job_of(name))["data"], EXPECTED[name]["result"]["data"])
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
def test_a_finished_run_is_reported_with_its_scores(name):
    page, result = page_of(f"finished/{name}"), EXPECTED[name]["result"]
    assert ">finished<" in page
    assert f">{result['test'][result['metric']]:.4f}<" in page
    assert f">{result['test']['loss']:.4f}<" in page


@pytest.mark.parametrize(("name", "leader"), [("ddp", "."), ("zero", "."), ("own", "."), ("sweep", "trials/001")])
def test_an_unfinished_run_is_reported_with_its_last_validation(name, leader):
    page = page_of(f"unfinished/{name}")
    last = [line for line in stored.steps_of(f"unfinished/{name}/{leader}") if "validation" in line][-1]
    assert ">not finished<" in page
    assert f">{last['validation']['loss']:.4f}<" in page
