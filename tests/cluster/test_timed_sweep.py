"""A sweep over models with a deadline, and cross-validation, on the real Ray that the tests share."""

import time

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import raytrain
from raytrain.events import StepsTrained
from raytrain.process import in_background
from raytrain.search.state import SweepState
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from tests.rigs.browser import CHROMIUM, opened
from tests.rigs.ranks import curve, fit, fit_and_finish, make_run
from tests.rigs.samples import EXAMPLE, command, make_job, read_jsonl

pytestmark = pytest.mark.usefixtures("cluster")
TOPICS = {split: read_jsonl(EXAMPLE / f"topics/{split}.jsonl")[:180] for split in ("train", "validation", "test")}


def test_a_sweep_over_models_waits_in_a_queue_is_broken_off_and_still_gets_its_minutes(tmp_path, encoder):
    models = [encoder("distilbert"), encoder()]
    values = {"task": "classification", "model.name": models, "tune.minutes": 10, "train.max_steps": 40}
    # The number of trials ends it, so that what it does is the same on a slow machine.
    job = make_job(tmp_path, encoder(), values | {"train.log_every": 1, "tune.trials": 3}, **TOPICS)
    folder = RunFolder.of(job)
    other_job = placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert other_job.wait(60)

    def ending_once_awaited():
        while not folder.sweep.exists():
            time.sleep(0.05)
        time.sleep(4)
        remove_placement_group(other_job)
        return time.monotonic()

    def breaking(event):
        if isinstance(event, StepsTrained):
            raise ZeroDivisionError

    ended = in_background(ending_once_awaited, "other job")
    with pytest.raises(ZeroDivisionError):
        raytrain.tune(job, callbacks=[breaking])
    used = SweepState.read(folder).seconds
    assert used < time.monotonic() - ended.result()

    result = raytrain.tune(job)
    assert 0 < used < 60 * result["minutes"]
    assert [model["name"] for model in result["models"]] == models
    assert all(model["frozen_score"] > 0.3 and model["milliseconds"] for model in result["models"])
    best = result["best"]
    assert best["score"] == max(trial["score"] for trial in result["trials"])
    assert read_json(folder.model / "raytrain.json")["job"]["task"] == "classification"
    again = make_run(raytrain.Job.load(folder.path / "best.yaml"))
    fit(again)
    assert curve(folder.trial(best["number"]))[:6] == pytest.approx(curve(again.folder)[:6], rel=1e-3)
    if CHROMIUM:
        with opened(folder.report) as page:
            assert best["values"]["model.name"] in page.locator("main > p").first.inner_text()
            assert {"accuracy against speed", "Accuracy against the share answered"} < {
                *page.locator("h3").all_inner_texts()
            }


def test_train_with_folds_scores_each_and_exports_a_model_of_all_rows(tmp_path, encoder):
    values = {"task": "classification", "data.folds": 3, "train.max_steps": 6}
    job = make_job(tmp_path, encoder(), values, train=TOPICS["train"], test=TOPICS["test"])
    (tmp_path / "job.yaml").write_text(job.to_yaml())
    done, folder = command("train", tmp_path / "job.yaml"), RunFolder.of(job)
    assert "Validation accuracy over 3 folds: mean" in done.stdout
    result = folder.read_result()
    alone = [
        fit_and_finish(make_run(job.replace({"name": f"fold-{fold}", "data.fold": fold, "train.eval_every": 6})))
        for fold in (1, 2, 3)
    ]
    assert result["spreads"][0]["scores"] == [each["validation"]["accuracy"] for each in alone]
    _, temperature, _ = sorted(each["fitted_values"]["classification.temperature"] for each in alone)
    whole = fit_and_finish(
        make_run(job.replace({"name": "whole", "data.folds": None, "classification.temperature": temperature}))
    )
    assert result["test"]["loss"] == pytest.approx(whole["test"]["loss"], rel=1e-3)
    assert raytrain.train(job) == result


def test_a_timed_sweep_on_two_workers_chooses_by_the_mean_of_folds_and_seeds(tmp_path, encoder):
    values = {"task": "classification", "data.folds": 2, "train.seeds": 2, "train.max_steps": 4, "scaling.workers": 2}
    job = make_job(tmp_path, encoder(), values | {"tune": {"minutes": 10, "trials": 2}}, train=TOPICS["train"])
    result = raytrain.tune(job)
    first, second = result["spreads"]
    assert (first["trial"], len(first["scores"]), len(second["scores"])) == (result["best"]["number"], 4, 4)
    assert first["mean"] >= second["mean"]
    assert SweepState.read(RunFolder.of(job)).trials[-1].progress.step == result["model_step"] == 4
