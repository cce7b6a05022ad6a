"""What can be checked of the files for clusters without a cloud."""

import re

import yaml
from ray.autoscaler._private.util import validate_config
from ray.runtime_env import RuntimeEnv

from raytrain import Job
from raytrain.cluster.nodes import _node_types
from tests.samples import ROOT


def test_the_cluster_file_is_valid_closed_and_understood(tmp_path, monkeypatch):
    text = (ROOT / "cluster.yaml").read_text()
    config = yaml.safe_load(text)
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"]

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(text)
    assert [(kind.resources.get("GPU"), kind.most) for kind in _node_types()] == [(None, 1), (None, 2), (1, 8)]


def test_the_ray_job_runs_a_valid_job_on_the_pinned_ray():
    spec = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    job_file, *overrides = spec["entrypoint"].split()[4:]
    assert Job.load(ROOT / job_file, overrides).scaling.device == "gpu"
    assert f"ray=={spec['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert RuntimeEnv(**yaml.safe_load(spec["runtimeEnvYAML"])).env_vars()


def test_all_that_the_dockerfile_copies_is_there():
    copied = re.findall(r"^COPY (.+) \S+$", (ROOT / "jobs/Dockerfile").read_text(), re.MULTILINE)
    assert [name for name in " ".join(copied).split() if not (ROOT / name).exists()] == []
