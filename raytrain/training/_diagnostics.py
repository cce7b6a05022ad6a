"""The switches that look inside the steps: anomaly mode and the profiler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from raytrain._files import atomic
from raytrain.training._precision import Precision
from raytrain.training._run import Run
from raytrain.training._world import World

_STEPS_TRACED = 3
_STEPS_BEFORE = 5


@contextmanager
def diagnosed(run: Run, world: World, steps: int) -> Iterator[Callable[[], None]]:
    """A function to call after each of the `steps`."""

    def write(profiler: torch.profiler.profile) -> None:
        with atomic(run.folder.profile / f"rank-{world.rank}.json") as draft:
            profiler.export_chrome_trace(str(draft))

    with ExitStack() as stack:
        if run.job.train.detect_anomaly:
            # Under fp16 a NaN in a gradient is an overflow, which the loss scale deals with.
            check_nan = not Precision.of(run.job, world.device).scales_loss
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan))
        if not run.job.train.profile:
            yield lambda: None
            return
        before = min(_STEPS_BEFORE, max(steps - _STEPS_TRACED, 0))
        schedule = torch.profiler.schedule(wait=0, warmup=before, active=_STEPS_TRACED, repeat=1)
        yield stack.enter_context(torch.profiler.profile(schedule=schedule, on_trace_ready=write)).step
