"""Keeps torch's threads from spinning while other programs need the cores.

Between two operators, an OpenMP thread spins for some milliseconds. On an idle machine that is fastest. Beside a busy
process, it uses up its time on a core while the thread that it waits for has none, so each operator takes a time slice.
GNU OpenMP reads its settings only once, but it spins briefly whenever it has more threads than cores. So a team of idle
threads is kept for as long as the machine is crowded. No result changes, since the working threads stay the same.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch

_SECONDS_PER_LOOK = 0.5
_CORES_TOLERATED = 0.4
"""Ray's own processes and the collators take less, and a busy process takes more."""


@cache
def spin_only_when_alone(threads: int) -> None:
    """Watches the machine for the rest of this process's life, in which torch works with so many `threads`."""
    if threads > 1 and sys.platform == "linux" and hasattr(_torch_libraries(), "GOMP_parallel"):
        threading.Thread(target=_watch, args=[threads], name="spinning", daemon=True).start()


def _watch(threads: int) -> None:
    while True:
        if is_crowded(threads):
            with spinning_briefly():
                while is_crowded(threads):
                    pass


def is_crowded(threads: int) -> bool:
    """Looks for a while, and says whether other processes took more than the cores that the `threads` leave free."""
    began, before = time.monotonic(), _seconds_of_others()
    time.sleep(_SECONDS_PER_LOOK)
    taken = (_seconds_of_others() - before) / (time.monotonic() - began)
    return taken > max(len(os.sched_getaffinity(0)) - threads, 0) + _CORES_TOLERATED


def _seconds_of_others() -> float:
    cores = os.sched_getaffinity(0)
    usable = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system for each in usable) - time.process_time()


@contextmanager
def spinning_briefly() -> Iterator[None]:
    formed, released = threading.Event(), threading.Event()

    def keep_team() -> None:
        libraries = _torch_libraries()
        libraries.GOMP_parallel(libraries.omp_get_thread_num, None, len(os.sched_getaffinity(0)) + 1, 0)
        formed.set()
        released.wait()  # A team lasts as long as the thread that formed it.

    threading.Thread(target=keep_team, name="idle team", daemon=True).start()
    formed.wait()
    try:
        yield
    finally:
        released.set()


def _torch_libraries() -> ctypes.CDLL:
    """Its symbols include those of the OpenMP that torch was built with."""
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
