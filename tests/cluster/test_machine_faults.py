"""A fault of the machine is no verdict on a trial, and a worker that lacks memory gets smaller micro-batches."""

import os
import subprocess
import sys

import pytest

import raytrain
from raytrain import TrainingError
from raytrain.cluster import restarts
from raytrain.cluster.placement import Placement
from raytrain.cluster.restarts import GroupLost, Retries
from raytrain.search.state import SweepState
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from raytrain.training.batches import SplitCollator
from tests.rigs.faulty import witnessed
from tests.rigs.ranks import ALONE, curve, make_run
from tests.rigs.samples import MIXED, ROOT, SHORT, command, make_job
from tests.rigs.sweeps import BASE, SPLITS

ONE_WORKER = Placement(1, {"CPU": 1}, 1, (), embedded=True)
DEATH = GroupLost("worker 0 died", "death")


def grid(*rates):
    tune = {"concurrency": 1, "scheduler": "none", "space": {"train.head_lr": {"grid": list(rates)}}}
    return BASE | {"tune": tune, "train.max_steps": 6, "train.save_every": 2}


def test_a_worker_that_is_killed_for_memory_gets_smaller_micro_batches_until_they_have_one_row(tmp_path, encoder):
    run, retries, rows = make_run(make_job(tmp_path, encoder(), SHORT, train=MIXED)), Retries(), []
    with pytest.raises(TrainingError, match=r"no memory, and scaling.retries=3 is used up"):
        for _ in range(20):
            batches = map(SplitCollator(run, "train", ALONE).collate_step, range(1, 10))
            rows.append(max(batch.rows for step in batches for batch in step))
            restart = retries.after(GroupLost("no memory", "memory"), run, ONE_WORKER)
            run = run.with_values({"train.max_tokens": restart.get("max_tokens", run.job.train.max_tokens)})
    assert rows[0] == 4 > rows[1]
    assert rows[-4:] == [1] * 4


def test_the_kernels_count_tells_a_kill_for_memory_from_another_death(tmp_path, encoder, monkeypatch):
    run, events = make_run(make_job(tmp_path, encoder(), SHORT, train=MIXED)), tmp_path / "memory.events"
    monkeypatch.setattr(restarts, "_KILL_COUNTS", [str(events)])
    events.write_text("oom 3\noom_kill 3\n")
    killed, died = Retries(), Retries()
    assert ["max_tokens" in died.after(DEATH, run, ONE_WORKER) for _ in range(2)] == [False, True]
    events.write_text("oom 4\noom_kill 4\n")
    restart = killed.after(DEATH, run, ONE_WORKER)
    assert ("max_tokens" in restart, "ran out of main memory" in restart["cause"]) == (True, True)


@pytest.mark.parametrize("task", ["Swelling", "Greedy"])
def test_a_trial_that_lacks_memory_goes_on_with_smaller_micro_batches(cluster, tmp_path, encoder, task):
    rows = [each | {"input": each["input"] + " big"} for each in SPLITS["train"]]
    job = make_job(
        tmp_path, encoder(), grid(5e-3) | {"task": f"tests.rigs.faulty:{task}"}, train=rows, validation=MIXED[:1]
    )
    result = raytrain.tune(job)
    assert [(trial["status"], trial["steps"]) for trial in result["trials"]] == [("finished", 6)]
    assert result["restarts"][-1]["max_tokens"] < 2048
    assert curve(RunFolder.of(job).trial(1), "rows_per_step") == [4] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_stops_a_sweep_and_the_same_command_resumes_it(cluster, tmp_path, encoder):
    job = make_job(tmp_path, encoder(), grid(1e-3, 1e-4) | {"task": "tests.rigs.faulty:Filling"}, **SPLITS)
    folder, full = RunFolder.of(job), tmp_path / "runs/full"
    full.parent.mkdir()
    full.touch()
    with pytest.raises(TrainingError, match=r"(?s)its disk is full.*No trial was given up"):
        raytrain.tune(job)
    assert [trial.status for trial in SweepState.read(folder).trials] == ["finished", "running"]
    assert Checkpoints(folder.trial(2)).last_step() == 2

    full.unlink()
    (tmp_path / "runs/metrics.jsonl").replace(folder.trial(2).metrics)
    assert [trial["status"] for trial in raytrain.tune(job)["trials"]] == ["finished"] * 3
    assert witnessed(job, "steps", "step")[6:14] == [1, 2, 3, 4, 3, 4, 5, 6]


def test_a_sweep_without_its_checkpoints_is_reopened(cluster, tmp_path, encoder, capsys):
    job = make_job(tmp_path, encoder(), grid(1e-3), **SPLITS)
    first, folder = raytrain.tune(job), RunFolder.of(job)
    assert first["average"]["exported"]
    (folder.model / "model.onnx").write_text("mine")
    assert command("clean", folder.path.parent, "--checkpoints", "--yes").exit_code == 0

    confirmed, resolved = (each.replace({"tune.confirm_seeds": 2}) for each in (job, folder.read_job()))
    folder.begin("tune", resolved, folder.digests(), confirmed)  # As far as a command that is killed gets.
    assert read_json(folder.result) == first
    assert "stopped" in command("status", folder.path).stdout
    result = raytrain.tune(confirmed)
    assert (result["test"], len(result["confirmation"]["trials"])) == (first["test"], 2)
    assert folder.is_finished

    folder.result.unlink()  # As the last release left such a sweep.
    (folder.model / "model.safetensors").unlink()
    assert raytrain.tune(confirmed)["validation"]["loss"] == pytest.approx(first["best"]["score"], rel=1e-3)
    assert "is trained again" in capsys.readouterr().err
    assert (folder.model / "model.onnx").read_text() == "mine"


@pytest.mark.ray
def test_a_ray_that_does_not_start_in_time_is_a_clear_error(tmp_path, encoder):
    (tmp_path / "job.yaml").write_text(make_job(tmp_path, encoder(), SHORT, train=MIXED).to_yaml())
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run(
        [sys.executable, "-m", "raytrain", "train", tmp_path / "job.yaml"],
        cwd=ROOT,
        env=environment | {"RAY_gcs_server_port_wait_time_s": "0"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "Error: Ray did not start: " in done.stderr
