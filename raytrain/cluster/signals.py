"""Ctrl-C and SIGTERM as a wish to stop at the next step, with a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Interruption:
    asked: bool = False
    worth_waiting: bool = False
    """Whether there is training to save. If not, or at a second signal, `KeyboardInterrupt` is raised at once."""

    def _receive(self, *_: Any) -> None:
        if self.asked or not self.worth_waiting:
            raise KeyboardInterrupt
        self.asked = True


@contextmanager
def catching_signals() -> Iterator[Interruption]:
    interruption = Interruption()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, interruption._receive) or signal.SIG_DFL)
        yield interruption
