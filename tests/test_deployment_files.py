"""What can be checked of the files for clusters without a cloud."""

import json
import re
import tomllib

import botocore.session
import numpy as np
import pytest
import yaml
from botocore.exceptions import ParamValidationError
from botocore.validate import validate_parameters
from ray._private import ray_constants
from ray.autoscaler._private.util import validate_config
from ray.runtime_env import RuntimeEnv

from raytrain import Job
from raytrain.cluster.nodes import _node_types
from tests.rigs.samples import ROOT

CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_the_cluster_file_is_valid_closed_and_understood(tmp_path, monkeypatch):
    text = (ROOT / "cluster.yaml").read_text()
    config = yaml.safe_load(text)
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"]

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(text)
    assert [(kind.resources.get("GPU"), kind.most) for kind in _node_types()] == [(None, 1), (None, 2), (1, 8)]


def test_each_node_config_is_what_ec2_takes_and_has_an_image_and_a_role():
    shape = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in CLUSTER["available_node_types"].values():
        validate_parameters(kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, shape)
        assert "nvidia-driver" in kind["node_config"]["ImageId"]
        assert kind["node_config"]["IamInstanceProfile"]["Name"] in ("raytrain-head", "raytrain-worker")
        sees_gpus = "--gpus all" in kind.get("docker", {}).get("worker_run_options", ())
        assert sees_gpus == ("GPU" in kind["resources"])
    with pytest.raises(ParamValidationError):
        validate_parameters({"MinCount": 1, "MaxCount": 1, "ImageID": "misspelt"}, shape)
    registry = CLUSTER["docker"]["image"].partition("/")[0]
    assert any("docker login" in line and line.endswith(registry) for line in CLUSTER["initialization_commands"])


def allowed(role):
    statements = json.loads((ROOT / f"jobs/aws/{role}-policy.json").read_text())["Statement"]
    return {action: each for each in statements for action in np.atleast_1d(each["Action"]).tolist()}


def test_the_head_may_launch_workers_with_their_role_and_workers_may_launch_nothing():
    head, worker = allowed("head"), allowed("worker")
    role = CLUSTER["available_node_types"]["gpus"]["node_config"]["IamInstanceProfile"]["Name"]
    assert head["iam:PassRole"]["Resource"].endswith(f":role/{role}")
    assert list(head["ec2:TerminateInstances"]["Condition"]["StringEquals"].values()) == [CLUSTER["cluster_name"]]
    assert {"ec2:RunInstances", "ssm:GetParameters", *worker} < head.keys()
    assert {action.partition(":")[0] for action in worker} == {"s3", "ecr"}
    for service, name in (action.split(":") for action in head.keys() - {"iam:PassRole", "s3:ListBucket"}):
        assert name in botocore.session.get_session().get_service_model(service).operation_names


def test_a_pod_drains_for_nearly_as_long_as_kubernetes_waits_for_it():
    groups = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    pod = groups[-1]["template"]["spec"]
    [variable] = pod["containers"][0]["env"]
    assert getattr(ray_constants, variable["name"]) < float(variable["value"]) < pod["terminationGracePeriodSeconds"]


def test_the_ray_job_runs_a_valid_job_on_the_pinned_ray():
    spec = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    job_file, *overrides = spec["entrypoint"].split()[4:]
    assert Job.load(ROOT / job_file, overrides).scaling.device == "gpu"
    assert f"ray=={spec['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert RuntimeEnv(**yaml.safe_load(spec["runtimeEnvYAML"])).env_vars()


def test_the_dockerfile_copies_all_that_the_build_names_and_installs_ssh():
    text, project = (
        (ROOT / "jobs/Dockerfile").read_text(),
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
    )
    copied = " ".join(re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE)).split()
    assert [name for name in copied if not (ROOT / name).exists()] == []
    assert {project["readme"], *project["license-files"]} < set(copied)
    assert "openssh-client" in text
    extras = re.search(r"'\.\[(.+)\]'", text)[1].split(",")
    assert set(extras) == project["optional-dependencies"].keys() - {"bench", "dev"}
