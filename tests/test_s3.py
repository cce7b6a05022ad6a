"""Data, model and storage on a real S3 server, which is started on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlencode

import psutil
import pytest

import raytrain
from benchmarks.local_cluster import kill_tree
from raytrain import Job, UserError
from raytrain.data.sources import find_files
from raytrain.storage import lease
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import copy, read_json, read_json_lines, write_text
from raytrain.storage.paths import files_below, locate
from raytrain.storage.run_folder import RunFolder
from tests.ranks import Killed, curve, fit, fit_and_finish, kill_at, make_run, trained_steps
from tests.samples import MIXED, ROOT, SHORT, make_job

MINIO = shutil.which("minio", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not MINIO, reason="needs the MinIO server, as `minio` on PATH or in .tools/bin")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The `storage_options` of a server with the bucket `bucket`."""
    folder, secret = tmp_path_factory.mktemp("minio"), secrets.token_hex(16)
    (folder / "data/bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    endpoint = f"127.0.0.1:{address[1]}"
    settings = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [MINIO, "server", "--quiet", "--address", endpoint, folder / "data"]
    server = psutil.Popen(command, env={"HOME": str(folder), "PATH": os.environ["PATH"], **settings})
    with pytest.MonkeyPatch.context() as patch:
        variables = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in (variables | {"XDG_CACHE_HOME": str(folder / "cache")}).items():
            patch.setenv(name, value)
        options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
        for _ in range(100):
            with suppress(OSError), socket.create_connection(address):
                if locate("s3://bucket/any", options).exists() is False:
                    break
            time.sleep(0.2)
        yield options
    kill_tree(server)


@pytest.mark.ray
def test_a_run_reads_from_s3_and_resumes_from_it(tmp_path, encoder, options):
    local = make_job(tmp_path, encoder(), SHORT | {"train.save_every": 3}, train=MIXED, test=MIXED[:4])
    for source, name in [
        (tmp_path / "train.jsonl", "rows/a.jsonl"),
        (tmp_path / "test.jsonl", "test.jsonl"),
        (locate(encoder()), "encoder"),
    ]:
        copy(source, locate(f"s3://bucket/{name}", options))
    data = {"train": "s3://bucket/rows/*.jsonl", "test": "s3://bucket/test.jsonl"}
    job = local.replace(
        {"storage": "s3://bucket/runs", "storage_options": options, "data": data, "model.name": "s3://bucket/encoder"}
    )
    expected, broken = make_run(local), make_run(job)
    scores = fit_and_finish(expected)["test"]
    broken.folder.begin("train", job, {name: split.digest for name, split in broken.corpus.splits.items()})
    with pytest.raises(Killed):
        fit(broken, report=kill_at(8))
    write_text(broken.folder.checkpoints / "step-00000006/model.safetensors", "damaged")

    (tmp_path / "job.yaml").write_text(job.to_yaml())
    done = subprocess.run(
        [sys.executable, "-m", "raytrain", "train", tmp_path / "job.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "step 6 is damaged" in done.stderr
    assert "Going on from step 3" in done.stderr
    folder = RunFolder.of(job)
    assert curve(folder) == pytest.approx(curve(expected.folder), rel=1e-5)
    assert read_json(folder.result)["test"]["loss"] == pytest.approx(scores["loss"], rel=1e-5)
    assert len(read_json_lines(folder.predictions)) == 4
    assert Checkpoints(folder).steps() == [6, 9]
    assert b"step 9/9" in folder.log.read_bytes()
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in file.read_bytes() for file in files_below(folder.path))


def test_a_run_that_has_lost_its_lease_saves_and_prunes_no_more(tmp_path, encoder, options, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    values = SHORT | {"train.save_every": 3, "train.keep_last": 1, "storage_options": options}
    run = make_run(make_job(tmp_path, encoder(), values, train=MIXED).replace({"storage": "s3://bucket/taken"}))

    def take_over(event):
        if trained_steps([event]) == [4]:
            while not Checkpoints(run.folder).steps():
                time.sleep(0.05)
            for _ in range(5):  # Past a renewal that is under way.
                write_text(run.folder.path / ".lease", "another run")
                time.sleep(0.1)

    with pytest.raises(UserError, match="taken over by another run"), run.folder.locked() as held:
        fit(replace(run, folder=held), report=take_over)
    assert Checkpoints(run.folder).steps() == [3]
    assert max(curve(run.folder, "step")) <= 4
    assert (run.folder.path / ".lease").read_bytes() == b"another run"


def test_a_uris_own_options_reach_given_rows_and_the_results_model(tmp_path, encoder, options):
    job = make_job(tmp_path, encoder(), SHORT, train=MIXED).replace(
        {"storage": f"s3://bucket/own?{urlencode(options)}"}
    )
    assert raytrain.check(job, train=MIXED[:5])["data"]["train"]["rows"] == 5
    model = fit_and_finish(make_run(job))["model"]
    assert "prediction" in raytrain.predict(model, [{"text": "Mira left"}])[0]


def test_globs_and_folders(options):
    for name in ("a.jsonl", "b.txt", "deep/c.jsonl"):
        write_text(locate(f"s3://bucket/tree/{name}", options), "{}")
    found = {"tree": "ac", "tree/*.jsonl": "a", "tree/**/?.jsonl": "ac", "t*/deep/*": "c"}
    job = Job(data={"train": "unused"}, storage_options=options)
    for pattern, names in found.items():
        assert "".join(file.name[0] for file in find_files(f"s3://bucket/{pattern}", "key", job)) == names
    with pytest.raises(UserError, match="no data file matches"):
        find_files("s3://bucket/nothing/*.jsonl", "key", job)


def test_a_live_runs_name_is_refused_and_a_dead_ones_comes_free(options, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    folder = RunFolder(locate("s3://bucket/leased", options))
    with folder.locked(), pytest.raises(UserError, match="in use by a live run"), folder.locked():
        pass
    write_text(folder.path / ".lease", "left by a run that was killed")
    with folder.locked():
        assert b"killed" not in (folder.path / ".lease").read_bytes()
    with pytest.raises(UserError, match="cannot write to s3://no-such-bucket"):
        RunFolder(locate("s3://no-such-bucket/run", options)).locked().__enter__()
