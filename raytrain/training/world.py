"""The processes that train together, seen from one of them, and the watchdog that names one that is stuck."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, distributed
from torch.nn.attention import SDPBackend, sdpa_kernel

from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.models.torch_compat import collectives_entered, default_store, set_timeout_of_all_groups
from raytrain.process import in_background, keep_freed_memory, keep_no_large_blocks
from raytrain.training.spinning import spin_only_when_alone

_T = TypeVar("_T")
_LOOKS_PER_TIMEOUT = 10
BACKEND_GRACE = 1.5
"""The back end's timeout is this many times the job's, so that the watchdog speaks first."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    timeout: timedelta | None = None
    """How long a collective may wait. By default, as long as torch has it."""
    group: distributed.ProcessGroup | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def sum_on_host(self, *numbers: int) -> list[int]:
        """Unlike `sum`, this does not wait for the work that is queued on a GPU."""
        if self.size == 1:
            return list(numbers)
        totals = torch.tensor(numbers)
        distributed.all_reduce(totals, group=self._host_group)
        return totals.tolist()

    @cached_property
    def _host_group(self) -> distributed.ProcessGroup | None:
        return None if self.device.type == "cpu" else distributed.new_group(backend="gloo", timeout=self.timeout)

    def gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        gathered = [value] * self.size
        distributed.all_gather_object(gathered, value, group=self.group)
        return gathered

    @cached_property
    def background(self) -> "World":
        """The same ranks, for a second thread to `gather` in. All ranks first ask for it together."""
        group = distributed.new_group(backend="gloo", timeout=self.timeout) if self.size > 1 else None
        return replace(self, group=group)

    def wait_for_all(self) -> None:
        self.gather(None)

    def on_leader(self, work: Callable[[], None], timeout: float) -> None:
        """All ranks wait for `work`, however long it takes. They meet meanwhile, so that no wait times out."""
        if self.size == 1:
            return work()
        outcome = in_background(work if self.leads else lambda: None, "leader")
        done = False
        while not done:
            done = all(self.gather(bool(wait([outcome], timeout / _LOOKS_PER_TIMEOUT).done)))
            if outcome.done():
                outcome.result()

    def limit_waits(self) -> None:
        if self.timeout:
            set_timeout_of_all_groups(self.timeout)

    def gpu_capabilities(self) -> list[tuple[int, int]]:
        """Of every rank. All ranks call this together."""
        return self.gather(torch.cuda.get_device_capability(self.device)) if self.device.type == "cuda" else []

    def settle(self, threads: int, *, saves_memory: bool = False) -> None:
        """Ready the calling thread for heavy work. This changes the process, so it must be one of raytrain's own."""
        torch.set_num_threads(threads)
        os.environ.setdefault("USE_HUB_KERNELS", "0")  # Also for a model that a user's task loads by itself.
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and no two batches have one.
            return
        spin_only_when_alone(threads)
        if saves_memory:
            keep_no_large_blocks()
        else:
            keep_freed_memory()


def gpu_fault(device: torch.device) -> str | None:
    """Why torch cannot use the GPU that Ray has given this process, if it cannot."""
    try:
        torch.ones(1, device=device).sum().item()
        torch.cuda.set_device(device)  # Or what follows in this thread opens a context on GPU 0.
    except (AssertionError, RuntimeError) as error:  # A build for CPUs raises the first.
        build = f"torch {torch.__version__}, built for " + (
            f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs"
        )
        return (
            f"scaling.device: Ray sees a GPU on {socket.gethostname()}, but {build}, cannot use it as {device}: "
            f"{str(error).strip().splitlines()[0]} Fix torch or the driver there, or set scaling.device=cpu."
        )
    return None


def lone_world(on_gpu: bool, threads: int) -> World:
    world = World(torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
    if on_gpu and (fault := gpu_fault(world.device)):
        raise UserError(fault)
    world.settle(threads)
    return world


@contextmanager
def local_world(job: Job, *, owns_process: bool) -> Iterator[World]:
    """For work in the command's process. A caller's process is left as it was."""
    if job.scaling.device == "gpu" and not torch.cuda.is_available():
        raise UserError("scaling.device: this machine has no GPU")
    on_gpu = job.scaling.device != "cpu" and torch.cuda.is_available()
    if owns_process:
        yield lone_world(on_gpu, torch.get_num_threads())
    elif on_gpu:
        all_but_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with torch.cuda.device(0), sdpa_kernel(all_but_cudnn):
            yield World(torch.device("cuda", 0))
    else:
        yield World(torch.device("cpu"))


def watched(work: Callable[[], _T], world: World, timeout: float) -> _T:
    """Run `work` on a thread, which is abandoned if another rank keeps it waiting for `timeout` seconds."""
    if world.size == 1:
        return work()
    store = default_store()
    keys = [f"raytrain/collectives/{rank}" for rank in range(world.size)]
    outcome = in_background(work, "training")
    entered, waiting_since = 0, time.monotonic()
    while not wait([outcome], timeout / _LOOKS_PER_TIMEOUT).done:
        before, entered = entered, collectives_entered()
        store.add(keys[world.rank], entered - before)
        behind = [rank for rank, key in enumerate(keys) if store.add(key, 0) < entered]
        if entered != before or not behind:
            waiting_since = time.monotonic()
        elif time.monotonic() - waiting_since >= timeout:
            raise TrainingError(
                f"rank {', '.join(map(str, behind))} is stuck: rank {world.rank} has waited {timeout:g} s for it. "
                "If it is only slow, raise scaling.timeout."
            )
    return outcome.result()
