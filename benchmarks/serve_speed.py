"""`raytrain serve` beside transformers' `pipeline` behind a plain FastAPI route, on the same export and cores.

    python -m benchmarks.serve_speed DATA

Each client posts one text of banking77's test set, waits for the answer, and posts the next. The clients share the
cores with the server, and only one server is up at a time. The peer's route is tried as a plain function, which
FastAPI runs on threads, and as a coroutine, which takes the requests in turn. Speeds are ratios to the faster of the
two. It exits with 1 if an answer of `serve` differs from that of `predict`.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from benchmarks._common import MINILM, command_line, run_python, run_raytrain, spread
from benchmarks.predict_speed import agrees
from raytrain import Job
from raytrain.storage.files import read_json_lines, write_json_lines

_TEXTS, _WARM_UP_SECONDS = 1000, 2


class Round(NamedTuple):
    rate: float
    latencies: list[float]
    answers: list[tuple[str, Any]]


def serve_peer(route: str, model: str, port: str) -> None:
    import uvicorn
    from fastapi import FastAPI
    from transformers import pipeline

    app, classify = FastAPI(), pipeline("text-classification", model, top_k=None)

    def on_threads(row: dict[str, str]) -> Any:
        return classify(row["text"])

    async def in_turn(row: dict[str, str]) -> Any:
        return classify(row["text"])

    app.post("/predict")(on_threads if route == "threads" else in_turn)
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)


@contextmanager
def started(*arguments: object) -> Iterator[str]:
    """The address of a server whose last argument is its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-m", *map(str, arguments), str(port)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while True:
                try:
                    opener.open(f"{url}/openapi.json").close()
                    break
                except OSError:
                    if server.poll() is not None:
                        log.seek(0)
                        sys.exit(log.read())
                    time.sleep(0.5)
            yield url
        finally:
            server.terminate()


async def load(url: str, texts: Iterator[str], clients: int, seconds: float) -> Round:
    latencies, answers, began = [], [], time.perf_counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while (asked := time.perf_counter()) < began + seconds:
            async with session.post(f"{url}/predict", json={"text": (text := next(texts))}) as response:
                answers.append((text, await response.json()))
            latencies.append(time.perf_counter() - asked)

    async with aiohttp.ClientSession(raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return Round(len(answers) / (time.perf_counter() - began), latencies, answers)


def main(options: argparse.Namespace, storage: Path) -> None:
    data, model = options.data / "banking77", options.export or storage / "run" / "model"
    if not options.export:
        train = {"max_steps": 40, "encoder_lr": 1e-4, "head_lr": 2e-3}
        sources = {"train": data / "train.jsonl"}
        run_raytrain(Job(storage=storage, task="classification", model={"name": MINILM}, data=sources, train=train))
    texts = [row["text"] for row in read_json_lines(data / "test.jsonl")[::3][:_TEXTS]]
    write_json_lines(storage / "texts.jsonl", [{"text": text} for text in texts])
    run_python("-m", "raytrain", "predict", model, storage / "texts.jsonl", "--output", storage / "expected.jsonl")
    expected = {row["text"]: row for row in read_json_lines(storage / "expected.jsonl")}

    sides = {f"peer, {route}": ("benchmarks.serve_speed", "--peer", route, model) for route in ("threads", "in turn")}
    sides["raytrain serve"] = ("raytrain", "serve", model, *options.overrides, "--port")
    measured = {}
    for side, arguments in sides.items():
        with started(*arguments) as url:
            endless, lengths = cycle(texts), [_WARM_UP_SECONDS, *[options.seconds] * options.rounds]
            measured[side] = [asyncio.run(load(url, endless, options.clients, seconds)) for seconds in lengths][1:]
    peer = max(statistics.median(each.rate for each in measured[side]) for side in sides if side.startswith("peer"))
    for side, rounds in measured.items():
        cuts = statistics.quantiles([1000 * latency for each in rounds for latency in each.latencies], n=100)
        print(
            f"{side}: {spread((each.rate for each in rounds), '.0f')} requests/s; "
            f"speed {spread(each.rate / peer for each in rounds)}; median {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms"
        )
    answers = [pair for each in measured["raytrain serve"] for pair in each.answers]
    differing = sum(not agrees(answer, expected[text]) for text, answer in answers)
    print(f"{differing} of {len(answers):,} answers differ from those of predict")
    sys.exit(bool(differing))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        serve_peer(*sys.argv[2:])
    else:
        parser = command_line(__doc__)
        parser.add_argument("overrides", nargs="*", help="for serve, such as scaling.workers=2")
        parser.add_argument("--export", help="a classifier to serve, in place of one that is trained here")
        parser.add_argument("--clients", type=int, default=32)
        parser.add_argument("--seconds", type=float, default=6)
        parser.add_argument("--rounds", type=int, default=3)
        with tempfile.TemporaryDirectory() as folder:
            main(parser.parse_args(), Path(folder))
