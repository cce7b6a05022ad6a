"""What changes a whole process.

Output and the allocator are touched only in the command line's process and in raytrain's workers. Signals and the
environment are also borrowed from a Python caller, and given back.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import TextIO, TypeVar

_T = TypeVar("_T")


@contextmanager
def output_redirected(log: TextIO) -> Iterator[TextIO]:
    """Yields the real stderr. The file descriptors go too, since Ray's C++ core and child processes write to those."""
    with ExitStack() as stack:
        screen = sys.stderr
        for descriptor in (1, 2):
            saved = stack.enter_context(os.fdopen(os.dup(descriptor), "w", errors="backslashreplace"))
            if descriptor == 2 and sys.stderr is sys.__stderr__:
                screen = saved
            _flush()
            os.dup2(log.fileno(), descriptor)
            stack.callback(os.dup2, saved.fileno(), descriptor)
        stack.callback(_flush)
        if screen is sys.stderr:  # The streams have been replaced, and do not lead to the descriptors.
            stack.enter_context(redirect_stdout(log))
            stack.enter_context(redirect_stderr(log))
        yield screen


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and then every step faults all its pages in again."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    _set_allocator({trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1})


def keep_no_large_blocks() -> None:
    """Gives large blocks back at once, for a worker that is short of memory: gaps between kept ones add a third."""
    mmap_threshold = -3
    _set_allocator({mmap_threshold: 2**20})


def _set_allocator(options: Mapping[int, int]) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in options.items():
            mallopt(option, value)


def return_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclass
class Interruption:
    """Ctrl-C or SIGTERM, as a wish to stop at the next step with a checkpoint."""

    asked: bool = False
    worth_waiting: bool = False
    """Whether there is training to save. If not, or at a second signal, `KeyboardInterrupt` is raised at once."""

    def ask(self) -> None:
        """Asks to stop as the first signal would. Any thread may call it."""
        if self.worth_waiting or signal.getsignal(signal.SIGINT) != self.receive:
            self.asked = True
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def raise_if_asked(self) -> None:
        """A library that was being imported or started may have discarded the first `KeyboardInterrupt`."""
        if self.asked:
            raise KeyboardInterrupt

    def receive(self, *_: object) -> None:
        # It is noted either way, since compiled code may discard an exception from a call back into Python.
        is_second, self.asked = self.asked, True
        if is_second or not self.worth_waiting:
            raise KeyboardInterrupt


@contextmanager
def catching_signals() -> Iterator[Interruption]:
    interruption = Interruption()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, interruption.receive) or signal.SIG_DFL)
        yield interruption


def in_background(work: Callable[[], _T], name: str) -> Future[_T]:
    """Runs `work` on a thread that, unlike an executor's, does not keep the process from ending."""
    outcome = Future[_T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - `result` raises it again.
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


@contextmanager
def repeating(work: Callable[[], None], seconds: float, name: str, *, at_end: bool = False) -> Iterator[None]:
    """Calls `work` on a thread, every so many `seconds` while the block lasts, and with `at_end` once after it."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(seconds):
            work()
        if at_end:
            work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
