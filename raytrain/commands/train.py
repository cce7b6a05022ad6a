"""One run, seen from the driver: it starts worker groups until one of them finishes."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from raytrain.cluster.mailbox import Channel, relayed_to
from raytrain.cluster.nodes import draining_nodes
from raytrain.cluster.placement import Placement, place
from raytrain.cluster.ray_data import feed_from_pool
from raytrain.cluster.signals import Interruption
from raytrain.cluster.waiting import Demand
from raytrain.cluster.workers import GroupLost, run_on_group
from raytrain.commands.steps import Launch, launch
from raytrain.errors import TrainingError
from raytrain.job import Job
from raytrain.reporting.trackers.tracking import Tracking
from raytrain.storage.files import read_json_lines, write_json_lines
from raytrain.training.checkpoint import Checkpoints
from raytrain.training.export import finish
from raytrain.training.failures import MicroBatchTooLarge
from raytrain.training.loop import Stopped, Trainer
from raytrain.training.run import Run
from raytrain.training.world import World


def run_training(job: Job) -> dict[str, Any]:
    return launch("train", job, _train, Run.selection_metric)


def _train(run: Run, launched: Launch, interruption: Interruption, tracking: Tracking) -> dict[str, Any]:
    terminal = launched.terminal
    losses, saved, restarted = 0, Checkpoints(run.folder).steps()[-1:], False
    while True:
        placement = launched.wait_for(partial(place, run.job), after_loss=restarted)
        run = replace(run, workers=placement.workers, on_gpu=placement.on_gpu)
        terminal.say(f"Training {run.steps:,} steps on {placement}")
        more: dict[str, Any] = {}
        with (
            terminal.training_progress(run.steps, run.selection_metric()) as show,
            closing(_Watch(run, placement, interruption, show)) as watch,
        ):
            try:
                with relayed_to([watch.see, tracking.see], watch.wants_stop) as channel:
                    return dict(run_on_group(partial(_work, run, placement, channel), run, placement))
            except Stopped:
                cause = watch.cause
            except MicroBatchTooLarge as error:
                cause, more = str(error), {"max_tokens": error.max_tokens}
                run = run.with_values({"train.max_tokens": error.max_tokens})
            except GroupLost as error:
                before, saved = saved, Checkpoints(run.folder).steps()[-1:]
                cause, losses = str(error), losses + 1 if saved == before else 1
                if losses > run.job.scaling.retries:
                    raise TrainingError(f"{cause}, and scaling.retries={losses - 1} is used up") from None
        if interruption.asked:
            raise KeyboardInterrupt
        restarted = True
        _record_restart(run, cause, more)
        terminal.say(f"Warning: {cause}. Restarting" + "".join(f" with train.{key}={more[key]}" for key in more))


def _work(run: Run, placement: Placement, channel: Channel, world: World) -> dict[str, Any]:
    node = ray.get_runtime_context().get_node_id()
    print(f"worker {world.rank} is on node {node}")
    trainer = Trainer(run, world, channel.report, channel.should_stop)
    nodes = world.gather(node)
    if world.leads:
        channel.report({"nodes": nodes, "resumed": trainer.progress.step})
    trainer.fit(feed_from_pool(run, world.rank, placement))
    return finish(run, world)


def _record_restart(run: Run, cause: str, more: dict[str, Any]) -> None:
    step = max(Checkpoints(run.folder).steps(), default=0)
    restarts = [*read_json_lines(run.folder.restarts), {"cause": cause, "step": step, "time": time.time(), **more}]
    write_json_lines(run.folder.restarts, restarts)


class _Watch:
    """Follows a live group, and knows when it should save and stop."""

    def __init__(
        self, run: Run, placement: Placement, interruption: Interruption, show: Callable[[dict[str, Any]], None]
    ) -> None:
        self._placement = placement
        self._interruption = interruption
        self._show = show
        wanted = run.job.scaling.workers
        self._missing = min(wanted[1], run.job.train.batch_size) - placement.workers if isinstance(wanted, list) else 0
        self._nodes: set[str] = set()
        self._demand = Demand(())
        self.cause = ""

    def see(self, line: dict[str, Any]) -> None:
        if "nodes" in line:  # Not before, or the request could take the group's own room.
            self._nodes = set(line["nodes"])
            self._demand = Demand([self._placement.resources] for _ in range(self._missing))
            self._interruption.worth_waiting = True
        self._show(line)

    def wants_stop(self) -> bool:
        if self.cause:
            return True
        if self._interruption.asked:
            self.cause = "interrupted"
            self._show({"notice": "Saving a checkpoint. Interrupt again to stop without one."})
        elif self._demand.is_met():
            self.cause = "the cluster has room for more workers"
        elif not self._placement.embedded and self._nodes & draining_nodes():
            self.cause = "a worker's node is about to leave"
        return bool(self.cause)

    def close(self) -> None:
        self._interruption.worth_waiting = False
        self._demand.close()
