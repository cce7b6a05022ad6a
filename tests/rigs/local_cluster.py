"""A real Ray cluster of several nodes on this machine's loopback, for the fault benchmark and the tests."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
}
# Each node is a process of its own, so that it can be killed whole, and this one never connects to Ray.
_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address
settings = json.loads(sys.argv[1])
parameters = RayParams(object_store_memory=2**28, min_worker_port=0, max_worker_port=0, node_manager_port=0, **settings)
node = Node(parameters, head="gcs_address" not in settings)
# As `ray start` does. Without it, a job's driver joins any one of the clusters that run on this machine.
write_ray_address(node.gcs_address, settings["temp_dir"])
print("ready", node.node_id, node.gcs_address, node.webui_url or "-", flush=True)
sys.stdin.read()
"""


def python_path() -> str:
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


class LocalCluster:
    def __init__(self, home: Path, head_cpus: int, dashboard: bool, variables: dict[str, str]) -> None:
        # With that file in its home folder, Ray asks no cloud metadata service.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            **os.environ,
            **QUIET,
            "PYTHONPATH": python_path(),
            **variables,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HOME": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        """For a command that is to use this cluster."""
        self.nodes: dict[str, psutil.Popen] = {}
        options = {"include_dashboard": dashboard, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
        self.head, address, url = self._start({"num_cpus": head_cpus, "dashboard_agent_listen_port": 0, **options})
        self.environment["RAY_ADDRESS"], self.url = address, f"http://{url}"

    def add_node(self, **settings: Any) -> str:
        """Returns its id. `settings` are those of `ray.init`, such as `num_cpus` and `resources`."""
        joining = {"gcs_address": self.environment["RAY_ADDRESS"]}
        return self._start({"dashboard_agent_listen_port": None, **joining, **settings})[0]

    def kill_node(self, node: str) -> None:
        kill_tree(self.nodes.pop(node))

    def raytrain(self, *arguments: str, **options: Any) -> psutil.Popen:
        options = {"env": self.environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
        return psutil.Popen([sys.executable, "-m", "raytrain", *arguments], text=True, **options)

    def _start(self, settings: dict[str, Any]) -> list[str]:
        # A folder for each, or one node would unpack a job's working folder over another's.
        own = tempfile.mkdtemp(dir=self.environment["HOME"], prefix="")
        command = [sys.executable, "-c", _NODE, json.dumps({"num_gpus": 0, "temp_dir": own, **settings})]
        process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.environment, text=True)
        for line in process.stdout:
            if line.startswith("ready "):
                self.nodes[line.split()[1]] = process
                return line.split()[1:]
        raise RuntimeError("a Ray node did not start")


def kill_tree(process: psutil.Process) -> None:
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@contextmanager
def local_cluster(head_cpus: int = 1, *, dashboard: bool = False, **variables: str) -> Iterator[LocalCluster]:
    with tempfile.TemporaryDirectory(prefix="raytrain-") as home:
        cluster = LocalCluster(Path(home), head_cpus, dashboard, variables)
        try:
            yield cluster
        finally:
            for node in reversed(list(cluster.nodes)):
                cluster.kill_node(node)
