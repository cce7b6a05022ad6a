"""The commands of the README and the tutorial, run from a built wheel in a new environment outside the checkout.

Nothing is downloaded: the environment borrows this one's dependencies, and a small encoder has the hub model's name.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from raytrain.storage.files import read_json
from tests.rigs.samples import ROOT

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CATEGORIES = ("order", "complaint", "meeting")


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


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("make "):  # Of these, only the demo runs raytrain; the others are what runs this test.
            recipe = run("make", "--dry-run", line.split()[1], cwd=ROOT)
            yield from re.findall(r"^\.venv/bin/(raytrain .*)", recipe, re.MULTILINE)
        elif not line.startswith("source "):
            yield line


@pytest.fixture(scope="module")
def shell(tmp_path_factory, encoder):
    """The folder and the variables of a user who has installed the wheel."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(ROOT / "jobs", folder / "work/jobs")
    put_in_hub_cache(folder / "hub", encoder())
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/rigs/startup")}  # Without the checkout.
    environment |= {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["PATH"] = f"{install_wheel(folder)}{os.pathsep}{os.defpath}"
    options = {"cwd": folder / "work", "env": environment}
    assert Path(run("python", "-c", "import raytrain; print(raytrain.__file__)", **options)).is_relative_to(folder)
    return options


@contextmanager
def serving(command, shell):
    """Gives the port, which is a free one in place of the default."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*shlex.split(command), "--port", port], **output, **shell) as server:
        try:
            said = []
            for line in server.stdout:
                said.append(line)
                if line.startswith("Serving at"):
                    break
            else:
                pytest.fail("".join(said))
            yield port
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.ray
def test_the_readmes_commands_run_from_a_wheel(shell):
    work, [job] = shell["cwd"], blocks("README.md", "yaml")
    (work / "topics.yaml").write_text(job)
    lines = (line + " train.max_steps=20" * line.startswith("raytrain train") for line in commands("README.md"))
    printed = "".join(run("sh", "-c", line, **shell) for line in lines)
    assert read_json(work / "runs/quickstart/result.json")["metric"] == "entity_f1"
    assert (work / "runs/topics/report.html").stat().st_size > 10**6
    assert json.loads(printed.splitlines()[-1])["prediction"] in CATEGORIES


@pytest.mark.ray
def test_the_tutorial_leads_from_a_csv_to_a_served_model(shell):
    work, lines = shell["cwd"], list(commands("docs/tutorial.md"))
    assert {line.split()[1] for line in lines} >= {"init", "check", "train", "tune", "evaluate", "predict", "serve"}
    *steps, serve, request = lines
    printed = "".join(run("sh", "-c", line.replace("minutes=2", "minutes=0.3"), **shell) for line in steps)
    assert blocks("docs/tutorial.md", "yaml") == [(work / "job.yaml").read_text()]
    assert "95% interval" in printed
    assert "The sweep took" in printed
    assert (work / "wrong.csv").exists()
    assert "tickets.csv:" in (work / "suspects.csv").read_text()
    assert len((work / "labelled.csv").read_text().splitlines()) == 1 + 800
    with serving(serve, shell) as port:
        answer = run("sh", "-c", request.replace(":8000", f":{port}"), **shell)
    assert json.loads(answer)["prediction"] in CATEGORIES
