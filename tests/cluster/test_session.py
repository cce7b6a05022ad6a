"""A caller's process goes on using Ray after raytrain has."""

import os
import subprocess
import sys

import pytest

from tests.rigs.local_cluster import QUIET

_BEFORE_AND_AFTER = """
import ray
from raytrain.cluster.session import connected

def works():
    return ray.get(ray.remote(lambda: "works").remote(), timeout=120)

with connected():
    print(works())
with ray.init(include_dashboard=False, num_cpus=1):
    print(works())
with connected():
    print(works())
"""


@pytest.mark.ray
def test_ray_works_before_and_after_an_embedded_one(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # With it, Ray asks no cloud metadata service.
    others = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}
    environment = others | QUIET | {"HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", _BEFORE_AND_AFTER], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["works"] * 3, done.stderr
