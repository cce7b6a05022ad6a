"""On a real cluster of a head and two nodes, on loopback. Only the two nodes have the resource that workers ask for."""

import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from http.client import HTTPConnection
from random import Random

import pytest
import torch
import yaml

from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from tests.rigs.live_runs import NODE, LiveRun, differences, disturb, job_to_disturb, placed
from tests.rigs.local_cluster import local_cluster
from tests.rigs.ranks import Killed, curve, fit, fit_and_finish, kill_at, make_run, on_ranks
from tests.rigs.samples import MIXED, ROOT, SHORT, make_job

ON_THE_NODES = {"device": "cpu", "workers": 2, "resources": {"CPU": 1, "trainer": 1}}
HUB_TOKEN = f"hf_{secrets.token_hex(17)}"
# Each process that makes this task, or is sent it, checks that it has the token.
_NEEDS_TOKEN = f"""
import os, zlib
from huggingface_hub import get_token
from raytrain.tasks.extraction.extraction_task import ExtractionTask

class Mine(ExtractionTask):
    def __init__(self, job):
        assert zlib.crc32(str(get_token()).encode()) == {zlib.crc32(HUB_TOKEN.encode())}, "no token"
        assert os.environ["IS_SET_UP"], "the user's own setup hook has not run"
        super().__init__(job)
"""
_ASKS_A_WORKER = """
import os, ray
from raytrain.cluster.session import connected
with connected():
    print(ray.get(ray.remote(resources={"trainer": 1})(lambda: os.environ.get("HF_TOKEN")).remote()))
"""


@pytest.fixture(scope="module")
def nodes():
    with local_cluster(dashboard=True) as cluster:
        for _ in range(2):
            cluster.add_node(**NODE)
        yield cluster


def finished(process, status=0):
    output, _ = process.communicate(timeout=400)
    assert process.returncode == status, output
    return output


def places_with_the_token(nodes, *folders):
    """Among the Jobs API's answer, Ray's files on every node, and the files in `folders`."""
    headers = {"Authorization": f"Bearer {nodes.environment['RAY_AUTH_TOKEN']}"}
    with closing(HTTPConnection(nodes.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/api/jobs/", headers=headers)
        jobs = connection.getresponse().read().decode()
    assert "runtime_env" in jobs
    found = subprocess.run(["grep", "-rlsF", HUB_TOKEN, nodes.environment["HOME"], *folders], capture_output=True)
    return found.stdout.splitlines() + ["the Jobs API"] * (HUB_TOKEN in jobs)


def write_project(folder, model, values):
    """A job file, its data and its model, all by relative paths."""
    shutil.copytree(model, folder / "encoder")
    make_job(folder, model, train=MIXED, validation=MIXED[:3])
    job = {"model": {"name": "encoder"}, "data": {"train": "train.jsonl", "validation": "validation.jsonl"}}
    job |= {"train": {"max_steps": 5, "batch_size": 4}, "extraction": {"architecture": "span"}, **values}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


def test_plain_ray_job_submit_trains_across_the_nodes(tmp_path, encoder, nodes):
    write_project(tmp_path / "project", encoder(), {"scaling": ON_THE_NODES})

    def submit(*overrides):
        options = ["--address", nodes.url, "--runtime-env", ROOT / "jobs/runtime-env.yaml", "--working-dir", "."]
        command = ["ray", "job", "submit", *options, "--", "python", "-m", "raytrain", "train", "job.yaml", *overrides]
        environment = nodes.environment | {"RAY_ADDRESS": nodes.url}
        return subprocess.run(command, cwd=tmp_path / "project", env=environment, capture_output=True, text=True)

    assert "Give storage that lasts" in submit().stdout
    done = submit(f"storage={tmp_path / 'runs'}")
    assert done.returncode == 0, done.stdout + done.stderr
    run = tmp_path / "runs/run"
    assert read_json(run / "result.json")["steps"] == 5
    assert {node for _, node in placed(run, "worker").values()} == set(nodes.nodes) - {nodes.head}
    assert nodes.environment["RAY_AUTH_TOKEN"] not in done.stdout + (run / "train.log").read_text()


def test_raytrain_submit_ships_a_sweep_with_its_own_task_and_returns_its_status(tmp_path, encoder, nodes):
    project = tmp_path / "project"
    values = {"task": "mine.task:Mine", "storage": str(tmp_path / "runs"), "tune": {"trials": 2, "search": "random"}}
    write_project(project, encoder(), values | {"scaling": ON_THE_NODES | {"workers": 1}})
    runtime_env = {"worker_process_setup_hook": "mine.set_up", "env_vars": {"MLFLOW_DISABLE_TELEMETRY": "true"}}
    (project / "mine").mkdir()
    (project / "mine/__init__.py").write_text("import os\ndef set_up(): os.environ['IS_SET_UP'] = 'yes'")
    (project / "mine/task.py").write_text(_NEEDS_TOKEN)
    (project / "env.yaml").write_text(yaml.safe_dump(runtime_env))

    command = ["submit", "tune", "job.yaml", "--address", nodes.url, "--runtime-env=env.yaml"]

    def submit(*arguments, **variables):
        environment = nodes.environment | {"HF_TOKEN": HUB_TOKEN} | variables
        return nodes.raytrain(*command, *arguments, cwd=project, env=environment)

    output = finished(submit("track.mlflow=true"))
    assert "2 at a time" in output
    assert "Best of 2 trials" in output
    assert (tmp_path / "runs/run/model/model.safetensors").exists()
    assert (places_with_the_token(nodes, tmp_path), HUB_TOKEN in output) == ([], False)
    with closing(sqlite3.connect(tmp_path / "runs/run/mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)] * 3

    (project / "train.jsonl").write_text("{")
    assert "\n  train.jsonl:1: broken JSON" in finished(submit(), status=2)
    assert "Give storage that lasts" in finished(submit("storage=runs"), status=2)
    refused = finished(submit(RAY_AUTH_TOKEN="not-the-token"), status=2)
    assert "token is missing or wrong" in refused
    assert "not-the-token" not in refused
    for variables in ({}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": ""}):
        unheard = finished(submit("--address", "http://127.0.0.1:1", **variables), status=2)
        assert "cannot reach Ray's Jobs API" in unheard
    detached = finished(submit("--detach"))
    assert ("raytrain-run-" in detached, "broken JSON" in detached) == (True, False)


def test_a_driver_on_the_cluster_gives_its_workers_the_hub_token(nodes):
    environment = nodes.environment | {"HF_TOKEN": HUB_TOKEN}
    done = subprocess.run([sys.executable, "-c", _ASKS_A_WORKER], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [HUB_TOKEN], done.stderr
    assert places_with_the_token(nodes) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_what_only_the_driver_sees_and_what_cannot_fit(tmp_path, encoder, nodes):
    write_project(tmp_path, encoder(), {"scaling": ON_THE_NODES})
    # To each process, this path means its own working folder.
    unshared = finished(nodes.raytrain("train", "job.yaml", "storage=/proc/self/cwd/runs", cwd=tmp_path), status=2)
    assert "does not see what the driver wrote" in unshared
    too_many = nodes.raytrain(
        "train", "job.yaml", "scaling.workers=3", "model.name=/proc/self/cwd/encoder", cwd=tmp_path
    )
    assert "no room for 3 workers with 1 CPU, 1 trainer each; the cluster has room for 2" in finished(
        too_many, status=2
    )
    assert len(list(tmp_path.glob("runs/.models/*/model.safetensors"))) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_each_gpu_that_torch_cannot_use_is_named_before_training(tmp_path, encoder, nodes):
    write_project(tmp_path, encoder(), {})
    node = nodes.add_node(num_cpus=2, num_gpus=2)
    try:
        output = finished(nodes.raytrain("train", "job.yaml", cwd=tmp_path), status=2)
    finally:
        nodes.kill_node(node)
    assert f"Ray sees a GPU on {socket.gethostname()}, but torch {torch.__version__}" in output
    assert "cannot use it as cuda:0" in output
    assert "cannot use it as cuda:1" in output
    assert "Restarting" not in output


def test_a_run_is_bit_identical_after_kills(tmp_path, encoder, nodes):
    job = job_to_disturb(tmp_path, encoder(), kills=2)
    undisturbed = make_run(job)
    on_ranks(fit_and_finish, undisturbed)
    run = LiveRun(nodes, job.replace({"name": "disturbed", "task": "tests.rigs.faulty:AwaitingItsPool"}))
    assert len(list(disturb(run, ["collator", "save"], Random(0)))) == 2
    assert differences(run.folder, undisturbed.folder.path) == []
    assert [node for _, node in run.placed("a collator of worker").values()] == [nodes.head] * 2
    assert [restart["cause"] for restart in read_json(run.folder / "result.json")["restarts"]] == ["worker 0 died"]


def test_an_elastic_run_shrinks_grows_and_saves_on_sigterm(tmp_path, encoder, nodes):
    values = SHORT | {"model.dropout": 0.0, "train.max_steps": 10_000, "train.save_every": 1000, "train.warmup": 5}
    values |= {"task": "tests.rigs.faulty:PacedTask", "scaling": ON_THE_NODES | {"workers": [1, 2]}}
    values |= {"train.encoder_lr": 2e-5, "train.head_lr": 2e-5}  # Or rounding errors grow over so many steps.
    job = make_job(tmp_path, encoder(), values | {"train.save_minutes": 0.01}, train=MIXED)
    run = LiveRun(nodes, job)

    def train_on(workers):
        run.wait_until(
            lambda: (
                run.output.rpartition("steps on ")[2].startswith(workers)
                and "loss" in run.output.rpartition("steps on ")[2]
            )
        )
        run.wait_for_step(len(run.lines()) + 10)

    train_on("2 CPU workers")
    nodes.kill_node(run.placed("worker")[1][1])
    train_on("1 CPU worker")
    nodes.add_node(**NODE)
    train_on("2 CPU workers")
    run.driver.send_signal(signal.SIGTERM)
    assert run.driver.wait(60) == 130

    steps = len(run.lines())
    assert (run.folder / f"checkpoints/step-{steps:08d}").exists()
    alone = make_run(job.replace({"name": "alone", "task": "extraction"}))
    with pytest.raises(Killed):
        fit(alone, report=kill_at(steps))
    assert curve(RunFolder.of(job), "step", "loss") == pytest.approx(curve(alone.folder, "step", "loss"), rel=1e-3)
