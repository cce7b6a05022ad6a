"""A trained model behind HTTP: raytrain's own server, Ray Serve, and transformers' server for chats."""

import inspect
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import ray
import yaml
from ray import serve

import raytrain
from raytrain.cluster.nodes import answers
from raytrain.data.inputs import Line
from raytrain.inference import requests
from raytrain.inference.predictor import open_trained
from raytrain.inference.replica import Replica
from raytrain.training.world import World
from tests.rigs import chats
from tests.rigs.hosts import wait_until
from tests.rigs.ranks import finished
from tests.rigs.samples import ROOT, approximately, command, make_job, read_jsonl
from tests.rigs.sequences import ROWS, TEXTS, job_for

BARE = [{"text": text} for text in TEXTS]


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder):
    return finished(job_for("single", tmp_path_factory.mktemp("classifier"), encoder(), validation=ROWS["single"]))


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory, llama):
    values = {"task": "causal_lm", "train.max_steps": 1, "causal_lm.max_new_tokens": 8}
    return finished(make_job(tmp_path_factory.mktemp("chat"), llama, values, train=chats.ROWS)).model


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def served(model, values, **limits):
    from raytrain.commands.serve import Options, open_server

    with open_server(str(model), Options("127.0.0.1", 0, **limits), values, owns_process=False) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client:
                yield client
        finally:
            server.stop()
            thread.join()


def test_serve_answers_as_predict_does_and_a_bad_request_harms_no_other(cluster, run, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "SECONDS_TO_SEND", 2.0)
    values = {"task": "tests.rigs.faulty:Touchy", "task_options.folder": str(tmp_path), "scaling.workers": 1}
    expected = raytrain.predict(run.path, BARE)
    bad = {
        b'{"text": "a': (400, "cannot be read as JSON"),
        b"\xff": (400, "cannot be read as JSON"),
        b'{"body": "a"}': (422, "the field 'text' is missing"),
        b'{"text": "a", "text": "b"}': (422, "given twice"),
        b'[{"text": "a", "text": "b"}]': (422, "given twice"),
        b'["a", 5]': (422, "row 2: a row must be a JSON object"),
        json.dumps({"text": "a" * 5000}).encode(): (413, "more than 4,000 bytes"),
        json.dumps(["a"] * 41).encode(): (413, "has 41 rows"),
        b'"crash"': (500, "ValueError: it crashed"),
    }
    with served(run.path, values, max_bytes=4000, max_queue=40) as client, ThreadPoolExecutor(40) as threads:

        def post(body):
            return client.post("/predict", content=body)

        def while_held(bodies, rows):
            """The replica is kept busy until so many rows wait."""
            held = threads.submit(post, b'"hold"')
            while not (tmp_path / "hold").exists():
                assert wait([held], 0.05).not_done
            answers = [threads.submit(post, body) for body in bodies]
            while client.get("/health").json() != {"replicas": 1, "queued_rows": rows + 1}:
                assert wait([held], 0.05).not_done
            return answers

        assert set(client.get("/openapi.json").json()["paths"]) == {"/predict", "/health", "/metrics"}
        assert client.get("/docs").status_code == 200
        assert client.post("/predict", json=TEXTS).json() == approximately(expected)

        answers = while_held([*(json.dumps(row).encode() for row in BARE), *bad], len(BARE) + 6)
        full = client.post("/predict", json=["a"] * 20)
        assert (full.status_code, full.headers["Retry-After"], "queue of 40 rows" in full.text) == (503, "1", True)
        (tmp_path / "hold").unlink()
        assert [each.result().json() for each in answers[: len(BARE)]] == approximately(expected)
        for answer, (status, cause) in zip(answers[len(BARE) :], bad.values(), strict=True):
            assert (answer.result().status_code, cause in answer.result().json()["detail"]) == (status, True)
        # The list; the row that held the replica; then all that waited and could be read, as one batch.
        assert read_jsonl(tmp_path / "batches")[:3] == [len(TEXTS), 1, len(BARE) + 2]

        long_id = b'{"text": "a", "id": 123456789012345678901234567890}'
        assert post(b" [ %b ,\n%b]" % (long_id, long_id)).json() == approximately([post(long_id).json()] * 2)
        assert post(b"[%b]" % long_id).json()[0]["id"] == 123456789012345678901234567890

        while_held([], 0)
        with pytest.raises(httpx.ReadTimeout):
            client.post("/predict", json=["gone"] * 7, timeout=0.5)
        wait_until(lambda: client.get("/health").json()["queued_rows"] == 1, "the rows to be dropped", 20)
        (tmp_path / "hold").unlink()
        assert post(b'"a"').status_code == 200
        assert read_jsonl(tmp_path / "batches")[-2:] == [1, 1]

        head = b"POST /predict HTTP/1.1\r\nHost: a\r\n"
        for half, answer in ((head, b""), (head + b"Content-Length: 9\r\n\r\n[", b"HTTP/1.1 408")):
            with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
                connection.sendall(half)
                assert connection.recv(12) == answer

        metrics = client.get("/metrics").text
        for status in (408, 499, 500, 503):
            assert f'raytrain_request_seconds_count{{status="{status}"}} 1.0' in metrics

        assert post(b'"die"').status_code == 200  # From the replica that took its place.
        assert client.get("/health").json() == {"replicas": 1, "queued_rows": 0}
    assert not [each for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == "serve"]


def test_a_taken_port_is_told_before_ray_starts(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", run.path, "--port", port := taken.getsockname()[1])
    assert (done.exit_code, f"cannot listen on 127.0.0.1:{port}" in done.stderr) == (2, True)


def test_beyond_loopback_it_needs_a_token(run, monkeypatch):
    monkeypatch.delenv("RAYTRAIN_SERVE_TOKEN", raising=False)
    done = command("serve", run.path, "--host", "0.0.0.0", "--port", 0)
    assert (done.exit_code, "RAYTRAIN_SERVE_TOKEN" in done.stderr, "--no-auth" in done.stderr) == (2, True, True)


def test_a_token_is_asked_for_and_a_long_generation_holds_up_no_other(cluster, chat_model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_SERVE_TOKEN", "sesame")
    values = {"task": "tests.rigs.faulty:Rambling", "task_options.folder": str(tmp_path), "scaling.workers": 1}
    with served(chat_model, values, max_bytes=4000, max_queue=40) as client, ThreadPoolExecutor(1) as threads:
        for headers in ({}, {"Authorization": "Bearer sesam"}):
            assert client.post("/predict", json="a", headers=headers).status_code == 401
        assert (client.get("/metrics").status_code, client.get("/health").status_code) == (401, 200)
        client.headers["Authorization"] = "Bearer sesame"
        refused = client.post("/predict", json={"prompt": "a", "temperature": 2})
        assert (refused.status_code, "cannot set temperature" in refused.text) == (422, True)
        assert client.post("/predict?max_tokens=2", json="a").status_code == 400

        long = threads.submit(client.post, "/predict", json=["a", "b"])
        wait_until((tmp_path / "rambling").exists, "the long generation", 60)
        assert client.post("/predict", json="a", timeout=60).json() == raytrain.load(chat_model)("a")
        assert not long.done()
        (tmp_path / "rambling").unlink()
        assert long.result().json() == raytrain.load(chat_model)(["a", "b"])


def test_generations_that_take_turns_answer_as_each_does_alone(chat_model, monkeypatch):
    monkeypatch.setattr(World, "settle", lambda *_: None)  # This process is the tests'.
    replica = Replica(open_trained(str(chat_model), {}), on_gpu=False, threads=1)
    batches = [[Line("the row", text)] for text in TEXTS]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(replica.predict, batches)) == list(map(replica.predict, batches))


def test_the_manuals_serve_config_deploys_beside_another_application(cluster, run):
    [config] = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1])[
        "applications"
    ]
    build, port = pkgutil.resolve_name(config["import_path"]), free_port()
    assert len(inspect.signature(build).parameters) == 1, "Serve takes no other builder"
    with pytest.raises(raytrain.UserError, match="topk: unknown key; did you mean 'top_k'"):
        build({"model": str(run.path), "topk": 2})
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        other = serve.deployment(ray_actor_options={"num_cpus": 0}, name="other")(lambda request: "other")
        serve.run(other.bind(), name="other", route_prefix="/other")
        application = build(config["args"] | {"model": str(run.path)})
        serve.run(application, name=config["name"], route_prefix=config["route_prefix"])
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            found = client.post(f"{config['route_prefix']}/predict", json=TEXTS).json()
            assert found == approximately(raytrain.predict(run.path, BARE, top_k=config["args"]["top_k"]))
            assert client.post(f"{config['route_prefix']}/predict", json={}).status_code == 422
            assert client.get("/other").text == "other"
    finally:
        serve.shutdown()


@pytest.mark.slow
def test_the_manuals_openai_client_gets_the_answer_that_predict_gives(chat_model):
    page, port = (ROOT / "docs/serving.md").read_text(), free_port()
    arguments = re.search(r"^transformers (serve .*)", page, re.MULTILINE)[1].replace(
        "runs/chat/model", str(chat_model)
    )
    program = [Path(sys.executable).with_name("transformers"), *arguments.replace("8001", str(port)).split()]
    with subprocess.Popen(program, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            wait_until(lambda: server.poll() is not None or answers(("127.0.0.1", port), 1), "the server")
            code, names = re.search(r"```python\n(from openai .*?)```", page, re.DOTALL)[1], {}
            exec(code.replace("runs/chat/model", str(chat_model)).replace("8001", str(port)), names)
        finally:
            server.kill()
    model = raytrain.load(chat_model, overrides={"causal_lm.max_new_tokens": 64})
    assert (
        names["reply"].choices[0].message.content.strip() == model({"messages": names["messages"]})["prediction"] != ""
    )
