"""Trains, resumes, tests and predicts each task on one GPU, and prints the tables for docs/limits.md.

    python -m benchmarks.gpu_check [--device cpu] [--seconds 480] [CASE ...]

It needs no Ray and no network: the models are built from configs, and the rows are generated. Small models are compared
with the CPU. Models of full size give the peak memory beside `check`'s estimate, and the step's time beside a peer's.
A case that reaches for the network fails, as one that fetches a kernel from the hub does. Nothing else may be using the
GPU. With `--device cpu` all models are small, which tries the script and measures nothing of use.

The exit code is 0 if all cases passed, 1 if one failed or ran out of time, and 3 if some lacked a package.
"""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from importlib.metadata import distributions
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.gpu_cases import CASES, Case

_SECONDS_TO_END = 10
"""Of the budget, kept for stopping the worker and removing its files."""
_SHARE_OF_A_CASE = 1 / 4
"""Of the budget, so that a case that hangs leaves time for the others."""
_PACKAGES = "torch", "transformers", "gliner2", "peft", "kernels"
_PASSED, _SKIPPED = "passed", "skipped"


class Result(NamedTuple):
    verdict: str
    figures: dict[str, str]
    device: str | None = None


class Worker:
    """Runs the cases in a process of its own, and starts another after one that hung, crashed or broke the GPU."""

    def __init__(self, on_gpu: bool, scratch: str) -> None:
        self._on_gpu, self._scratch = on_gpu, scratch
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, case: Case, seconds: float) -> Result:
        if case.measured and self._on_gpu:  # Earlier cases leave workspaces and kernels there, which would count.
            self.stop()
        if not self._process:
            self._pipe, theirs = multiprocessing.Pipe()
            arguments = theirs, self._on_gpu, self._scratch
            self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(case)
            if self._pipe.poll(seconds):
                result, is_sound = self._pipe.recv()
            else:
                result, is_sound = Result(f"FAILED: stopped after {seconds:.0f} s", {}), False
        except (EOFError, ConnectionError):
            result, is_sound = Result("FAILED: its process died", {}), False
        if not is_sound:
            self.stop()
        return result

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(_SECONDS_TO_END / 2)
            self._process = None


def _serve(pipe: Connection, on_gpu: bool, scratch: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print, and the tables are to stand alone.
    tempfile.tempdir = scratch
    # With an empty cache and none of these, only raytrain itself keeps transformers from asking for hub kernels.
    os.environ["HF_HOME"] = scratch
    for name in ("HF_HUB_CACHE", "KERNELS_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "USE_HUB_KERNELS"):
        os.environ.pop(name, None)
    asked_for = _refuse_network()
    device = None
    while case := pipe.recv():
        asked_for.clear()
        try:
            from benchmarks import gpu_trials  # Here, so that the table tells of a package that is missing.

            world, device = gpu_trials.open_device(on_gpu)
            figures, fault = gpu_trials.run_case(case, world)
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            figures, fault = {}, f"{type(error).__name__}: {error}".splitlines()[0][:200].replace("|", "/")
        if asked_for:  # Even if a library caught the refusal.
            fault = f"it reached for {asked_for[0]}"
        is_sound = not device or gpu_trials.still_works(world)
        pipe.send((Result(f"FAILED: {fault}" if fault else _PASSED, figures, device), is_sound))


def _refuse_network() -> list[str]:
    """From now on, in this process. The list gets each host that is asked for."""
    hosts = []

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        connects = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
        if connects or event == "socket.getaddrinfo":
            hosts.append(str(arguments[1][0] if connects else arguments[0]))
            raise RuntimeError(f"the check uses no network, and {hosts[-1]} was asked for")

    sys.addaudithook(refuse)
    return hosts


def run_all(cases: list[Case], worker: Worker, budget: float) -> list[Result]:
    deadline, results = time.monotonic() + budget - _SECONDS_TO_END, []
    for case in cases:
        began = time.monotonic()
        if missing := [name for name in case.packages if not find_spec(name)]:
            result = Result(f"{_SKIPPED}: no {', '.join(missing)}", {})
        elif began >= deadline:
            result = Result("FAILED: no time was left", {})
        else:
            result = worker.run(case, min(deadline - began, budget * _SHARE_OF_A_CASE))
        print(f"{case.name}: {result.verdict} ({time.monotonic() - began:.0f} s)", file=sys.stderr, flush=True)
        results.append(result)
    return results


def table(results: list[tuple[Case, Result]]) -> str:
    columns = list(dict.fromkeys(name for _, result in results for name in result.figures))
    lines = [["Case", "Task", "Model", "Precision", *columns, "Result"]]
    lines.append(["---"] * len(lines[0]))
    for case, result in results:
        figures = (result.figures.get(name, "") for name in columns)
        lines.append([case.name, f"`{case.task}`", case.family, case.precision, *figures, result.verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_report(cases: list[Case], results: list[Result], seconds: float) -> None:
    device = next((result.device for result in results if result.device), "No device")
    installed = {each.name: each.version for each in reversed(list(distributions()))}
    versions = ", ".join(f"{name} {installed[name]}" if name in installed else f"no {name}" for name in _PACKAGES)
    passed = sum(result.verdict == _PASSED for result in results)
    print(f"{device}, with {versions}: {passed} of {len(cases)} cases passed in {seconds:.0f} s.")
    captions = {
        False: "Small models that are interrupted and resumed, with their largest relative errors against an unbroken "
        "run in fp32 on the CPU:",
        True: "The peak memory beside `check`'s estimate, and the step's time beside a peer's:",
    }
    for measured, caption in captions.items():
        if own := [(case, result) for case, result in zip(cases, results, strict=True) if case.measured == measured]:
            print(f"\n{caption}\n\n{table(own)}")


def main() -> None:
    began, by_name = time.monotonic(), {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(by_name)}")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--seconds", type=float, default=480, help="within which it ends")
    options = parser.parse_args()
    if unknown := set(options.cases) - by_name.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    cases = [by_name[name] for name in options.cases or by_name]
    with tempfile.TemporaryDirectory() as scratch:
        worker = Worker(options.device == "gpu", scratch)
        try:
            results = run_all(cases, worker, options.seconds)
        finally:
            worker.stop()
    print_report(cases, results, time.monotonic() - began)
    verdicts = {result.verdict.partition(":")[0] for result in results} - {_PASSED}
    sys.exit(0 if not verdicts else 3 if verdicts == {_SKIPPED} else 1)


if __name__ == "__main__":
    main()
