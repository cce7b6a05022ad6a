"""Separate hosts on one Linux machine, for the tests and benchmarks of clusters.

Each has its own address, host name, process ids, home and /tmp. A bridge joins them, and no route leads out of it. As
on a fresh Debian, a host's own name resolves to 127.0.1.1. It needs user namespaces and iproute2, and no root.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from tests.rigs.local_cluster import ROOT, kill_tree, python_path

BIN = Path(sys.executable).parent
MINIO = shutil.which("minio", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
SHARED = "/tmp/.network"
"""The one folder that all hosts see. Only the node provider uses it."""
_SYSTEM_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HUB = ["unshare", "--map-root-user", "--net", "sh", "-ec"]
_BRIDGE = "ip link add hub type bridge; ip link set hub up; ip link add one type veth peer name two; ip link del one"
_SETUP = """
hostname "$1"; mount --bind "$2/hosts" /etc/hosts; mount -t tmpfs tmpfs /dev/shm; mount -t sysfs sysfs /sys || true
mount --bind "$3" "$2/tmp/.network"; own=$2; shift 3
for kept; do mkdir -p "$own$kept"; mount --rbind "$kept" "$own$kept"; done
mount --rbind "$own/tmp" /tmp; ip link set lo up; echo ready
cat <&3 >/dev/null & wait
"""


@cache
def why_not() -> str | None:
    """Why this machine cannot make such hosts."""
    if sys.platform != "linux":
        return "separate hosts need Linux namespaces"
    if not MINIO:
        return "separate hosts share their storage through MinIO"
    try:
        done = subprocess.run([*_HUB, _BRIDGE], capture_output=True, text=True, env={"PATH": _SYSTEM_PATH})
    except FileNotFoundError as error:
        return f"separate hosts need {error.filename}"
    return f"separate hosts need user namespaces and iproute2: {done.stderr.strip()}" if done.returncode else None


def wait_until(happened: Callable[[], Any], what: object, seconds: float = 400) -> Any:
    deadline = time.monotonic() + seconds
    while not (answer := happened()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.2)
    return answer


class Command:
    """One that runs on a host. What it prints is kept in a file."""

    def __init__(self, process: psutil.Popen, log: Path) -> None:
        self.process, self._log = process, log

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def __str__(self) -> str:
        return f"{shlex.join(self.process.args[11:])}, which printed:\n{self.output[-4000:]}"

    def finished(self, status: int = 0) -> str:
        wait_until(lambda: self.process.poll() is not None, self, 900)
        if self.process.returncode != status:
            raise RuntimeError(f"the exit status was {self.process.returncode} of {self}")
        return self.output

    def wait_for(self, text: str, after: str = "") -> None:
        """Until `text` has been printed, behind the last `after` if one is given."""

        def is_there() -> bool:
            has_ended, output = self.process.poll() is not None, self.output
            found = after in output and text in (output.rpartition(after)[2] if after else output)
            if has_ended and not found:
                raise RuntimeError(f"'{text}' never came from {self}")
            return found

        wait_until(is_there, self)

    def send_signal(self, number: int) -> None:
        self.process.children()[0].send_signal(number)  # Past nsenter.


class Host:
    def __init__(self, network: "Network", name: str, address: str) -> None:
        self.name, self.address, self._network = name, address, network
        self._folder = Path(tempfile.mkdtemp(dir=network.folder, prefix=f"{name}-"))
        self.home = self._folder / "tmp/home"
        """As this process sees it. To the host it is /tmp/home, where its commands start."""
        for folder in (self.home, self._folder / "tmp/.network"):
            folder.mkdir(parents=True)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # With it, Ray asks no cloud metadata service.
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self._cable = f"to-{address.rpartition('.')[2]}"
        kept = {str(each) for each in (ROOT, Path(sys.prefix), Path(sys.base_prefix)) if each.is_relative_to("/tmp")}
        apart = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        script = ["bash", "-ec", f"exec 3<&0; {_SETUP}", "-", name, self._folder, network.folder / "shared", *kept]
        self._holder = network.hold([*network.on_hub, *apart, *script])
        self._pid = self._holder.children()[0].pid
        network.ip(f"link add {self._cable} type veth peer name eth0 netns {self._pid}")
        network.ip(f"link set {self._cable} master hub up")
        # Ray finds its own address by asking for the route to 8.8.8.8, and sends nothing. This one ends at the hub.
        routes = f"ip addr add {address}/24 dev eth0; ip link set eth0 up; ip route add 8.8.8.8 dev eth0"
        self.run("sh", "-ec", routes).finished()

    def run(self, *arguments: object, **variables: str) -> Command:
        """The virtual environment is not on its PATH, as when a user calls `.venv/bin/ray`."""
        inside = (
            f"nsenter -t {self._pid} --user --preserve-credentials --net --uts --mount --pid env -C/tmp/home".split()
        )
        environment = self._network.environment | variables
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".out", delete=False) as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return Command(psutil.Popen([*inside, *map(str, arguments)], env=environment, **streams), Path(log.name))

    def raytrain(self, *arguments: object, **variables: str) -> Command:
        return self.run(sys.executable, "-m", "raytrain", *arguments, **variables)

    def start_ray(self, *options: str) -> None:
        small = ["--object-store-memory", str(2**28), "--disable-usage-stats"]
        self.run(BIN / "ray", "start", *options, *small).finished()

    def unplug(self) -> None:
        self._network.ip(f"link set {self._cable} down")

    def power_off(self) -> None:
        if self._holder.poll() is None:
            self._network.ip(f"link del {self._cable}")
            kill_tree(self._holder)


class Network:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "shared").mkdir()
        self.hosts: list[Host] = []
        self.environment = {
            "PATH": _SYSTEM_PATH,
            "HOME": "/tmp/home",
            "LANG": "C.UTF-8",
            "PYTHONPATH": python_path(),
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._hub = self.hold([*_HUB, f"{_BRIDGE}; echo ready; cat"])
        self.on_hub = ["nsenter", "--target", str(self._hub.pid), "--user", "--preserve-credentials", "--net"]

    def hold(self, command: list[Any]) -> psutil.Popen:
        """A process that keeps namespaces alive, until it is killed or this one ends."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = psutil.Popen(list(map(str, command)), env={"PATH": _SYSTEM_PATH}, **pipes)
        if holder.stdout.readline() != b"ready\n":
            raise RuntimeError(f"this failed: {command}")
        return holder

    def ip(self, arguments: str) -> None:
        subprocess.run([*self.on_hub, "ip", *arguments.split()], check=True, env={"PATH": _SYSTEM_PATH})

    def add_host(self, name: str, address: str | None = None) -> Host:
        self.hosts.append(Host(self, name, address or f"10.77.0.{len(self.hosts) + 2}"))
        return self.hosts[-1]

    def close(self) -> None:
        for host in self.hosts:
            host.power_off()
        kill_tree(self._hub)


class S3Server:
    """MinIO on a host of its own, with the bucket `bucket`."""

    def __init__(self, network: Network) -> None:
        self._host, self._keys = network.add_host("storage"), network.environment
        self.options = {"endpoint_override": f"{self._host.address}:9000", "scheme": "http", "region": "us-east-1"}
        (self._host.home / "data/bucket").mkdir(parents=True)
        self.start()

    def start(self) -> None:
        keys = {
            "MINIO_ROOT_USER": self._keys["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self._keys["AWS_SECRET_ACCESS_KEY"],
        }
        self._server = self._host.run(MINIO, "server", "data", MINIO_BROWSER="off", MINIO_UPDATE="off", **keys)
        self._server.wait_for("API:")

    def stop(self) -> None:
        kill_tree(self._server.process)


@contextmanager
def network() -> Iterator[Network]:
    with tempfile.TemporaryDirectory(prefix="raytrain-", ignore_cleanup_errors=True) as folder:
        made = Network(Path(folder))
        try:
            yield made
        finally:
            made.close()
