"""`ray up` and Ray's own autoscaler, with the node types and start commands of `cluster.yaml`, on separate hosts."""

import json
import re
import shutil
from urllib.parse import urlencode

import pytest

from raytrain import Job
from tests.rigs import hosts
from tests.rigs.node_provider import cloud, cluster_file
from tests.rigs.samples import MIXED, write_jsonl

pytestmark = [pytest.mark.ray, pytest.mark.skipif(bool(hosts.why_not()), reason=str(hosts.why_not()))]


@pytest.fixture(scope="module")
def launched(encoder):
    """The cloud, and a function that starts a command with these keys on the head."""
    with hosts.network() as network, cloud(network) as machines:
        s3, laptop = hosts.S3Server(network), network.add_host("laptop")
        (laptop.home / "cluster.yaml").write_text(json.dumps(cluster_file()))
        (laptop.home / ".ray").mkdir()
        (laptop.home / ".ray/auth_token").write_text(network.environment.pop("RAY_AUTH_TOKEN"))
        laptop.run(hosts.BIN / "ray", "up", "cluster.yaml", "--yes", "--disable-usage-stats").finished()
        [head] = machines.hosts.values()
        shutil.copytree(encoder(), head.home / "encoder")
        write_jsonl(head.home / "rows.jsonl", MIXED)
        job = Job(
            storage=f"s3://bucket/runs?{urlencode(s3.options)}",
            model={"name": "encoder"},
            data={"train": "rows.jsonl", "validation": "rows.jsonl"},
            extraction={"architecture": "span"},
            train={"batch_size": 4, "log_every": 1, "eval_every": 1000, "save_every": 1000},
            scaling={"device": "cpu", "resources": {"CPU": 1, "stand_in": 1}},
        )

        def start(command, values):
            (head.home / "job.yaml").write_text(job.replace(values).to_yaml())
            return head.raytrain(command, "job.yaml", RAY_ADDRESS="auto")

        yield machines, start


def test_a_sweep_starts_with_no_workers_grows_to_three_and_they_leave(launched):
    machines, start = launched
    tune = {"trials": 3, "search": "random", "scheduler": "none"}
    sweep = start("tune", {"name": "sweep", "task": "tests.rigs.faulty:Gathering", "train.max_steps": 3, "tune": tune})
    output = sweep.finished()
    assert "Waiting for 1 worker with 1 CPU, 1 stand_in, which the autoscaler has been asked for" in output
    assert output.count("finished at step 3") == 3
    assert machines.launched == ["head", "gpus", "gpus", "gpus"]
    hosts.wait_until(lambda: len(machines.hosts) == 1, "idle nodes to leave")


def test_workers_that_wait_for_batches_get_a_node_for_their_collators(launched):
    machines, start = launched
    before = len(machines.launched)
    run = start("train", {"task": "tests.rigs.faulty:Starving", "train.max_steps": 10_000, "train.log_every": 8})
    run.wait_for("Going on from step", after="a node has come for the collators")
    assert machines.launched[before:] == ["gpus", "collators"]

    def collators():
        titles = {name: host.run("ps", "-eo", "args").finished() for name, host in [*machines.hosts.items()]}
        return {re.sub(r"-\d+", "", name): listed.count("BatchCollator") for name, listed in titles.items()}

    hosts.wait_until(lambda: collators() == {"head": 0, "gpus": 0, "collators": 2}, "two collators on their own node")
