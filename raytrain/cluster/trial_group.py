"""The worker group of a sweep's trial. It waits at each comparison, and then stays for its actor's next trial."""

import pickle
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from ray import cloudpickle
from ray.util.queue import Empty, Queue

from raytrain.cluster.mailbox import Channel, on_this_node
from raytrain.cluster.placement import Placement
from raytrain.cluster.ray_data import pool_loader
from raytrain.cluster.stages import Stage, Work, stages_of, trainer_for
from raytrain.cluster.train_reports import reporting_to_ray_train
from raytrain.cluster.workers import announce_workers, run_once_placed
from raytrain.errors import UserError
from raytrain.events import CheckpointSaved, Event, Listener
from raytrain.process import in_background
from raytrain.training.failures import MachineFault, is_machine_fault
from raytrain.training.world import World

_SECONDS_FOR_AN_ORDER = 10
"""Tune may set an actor aside without telling it, and its workers must not keep their room for long."""
_GO_ON = "go on"


class _Queues(NamedTuple):
    orders: Queue
    """Each is `_GO_ON`, other `Work`, or None to leave."""
    stages: Queue
    """None follows the last, once the workers are gone."""


class TrialGroup:
    def __init__(self, placement: Placement, channel: Channel) -> None:
        self._placement, self._channel = placement, channel
        self._started: tuple[_Queues, Future[None]] | None = None

    def stages_of(self, work: Work) -> Generator[Stage, None, None]:
        """Workers that have tired of waiting are replaced, and the trial goes on from its checkpoint."""
        order: object = work
        while True:
            queues, group = self._give(order) if self._started else self._start(work)
            if stage := queues.stages.get():
                rungs = {step: share for step, share in work.rungs.items() if stage.point and step > stage.point.step}
                work, order = work._replace(rungs=rungs), _GO_ON
                yield stage
            else:
                self._started = None
                group.result()

    def close(self) -> None:
        if self._started:
            wait([self._give(None)[1]])
            self._started = None

    def _give(self, order: object) -> tuple[_Queues, Future[None]]:
        assert self._started
        self._started[0].orders.put(order)
        return self._started

    def _start(self, work: Work) -> tuple[_Queues, Future[None]]:
        queues = _Queues(Queue(actor_options=on_this_node()), Queue(actor_options=on_this_node()))
        on_each = partial(_on_each_worker, work, self._placement, self._channel, queues)
        group = in_background(partial(run_once_placed, on_each, work.run, self._placement), "group")
        group.add_done_callback(lambda _: queues.stages.put(None))
        self._started = queues, group
        return self._started


def _on_each_worker(first: Work, placement: Placement, channel: Channel, queues: _Queues, world: World) -> None:
    work: Work | None = first
    try:
        with reporting_to_ray_train(leads=world.leads) as show_to_train:
            while work:
                own = channel.for_trial(work.trial)
                report = partial(_report, own, show_to_train, has_folder=work.trial == first.trial)
                work = _until_other_work(work, placement, own, report, queues, world)
    except UserError as error:
        if is_machine_fault(error):  # Here, since an error loses its cause on the way from a worker.
            raise MachineFault(str(error)) from None
        raise


def _report(channel: Channel, show_to_train: Listener, event: Event, *, has_folder: bool) -> None:
    """Ray Train takes only checkpoints that lie in its own folder, which is that of the group's first trial."""
    channel.report(event)
    if has_folder or not isinstance(event, CheckpointSaved):
        show_to_train(event)


def _until_other_work(
    work: Work, placement: Placement, channel: Channel, report: Listener, queues: _Queues, world: World
) -> Work | None:
    def order_after(stage: Stage) -> bytes:
        """Pickled here, since torch's own pickling cannot send a task that a script defines."""
        order = None
        if world.leads:
            queues.stages.put(stage)
            with suppress(Empty):
                order = queues.orders.get(timeout=_SECONDS_FOR_AN_ORDER)
        return bytes(cloudpickle.dumps(order))

    trainer = trainer_for(work, world, channel, report)
    announce_workers(world, channel, trainer.progress.step)
    with closing(stages_of(work, trainer, pool_loader(work.run, world, placement, channel), world)) as stages:
        for stage in stages:
            order: Work | str | None = pickle.loads(world.gather(order_after(stage))[0])
            if order != _GO_ON:
                break
    trainer.release()
    return order if isinstance(order, Work) else None
