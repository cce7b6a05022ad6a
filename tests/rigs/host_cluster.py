"""A Ray cluster on separate hosts, to which runs are submitted, and what tells how they fare."""

import json
import math
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from raytrain import Job
from raytrain.storage.files import read_json_lines
from raytrain.training.batches import local_loader
from raytrain.training.loop import Stopped, Trainer
from tests.rigs.hosts import BIN, Command, Host, Network, S3Server, wait_until
from tests.rigs.ranks import ALONE, make_run

_TOLERANCE = 1e-3
_COPY = """
import sys; from pathlib import Path
from raytrain.storage.paths import locate
Path(sys.argv[2]).write_bytes(locate(sys.argv[1]).read_bytes())
"""
_GET = """
import os, sys; from urllib.request import ProxyHandler, Request, build_opener
request = Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]})
print(build_opener(ProxyHandler({})).open(request).read().decode())
"""


class Site:
    """A head with no cores, two hosts that train, an S3 server, and a laptop that alone has the data and the model."""

    def __init__(self, hosts: Network, model: str | Path, rows: Path) -> None:
        self._hosts = hosts
        self.s3 = S3Server(hosts)
        self.laptop = hosts.add_host("laptop")
        shutil.copytree(model, self.laptop.home / "encoder")
        shutil.copyfile(rows, self.laptop.home / "rows.jsonl")
        shutil.copyfile(Path(__file__).with_name("waiting.py"), self.laptop.home / "waiting.py")
        self._alone = {"task": "extraction", "model.name": str(model), "data.train": str(rows), "scaling": {}}
        self.head = hosts.add_host("head")
        self.workers: dict[str, Host] = {}
        self.start_ray()

    def start_ray(self) -> None:
        self.head.start_ray("--head", "--num-cpus=0", "--dashboard-host=0.0.0.0")
        for _ in range(2):
            self.add_worker()

    def add_worker(self) -> Host:
        host = self._hosts.add_host(f"worker{len(self._hosts.hosts)}")
        host.start_ray(f"--address={self.head.address}:6379", "--num-cpus=1")
        self.workers[host.name] = host
        return host

    def restart_head(self) -> None:
        """Ray's other nodes do not outlive it."""
        for host in (self.head, *self.workers.values()):
            host.power_off()
        self.head, self.workers = self._hosts.add_host("head", self.head.address), {}
        self.start_ray()

    def drain(self, host: Host) -> None:
        find = (
            f"import ray; ray.init(); print(*(n['NodeID'] for n in ray.nodes() if n['NodeName'] == '{host.address}'))"
        )
        node = re.findall(r"^[0-9a-f]{56}$", self.head.run(sys.executable, "-c", find).finished(), re.MULTILINE)[-1]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=120"]
        self.head.run(BIN / "ray", "drain-node", f"--node-id={node}", *reason).finished()

    def job(self, values: dict[str, Any]) -> Job:
        """Its rates are low, since rounding errors would grow over the hundreds of steps that are compared."""
        return Job(
            storage="s3://bucket/runs",
            storage_options=self.s3.options,
            model={"name": "encoder", "dropout": 0.0},
            data={"train": "rows.jsonl"},
            extraction={"architecture": "span"},
            train={"batch_size": 4, "log_every": 1, "warmup": 5, "save_every": 10, "encoder_lr": 1e-5, "head_lr": 1e-5},
            scaling={"device": "cpu", "workers": 2, "resources": {"CPU": 1}},
        ).replace(values)

    def submit(self, job: Job, *options: object, **variables: str) -> Command:
        (self.laptop.home / "job.yaml").write_text(job.to_yaml())
        address = f"--address={self.head.address}:8265"
        return self.laptop.raytrain("submit", "train", "job.yaml", address, *options, **variables)

    def uri(self, name: str = "") -> str:
        return f"s3://bucket/runs/{name}?{urlencode(self.s3.options)}"

    def dashboard(self, route: str) -> Any:
        """What the head's dashboard answers."""
        return json.loads(
            self.laptop.run(sys.executable, "-c", _GET, f"http://{self.head.address}:8265{route}").finished()
        )

    def status(self, job: Job) -> dict[str, Any]:
        return json.loads(self.laptop.raytrain("status", self.uri(job.name), "--json").finished())

    def losses(self, job: Job) -> list[tuple[int, float]]:
        self.laptop.run(sys.executable, "-c", _COPY, self.uri(f"{job.name}/metrics.jsonl"), "metrics.jsonl").finished()
        return _losses(self.laptop.home / "metrics.jsonl")

    def losses_alone(self, job: Job, steps: int, values: dict[str, Any] | None = None) -> list[tuple[int, float]]:
        """Of its first steps, in this process."""
        with tempfile.TemporaryDirectory() as storage:
            run = make_run(job.replace(self._alone | {"storage": storage} | (values or {})))
            trainer = Trainer(run, ALONE, lambda event: None, lambda: trainer.progress.step + 1 >= steps)
            with suppress(Stopped):
                trainer.fit(local_loader(run, ALONE))
            return _losses(run.folder.metrics)


def _losses(metrics: Any) -> list[tuple[int, float]]:
    return [(line["step"], line["loss"]) for line in read_json_lines(metrics) if "loss" in line]


def largest_gap(found: list[tuple[int, float]], expected: list[tuple[int, float]]) -> float:
    """Relative, and infinite unless the steps are the same."""
    if not found or [step for step, _ in found] != [step for step, _ in expected]:
        return math.inf
    return max(abs(loss / other - 1) for (_, loss), (_, other) in zip(found, expected, strict=True))


def agree(found: list[tuple[int, float]], expected: list[tuple[int, float]]) -> bool:
    return largest_gap(found, expected) <= _TOLERANCE


def last_step(command: Command) -> int:
    return int(([0, *re.findall(r"^step (\d+)/", command.output, re.MULTILINE)])[-1])


def _wait_while_running(command: Command, happened: Callable[[], object]) -> None:
    wait_until(lambda: happened() or command.process.poll() is not None, command)
    if not happened():
        raise RuntimeError(f"the run ended early: {command}")


def train_on(command: Command, steps: int) -> None:
    goal = last_step(command) + steps
    _wait_while_running(command, lambda: last_step(command) >= goal)


def seconds_to_recover(command: Command, harm: Callable[[], object]) -> float:
    """From the harm to the first step of a group that was started after it."""
    before = len(command.output)
    harm()
    began = time.monotonic()
    again = re.compile(r"^Going on from step.*^step ", re.MULTILINE | re.DOTALL)
    _wait_while_running(command, lambda: again.search(command.output[before:]))
    return time.monotonic() - began


def paced_job(site: Site, values: dict[str, Any]) -> Job:
    """It is stopped long before its end."""
    return site.job({"task": "waiting:WaitingTask", "train.max_steps": 2000, "scaling.workers": [1, 2], **values})
