"""Sweeps end to end, on one real Ray that the tests share."""

import csv
import os
import sys
import time

import psutil
import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import raytrain
from raytrain.search.state import SweepState
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from tests.rigs.faulty import witnessed
from tests.rigs.local_cluster import kill_tree
from tests.rigs.ranks import curve, fit, fit_and_finish, make_run
from tests.rigs.samples import ROOT, command, make_job
from tests.rigs.sweeps import BASE, SPLITS

pytestmark = pytest.mark.usefixtures("cluster")


def assert_tune_has_the_sweep(result):
    """One of Tune's trials for each, with its values and its whole curve."""
    analysis = tune.ExperimentAnalysis(result["ray_experiment"])
    found = {str(trial): trial for trial in analysis.trials}
    assert len(analysis.trials) == len(found) >= len(result["trials"])
    for own in result["trials"]:
        [trial] = [each for name, each in found.items() if name.endswith(f"-{own['number']:03d}")]
        assert (trial.config, trial.is_finished()) == (own["values"], True)
        frame = analysis.trial_dataframes[trial.trial_id]
        scores = dict(zip(frame["step"], frame[result["metric"]], strict=True)) if own["curve"] else {}
        assert scores == {point["step"]: point["score"] for point in own["curve"]}
    assert analysis.get_best_config("loss", "min") == result["best"]["values"]


def test_a_sweep_drops_the_weak_confirms_its_winner_and_can_be_extended(tmp_path, encoder):
    space = {"train.head_lr": {"grid": [10.0, 1e-6, 1e-5, 3e-3]}, "model.max_length": {"choice": [128, 256]}}
    values = BASE | {"tune": {"trials": 6, "space": space, "concurrency": 1}, "train.lora.rank": 2}
    job = make_job(tmp_path, encoder(), values, **SPLITS)
    result, folder = raytrain.tune(job), RunFolder.of(job)
    trials = result["trials"]
    assert trials[0]["values"] == {"train.head_lr": 5e-3, "model.max_length": 512}
    assert [trial["status"] for trial in trials[:4]] == ["finished", "failed", "stopped", "stopped"]
    assert "diverged" in trials[1]["error"]
    assert_tune_has_the_sweep(result)
    assert result["best"]["score"] == min(trial["score"] for trial in trials if trial["status"] == "finished")
    assert (result["validation"]["loss"], result["test"]["rows"]) == (result["best"]["score"], 24)
    exported = raytrain.evaluate(folder.model, job.data.validation)
    assert exported["loss"] == pytest.approx(result["best"]["score"], rel=1e-4)
    assert len(list(folder.trials.glob("*/checkpoints/*"))) == 1
    with (folder.path / "trials.csv").open() as file:
        assert [line["status"] for line in csv.DictReader(file)] == [trial["status"] for trial in trials]

    # All ran in one actor, the third of them straight after one that diverged.
    for trial in trials[2:5]:
        alone = make_run(job.replace({**trial["values"], "name": f"alone-{trial['number']}"}))
        fit(alone)
        assert trial["steps"] > 0
        assert curve(folder.trial(trial["number"])) == pytest.approx(
            curve(alone.folder)[: 3 * trial["steps"]], rel=1e-5
        )

    written = {path: path.stat().st_mtime_ns for path in folder.trials.glob("*/metrics.jsonl")}
    assert len(written) == 6
    extended = raytrain.tune(job.replace({"tune.trials": 7, "tune.confirm_seeds": 2}))
    assert (extended["trials"][:6], len(extended["trials"])) == (trials, 7)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert [len(set(each["scores"])) for each in extended["confirmation"]["trials"]] == [2, 2, 2]
    assert read_json(folder.result) == extended


def test_the_default_sweep_has_one_winner_at_any_concurrency_and_after_a_kill(tmp_path, encoder):
    data = make_job(tmp_path, encoder(), **SPLITS).data
    train = {"batch_size": 4, "max_steps": 20, "log_every": 1, "metric": "loss"}
    scaling = {"resources": {"CPU": 1}}  # Another number of threads rounds otherwise.
    job = raytrain.Job(storage=tmp_path / "runs", model={"name": encoder()}, data=data, train=train, scaling=scaling)
    result, folder = raytrain.tune(job.replace({"tune.concurrency": 1})), RunFolder.of(job)
    assert folder.read_job().tune.search == "rates"
    assert tuple(result["trials"][0]["values"].values()) == make_run(folder.read_job()).task.default_rates(20)
    assert [trial["status"] for trial in result["trials"]].count("finished") == 2
    assert 2 < result["cost_in_runs"] < len(result["trials"])
    assert len(list(folder.trials.glob("*/checkpoints/*"))) == 1
    assert "The sweep cost as many steps as" in folder.report.read_text()
    again = make_run(raytrain.Job.load(folder.path / "best.yaml"))
    fit(again)
    assert curve(folder.trial(result["best"]["number"])) == curve(again.folder)

    killed = job.replace({"name": "killed", "tune.concurrency": 2})
    (tmp_path / "job.yaml").write_text(killed.to_yaml())
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    process = psutil.Popen([sys.executable, "-m", "raytrain", "tune", tmp_path / "job.yaml"], cwd=ROOT, env=environment)
    while sum(bool(trial.curve) for trial in SweepState.read(RunFolder.of(killed)).trials) < 3:
        assert process.poll() is None
        time.sleep(0.02)
    kill_tree(process)
    resumed = raytrain.tune(killed)
    assert "tensorboard failed" not in RunFolder.of(killed).transcript.read_text()
    courses = [[(each["values"], each["steps"]) for each in own["trials"]] for own in (result, resumed)]
    assert (courses[1], resumed["best"]["number"]) == (courses[0], result["best"]["number"])
    assert_tune_has_the_sweep(result)
    assert_tune_has_the_sweep(resumed)


def test_pbt_hands_on_checkpoints_with_new_rates_and_its_schedule_can_be_trained_again(tmp_path, encoder):
    keys = {
        "trials": 3,
        "scheduler": "pbt",
        "average": False,
        "concurrency": 1,
        "space": {"train.head_lr": {"log_uniform": [1e-5, 1e-2]}},
    }
    job = make_job(
        tmp_path, encoder(), BASE | {"tune": keys, "train.head_lr": 1e-4, "train.schedule": "constant"}, **SPLITS
    )
    result, folder = raytrain.tune(job), RunFolder.of(job)
    heirs = [trial for trial in result["trials"] if "train.rate_changes" in trial["values"]]
    assert heirs
    for heir in heirs:
        change = heir["values"]["train.rate_changes"][-1]
        logged = curve(folder.trial(heir["number"]), "head_lr")
        assert logged[change["step"] - 1] == change["head_lr"] != logged[change["step"] - 2]
        again = make_run(job.replace({**heir["values"], "name": f"again-{heir['number']}"}))
        groups = fit(again).strategy.optimizer.param_groups
        assert {group["lr"] for group in groups if group["part"] == "head"} == {change["head_lr"]}
        assert curve(folder.trial(heir["number"])) == pytest.approx(curve(again.folder), rel=1e-4)
    best = fit_and_finish(make_run(raytrain.Job.load(folder.path / "best.yaml")))
    assert best["test"]["loss"] == pytest.approx(result["test"]["loss"], rel=1e-4)


def test_zero_trials_on_two_workers_are_stopped_and_free_every_cpu(tmp_path, encoder):
    values = BASE | {"scaling": {"workers": 2, "strategy": "zero2"}, "train.warmup": 0.4, "model.dropout": 0.0}
    values |= {"task": "tests.rigs.faulty:Witness", "tune.space.train.head_lr": {"grid": [1e-6]}}
    job = make_job(tmp_path, encoder(), values, **SPLITS)
    result = raytrain.tune(job)
    assert witnessed(job, "steps", "workers") == [2] * 2 * (20 + 8)
    assert all(witnessed(job, "steps", "deepspeed"))
    assert len(set(witnessed(job, "steps", "pid"))) == 2, "the workers stay, through comparisons and trials"
    assert [(trial["status"], trial["steps"]) for trial in result["trials"]] == [("finished", 20), ("stopped", 8)]
    alone = make_run(job.replace({"name": "alone", "scaling": {}}))
    fit(alone)
    assert curve(RunFolder.of(job).trial(1)) == pytest.approx(curve(alone.folder), rel=1e-3)
    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_if_every_trial_fails_the_cause_is_given(tmp_path, encoder):
    values = BASE | {"task": "tests.rigs.faulty:Crashing", "tune": {"trials": 2, "search": "tpe", "concurrency": 1}}
    with pytest.raises(raytrain.TrainingError, match=r"(?s)no trial finished.*ValueError: not again"):
        raytrain.tune(make_job(tmp_path, encoder(), values, **SPLITS))


def test_tunes_own_searcher_scheduler_and_callback_drive_a_sweep_that_is_killed_and_resumes(tmp_path, encoder):
    space, options = {"train": {"head_lr": tune.loguniform(1e-6, 1e-3)}}, {"grace_period": 3, "reduction_factor": 2}
    values = {"task": "tests.rigs.faulty:PacedTask", "tune.concurrency": 1, "tune.trials": 5, "train.head_lr": 1e-6}
    job, seen = make_job(tmp_path, encoder(), BASE | values, **SPLITS), []
    named = {
        "tune.search": "ray.tune.search.optuna.optuna_search:OptunaSearch",
        "tune.search_options.seed": 1,
        "tune.scheduler": "ray.tune.schedulers.async_hyperband:AsyncHyperBandScheduler",
        "tune.scheduler_options": options,
        "tune.space.train.head_lr": {"log_uniform": [1e-6, 1e-3]},
        "tune.callbacks": {"ray.tune.logger:CSVLoggerCallback": None},
    }
    killed = job.replace({**named, "name": "killed"})
    (tmp_path / "job.yaml").write_text(killed.to_yaml())
    folder = RunFolder.of(killed)
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    process = psutil.Popen([sys.executable, "-m", "raytrain", "tune", tmp_path / "job.yaml"], cwd=ROOT, env=environment)
    while not any(trial.number == 2 and trial.curve for trial in SweepState.read(folder).trials):
        assert process.poll() is None
        time.sleep(0.02)
    kill_tree(process)
    assert [trial.status for trial in SweepState.read(folder).trials] == ["finished", "running"]
    first, second = (folder.trial(number) for number in (1, 2))
    written, timings = first.metrics.stat().st_mtime_ns, curve(second, "step_seconds")[:2]
    resumed = raytrain.tune(killed)
    assert first.metrics.stat().st_mtime_ns == written
    assert (curve(second, "step_seconds")[:2], curve(second, "step")) == (timings, list(range(1, 21)))
    assert (folder.experiment / "trial-002/progress.csv").exists()
    assert not [file for file in folder.experiment.glob("*.pkl") if b"CSVLoggerCallback" in file.read_bytes()]
    assert_tune_has_the_sweep(resumed)

    class Watching(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            seen.append((trial.config["train.head_lr"], result["training_iteration"], result["entity_f1"] >= 0))

    parts = {"searcher": OptunaSearch(seed=1), "scheduler": ASHAScheduler(**options), "callbacks": [Watching()]}
    result = raytrain.tune(job, overrides={"task": "extraction"}, space=space, **parts)
    courses = [[(each["values"], each["steps"]) for each in own["trials"]] for own in (result, resumed)]
    assert courses[0] == courses[1]
    assert {steps for _, steps in courses[0]} == {6, 20}, "ASHA's first rung is at three tenths"
    assert seen == [
        (own["train.head_lr"], tenths, True) for own, steps in courses[0] for tenths in range(1, steps // 2 + 1)
    ]


def test_a_lost_trial_goes_on_from_its_checkpoint_until_it_is_lost_too_often(tmp_path, encoder):
    scaling = {"workers": 1, "strategy": "fsdp", "retries": 1}  # The smallest trial that has a worker group to lose.
    values = {"task": "tests.rigs.faulty:Dying", "scaling": scaling, "tune": {"trials": 1, "scheduler": "none"}}
    job = make_job(tmp_path, encoder(), BASE | values | {"train.save_every": 2}, **SPLITS)
    with pytest.raises(raytrain.TrainingError, match=r"(?s)trial 1 .*worker 0 died.*same command resumes"):
        raytrain.tune(job)
    assert witnessed(job, "steps", "step") == [1, 2, 3, 3, 4]
    folder = RunFolder.of(job)
    assert [trial.status for trial in SweepState.read(folder).trials] == ["running"]
    assert Checkpoints(folder.trial(1)).last_step() == 2


def test_ctrl_c_saves_the_running_trial_and_the_same_command_finishes_the_sweep(tmp_path, encoder):
    keys = {"concurrency": 1, "scheduler": "none", "space": {"train.head_lr": {"grid": [1e-4, 1e-5]}}}
    values = {"task": "tests.rigs.faulty:Interrupting", "tune": keys, "train.save_every": 1000, "train.max_steps": 30}
    job = make_job(tmp_path, encoder(), BASE | values, **SPLITS)
    folder, driver, steps = RunFolder.of(job), tmp_path / "runs/driver", list(range(1, 31))
    (tmp_path / "job.yaml").write_text(job.to_yaml())
    driver.parent.mkdir()
    driver.write_text(str(os.getpid()))

    assert command("tune", tmp_path / "job.yaml").exit_code == 130
    *_, last = begun = witnessed(job, "steps", "step")
    assert begun == steps + steps[:last]
    assert 3 <= last < 30
    assert [path.name for path in folder.trial(2).checkpoints.iterdir()] == [f"step-{last:08d}"]
    assert not folder.result.exists()

    driver.unlink()
    assert command("tune", tmp_path / "job.yaml").exit_code == 0
    assert [trial["status"] for trial in read_json(folder.result)["trials"]] == ["finished"] * 3
    assert witnessed(job, "steps", "step") == steps * 3
