"""What `submit` says of a cluster's packages."""

from importlib import metadata

import pytest
import yaml

from raytrain import Job, UserError
from raytrain.cluster.requirements import check_installed

JOB = Job(data={"train": "a"})
HERE = {each.name.lower(): each.version for each in metadata.distributions()} | {"python": "3.11.9"}


def without(*names):
    return {name: version for name, version in HERE.items() if name not in names}


def test_what_the_tests_run_on_is_enough():
    assert check_installed(HERE, JOB.replace({"scaling.strategy": "zero2", "track.mlflow": True})) is None


def test_the_runtime_environment_that_would_do_is_given():
    with pytest.raises(UserError, match=r"(?s)torch>=2\.11: it has 2\.4\.0\+cu121.*transformers.*it has none") as told:
        check_installed(without("transformers") | {"torch": "2.4.0+cu121"}, JOB)
    assert [each[:5] for each in yaml.safe_load(str(told.value).splitlines()[-1])["pip"]] == ["torch", "trans"]


@pytest.mark.parametrize(
    ("name", "version", "advice"), [("python", "3.10.4", "start it on"), ("ray", "2.40.0", "again")]
)
def test_no_runtime_environment_mends_python_or_ray(name, version, advice):
    with pytest.raises(UserError, match=advice):
        check_installed(HERE | {name: version}, JOB)


def test_only_what_the_job_is_sure_to_need_stops_it():
    assert check_installed(without("deepspeed"), JOB) is None
    assert check_installed(without("openpyxl"), JOB).startswith("Warning: ")
    with pytest.raises(UserError, match="deepspeed"):
        check_installed(without("deepspeed"), JOB.replace({"scaling.strategy": "zero3"}))
