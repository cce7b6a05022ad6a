"""Data, model and storage on a real S3 server, which is started on loopback."""

import math
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest

import raytrain
from benchmarks.local_cluster import kill_tree
from raytrain import Job, UserError
from raytrain.data.sources import find_files
from raytrain.storage import lease, outage
from raytrain.storage.cache import cached
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import atomic, copy, read_json, read_json_lines, write_text
from raytrain.storage.paths import files_below, folders_in, locate
from raytrain.storage.run_folder import RunFolder
from tests.ranks import Killed, curve, fit, fit_and_finish, fit_until, kill_at, make_run, on_ranks, trained_steps
from tests.samples import MIXED, ROOT, SHORT, command, make_job
from tests.test_users_files import FOLDERS, check_updates, content, put

MINIO = shutil.which("minio", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not MINIO, reason="needs the MinIO server, as `minio` on PATH or in .tools/bin")


class Server:
    """MinIO, with the bucket `bucket`."""

    def __init__(self, folder, secret):
        (folder / "data/bucket").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
        self.options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
        self._command = [MINIO, "server", "--quiet", "--address", endpoint, folder / "data"]
        self._environment = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
        self._environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "PATH": os.environ["PATH"]}
        self._process = None

    def start(self):
        self._process = self._process or psutil.Popen(self._command, env=self._environment)
        assert replace(locate("s3://bucket", self.options), patience=math.inf).is_dir()

    def stop(self):
        kill_tree(self._process)
        self._process = None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, secret = tmp_path_factory.mktemp("minio"), secrets.token_hex(16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield (server := Server(folder, secret))
        server.start()
    server.stop()


@pytest.fixture
def options(server):
    """The `storage_options` of a running server."""
    server.start()
    return server.options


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
    broken.folder.begin("train", broken.job, {name: split.digest for name, split in broken.corpus.splits.items()})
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


def fit_in_s3(until, credentials, run, world):
    os.environ.update(credentials)
    fit_until(until, run, world) if until else fit_and_finish(run, world)


@pytest.mark.slow
def test_workers_save_their_parts_in_s3_and_others_go_on_from_them(tmp_path, encoder, options):
    values = SHORT | {"model.dropout": 0.0, "train.save_every": 2, "train.keep_last": 1}
    job = make_job(tmp_path, encoder(), values, train=MIXED, validation=MIXED[:1])
    remote = {"storage": "s3://bucket/parts", "storage_options": options, "scaling.strategy": "fsdp"}
    expected, run = make_run(job), make_run(job.replace(remote))
    credentials = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "XDG_"))}
    best = fit(expected).progress.best_step
    on_ranks(partial(fit_in_s3, 5, credentials), run, 3)
    assert len(Checkpoints(run.folder).at(5).parts("optimizer")) == 3
    on_ranks(partial(fit_in_s3, None, credentials), run, 2)
    assert curve(run.folder) == pytest.approx(curve(expected.folder), rel=1e-4)
    assert {each.name for each in folders_in(run.folder.checkpoints)} == {f"step-{step:08d}" for step in (best, 9)}
    assert (run.folder.model / "model.safetensors").exists()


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


@pytest.mark.slow
def test_training_goes_on_through_an_outage_and_ends_as_an_undisturbed_run(tmp_path, encoder, server, options):
    values = SHORT | {"train.save_every": 1, "train.eval_every": 1, "train.metric": "loss", "train.head_lr": 1.0}
    job = make_job(tmp_path, encoder(), values | {"train.warmup": 9}, train=MIXED, validation=MIXED)
    expected, run = make_run(job), make_run(job.replace({"storage": "s3://bucket/away", "storage_options": options}))
    best_step = fit(expected).progress.best_step

    def interrupt(event):
        if trained_steps([event]) == [2]:
            server.stop()
        elif trained_steps([event]) == [9]:
            assert outage.is_under_way()
            server.start()

    with run.folder.locked(patience=120) as held:
        fit(replace(run, folder=held), report=interrupt)
    assert curve(run.folder) == curve(expected.folder)
    assert 2 < best_step < 8
    for step in (best_step, 9):
        weights = (
            Checkpoints(each.folder).with_verified_weights(step).file("model").read_bytes() for each in (run, expected)
        )
        assert len(set(weights)) == 1


@pytest.mark.slow
def test_an_outage_that_lasts_ends_the_run_with_its_cause(tmp_path, encoder, server, options):
    job = make_job(tmp_path, encoder(), SHORT, train=MIXED)
    run = make_run(job.replace({"storage": "s3://bucket/gone", "storage_options": options}))
    message = r"s3://bucket has not answered for 3 s \(storage_timeout\)"
    with pytest.raises(raytrain.TrainingError, match=message), run.folder.locked(patience=3) as held:
        fit(replace(run, folder=held), report=lambda event: trained_steps([event]) == [2] and server.stop())
    assert command("status", f"s3://bucket/gone/run?{urlencode(options)}").stderr.startswith(
        "Error: s3://bucket has not"
    )


@pytest.mark.parametrize("later", ["short", "a much longer text"])
def test_a_file_that_is_replaced_while_it_is_read_comes_whole(options, later):
    file = locate(f"s3://bucket/replaced/{len(later)}", options)
    write_text(file, "the first one")
    opened = [file.filesystem.open_input_file(file.inner)]  # It knows the size of the first.
    write_text(file, later)

    class Late(type(file)):
        filesystem = SimpleNamespace(
            open_input_file=lambda path: opened.pop() if opened else file.filesystem.open_input_file(path),
            get_file_info=file.filesystem.get_file_info,
        )

    assert Late(**{each.name: getattr(file, each.name) for each in fields(file)}).read_bytes().decode() == later


@pytest.mark.parametrize("before", [None, "whole"])
def test_an_upload_that_is_interrupted_leaves_what_was_there(options, monkeypatch, before):
    def cut_short(reader, writer, size):
        writer.write(reader.read(3))
        raise KeyboardInterrupt

    file = locate(f"s3://bucket/uploads-{before}/file", options)
    if before:
        write_text(file, before)
    monkeypatch.setattr(shutil, "copyfileobj", cut_short)
    with pytest.raises(KeyboardInterrupt), atomic(file) as draft:
        draft.write_text("a longer text")
    assert [each.read_bytes().decode() for each in files_below(file.parent)] == [before] * bool(before)


def test_a_uris_own_options_reach_given_rows_and_the_results_model(tmp_path, encoder, options):
    job = make_job(tmp_path, encoder(), SHORT, train=MIXED).replace(
        {"storage": f"s3://bucket/own?{urlencode(options)}"}
    )
    assert raytrain.check(job, train=MIXED[:5])["data"]["train"]["rows"] == 5
    model = fit_and_finish(make_run(job))["model"]
    assert "prediction" in raytrain.predict(model, [{"text": "Mira left"}])[0]


def test_a_nodes_cache_drops_what_has_gone_unused_the_longest(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = [locate(f"s3://bucket/cached/{name}", options) for name in "abcd"]
    for file in files:
        write_text(file, "x" * 1000)
    copies = list(map(cached, files[:3]))
    for hours, local in zip((3, 2, 1), copies, strict=True):
        os.utime(local.parent, (0, time.time() - hours * 3600))
    cached(files[0])
    monkeypatch.setenv("RAYTRAIN_CACHE_GB", "3.5e-6")
    assert cached(files[3]).read_text() == "x" * 1000
    assert [local.exists() for local in copies] == [True, False, True]


_HOLDING = """
import sys
from raytrain.storage.cache import cached
from raytrain.storage.paths import locate
print(cached(locate(sys.argv[1])), flush=True)
sys.stdin.read()
"""


def test_a_nodes_cache_keeps_a_model_while_a_process_uses_it(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = locate("s3://bucket/held", options)
    put(folder, dict.fromkeys(["model/weights", "a", "b"], "x" * 1000))
    arguments = [sys.executable, "-c", _HOLDING, f"{folder}/model?{urlencode(options)}"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        model = Path(process.stdout.readline().strip())
        os.utime(model.parent, (0, 0))
        monkeypatch.setenv("RAYTRAIN_CACHE_GB", "1e-7")
        cached(folder / "a")
        assert (model / "weights").exists()
    monkeypatch.setenv("RAYTRAIN_CACHE_GB", "2e-7")
    cached(folder / "b")
    assert not model.exists()


def test_the_users_files_in_s3_are_left_alone(options):
    check_updates(RunFolder(locate("s3://bucket/updated/run", options)))
    for number, files in enumerate(FOLDERS):
        put(folder := locate(f"s3://bucket/users/{number}", options), files)
        job = Job(name=str(number), storage="s3://bucket/users", storage_options=options, data={"train": "a"})
        with pytest.raises(UserError, match="holds files that raytrain did not write"):
            raytrain.train(job)
        assert command("clean", f"s3://bucket/users?{urlencode(options)}", "--yes", "--checkpoints").exit_code == 0
        assert content(folder) == files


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
