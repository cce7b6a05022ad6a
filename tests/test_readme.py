"""The README's commands, run from a built wheel in a new environment outside the checkout.

Nothing is downloaded: the environment borrows this one's dependencies, and a small encoder has the hub model's name.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from raytrain.storage.files import read_json
from tests.samples import ROOT, read_jsonl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def install_wheel(folder):
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(ROOT / "raytrain", source / "raytrain")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-build-isolation", "--no-deps", "--no-index", "--wheel-dir", folder, source)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    run(*pip, "--python", environment / "bin/python", "install", "--no-deps", "--no-index", *folder.glob("*.whl"))
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "raytrain/py.typed").exists()
    return environment / "bin"


def put_in_hub_cache(home, model):
    repository, revision = home / "hub" / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(model, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)


def readme_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    for line in "".join(blocks).splitlines():
        if line.startswith("make "):  # Of these, only the demo runs raytrain; the others are what runs this test.
            recipe = run("make", "--dry-run", line.split()[1], cwd=ROOT)
            yield from re.findall(r"^\.venv/bin/(raytrain .*)", recipe, re.MULTILINE)
        elif not line.startswith("source "):
            yield line


@pytest.mark.ray
def test_the_readmes_commands_run_from_a_wheel(tmp_path, encoder):
    commands, work = list(readme_commands()), tmp_path / "work"
    assert {line.split()[1] for line in commands} >= {"init", "check", "train", "tune", "predict", "evaluate"}
    shutil.copytree(ROOT / "jobs", work / "jobs")
    put_in_hub_cache(tmp_path / "hub", encoder())
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["PATH"] = f"{install_wheel(tmp_path)}{os.pathsep}{os.defpath}"
    imported = run("python", "-c", "import raytrain; print(raytrain.__file__)", cwd=work, env=environment)
    assert Path(imported).is_relative_to(tmp_path)

    printed = "".join(run("sh", "-c", line, cwd=work, env=environment) for line in commands)
    assert '"prediction": {"entities": {' in printed
    assert "95% interval" in printed
    assert read_json(work / "runs/topics/result.json")["cost_in_runs"] > 2
    assert (work / "runs/quickstart/report.html").stat().st_size > 10**6
    assert sum("scores" in row for row in read_jsonl(work / "predictions.jsonl")) == 80
