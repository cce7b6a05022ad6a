"""On separate hosts, whose own names resolve to 127.0.1.1, with S3 as the only shared storage."""

import json
import re
import signal

import pytest

from tests.rigs import hosts
from tests.rigs.host_cluster import Site, agree, paced_job, seconds_to_recover, train_on
from tests.rigs.samples import MIXED, ROOT, write_jsonl

pytestmark = [pytest.mark.ray, pytest.mark.skipif(bool(hosts.why_not()), reason=str(hosts.why_not()))]


@pytest.fixture(scope="module")
def site(encoder, tmp_path_factory):
    write_jsonl(rows := tmp_path_factory.mktemp("rows") / "rows.jsonl", MIXED)
    with hosts.network() as network:
        yield Site(network, encoder(), rows)


def test_zero_3_on_two_hosts_has_one_machines_losses_and_its_model_is_fetched(site):
    # Ray would leave out a folder of this name, as the runtime environment excludes it.
    (site.laptop.home / "tests").mkdir()
    write_jsonl(site.laptop.home / "tests/held-out.jsonl", MIXED[:3])
    job = site.job({"name": "sharded", "train.max_steps": 6, "scaling.strategy": "zero3"})
    run = site.submit(job, "data.test=tests/held-out.jsonl", f"--runtime-env={ROOT / 'jobs/runtime-env.yaml'}")
    run.wait_for("Rows: ")
    run.send_signal(signal.SIGINT)
    assert f"The run goes on without this command:\n  raytrain status '{site.uri('sharded')}'" in run.finished(130)
    assert "Running entrypoint" not in run.output

    followed = site.laptop.raytrain("logs", site.uri("sharded"), "--follow").finished()
    assert re.search("Training 6 steps on 2 CPU workers.*step 6/6.*The run has finished", followed, re.DOTALL)
    assert agree(site.losses(job), site.losses_alone(job, 6))
    everything = site.laptop.raytrain("logs", site.uri("sharded"), "--all").finished()
    assert len(set(re.findall(r"worker \d is on node (\w+)", everything))) == 2
    site.laptop.raytrain("fetch", site.uri("sharded")).finished()
    assert json.loads((site.laptop.home / "sharded/result.json").read_text())["test"]["rows"] == 3
    assert (site.laptop.home / "sharded/model/model.safetensors").exists()


def test_a_sweeps_trials_each_train_under_zero_on_two_hosts(site):
    tune = {"scheduler": "none", "space": {"train.encoder_lr": {"grid": [1e-4]}}}
    values = {"train.max_steps": 4, "train.warmup": 2, "scaling.strategy": "zero2", "tune": tune}
    job = site.job({"name": "sweep", "data.validation": "rows.jsonl", **values})
    (site.laptop.home / "job.yaml").write_text(job.to_yaml())
    output = site.laptop.raytrain("submit", "tune", "job.yaml", f"--address={site.head.address}:8265").finished()
    assert "Trying 2 settings, 1 at a time, each on 2 CPU workers" in output
    assert output.count("finished at step 4") == 2, output
    runs = {run["name"]: run["status"] for run in site.dashboard("/api/train/v2/runs/v1")["train_runs"]}
    assert runs["sweep/trials/001"] == "FINISHED"


def test_a_fault_in_a_sent_file_is_told_by_its_own_name(site):
    (site.laptop.home.parent / "broken.jsonl").write_text("{")
    job = site.job({"name": "broken", "data.train": "/tmp/broken.jsonl"})
    assert "\n  /tmp/broken.jsonl:1: broken JSON" in site.submit(job).finished(2)
    status = site.status(job)
    assert (status["state"], "\n  /tmp/broken.jsonl:1:" in status["error"]) == ("failed", True)


def test_workers_that_cannot_reach_each_other_are_named_and_not_tried_again(site):
    first, second = site.workers.values()
    first.run("ip", "route", "add", "blackhole", second.address).finished()
    try:
        output = site.submit(site.job({"name": "apart"})).finished(1)
    finally:
        first.run("ip", "route", "del", "blackhole", second.address).finished()
    assert re.search(rf"on {first.name} \({first.address}\) cannot reach worker \d on {second.name} ", output)
    assert "Restarting" not in output


def test_a_detached_run_outlasts_a_drained_and_an_unplugged_host_and_is_stopped(site):
    job = paced_job(site, {"name": "disturbed", "train.save_every": 1000})
    site.submit(job, "--detach").finished()
    assert re.search(r"disturbed +\S+ +running", site.laptop.raytrain("list", site.uri()).finished())
    log = site.laptop.raytrain("logs", site.uri(job.name), "--follow")
    train_on(log, 3)
    seconds_to_recover(log, lambda: site.drain(site.workers.popitem()[1]))
    steps = re.findall(r"^step (\d+)/", log.output, re.MULTILINE)
    assert len(steps) == len(set(steps))

    site.add_worker()
    log.wait_for("\nstep ", after="room for more workers")
    name, unplugged = site.workers.popitem()
    seconds_to_recover(log, unplugged.unplug)
    assert site.status(job)["rows_per_second"] > 0
    stopped = json.loads(site.laptop.raytrain("stop", site.uri(job.name), "--json").finished())
    assert stopped["state"] == "stopped"
    assert [restart["cause"] for restart in stopped["restarts"]] == [
        "a worker's node is about to leave",
        "the cluster has room for more workers",
        f"the host {name} ({unplugged.address}) does not answer",
    ]
    assert log.finished().endswith("The run has stopped.\n")
    assert agree(site.losses(job), site.losses_alone(job, stopped["step"]))

    def ray_job():
        named = (each for each in site.dashboard("/api/jobs/") if each["metadata"])  # Ray lists them in any order.
        return next(each["status"] for each in named if each["metadata"].get("name") == job.name)

    hosts.wait_until(lambda: ray_job() != "RUNNING", "the job's end")
    runs = [run for run in site.dashboard("/api/train/v2/runs/v1")["train_runs"] if run["name"] == job.name]
    assert (ray_job(), max(runs, key=lambda run: run["start_time_ns"])["status"]) == ("SUCCEEDED", "FINISHED")
