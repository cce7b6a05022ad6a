"""Waiting for room in a cluster, and noticing when there is more. A pending request is what an autoscaler acts on."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raytrain.cluster.nodes import Cluster, look_at_cluster
from raytrain.cluster.placement import NoRoom
from raytrain.errors import TrainingError, UserError

_T = TypeVar("_T")
_POLL_SECONDS = 0.5


class Demand:
    """Requests for resources, which are given back as soon as their arrival has been seen."""

    def __init__(self, requests: Iterable[list[dict[str, float]]]) -> None:
        self._groups: list[Any] = [placement_group(bundles) for bundles in requests]
        self._ready = [group.ready() for group in self._groups]

    def is_met(self, timeout: float = 0) -> bool:
        """Whether any one of the requests is."""
        return bool(self._ready and ray.wait(self._ready, timeout=timeout)[0])

    def close(self) -> None:
        for group in self._groups:
            remove_placement_group(group)


def once_there_is_room(
    place: Callable[[Cluster], _T], timeout: float, say: Callable[[str], None], *, after_loss: bool = False
) -> _T:
    """`after_loss`, a node that is missing may come back even with no autoscaler."""
    deadline, said = time.monotonic() + timeout, ""
    while True:
        try:
            return place(_settled_cluster())
        except NoRoom as lack:
            if not (lack.may_come or after_loss):
                raise UserError(f"scaling: there is no room for {lack}") from None
            if time.monotonic() >= deadline:
                raise TrainingError(f"waited {timeout:g} s (scaling.timeout) in vain for {lack}") from None
            if str(lack) != said:
                say(f"Waiting for {(said := str(lack))}")
            with closing(Demand([lack.bundles])) as demand:
                while not demand.is_met(_POLL_SECONDS) and time.monotonic() < deadline:
                    pass


def _settled_cluster() -> Cluster:
    """Resources that were just given back take a moment to show as free."""
    cluster = look_at_cluster()
    if cluster.embedded:
        return cluster
    for _ in range(6):
        time.sleep(_POLL_SECONDS)
        before, cluster = cluster, look_at_cluster()
        if _cores(cluster) == _cores(before):
            break
    return cluster


def _cores(cluster: Cluster) -> list[float]:
    return [offer.get("CPU", 0) for offer in cluster.free.values()]
