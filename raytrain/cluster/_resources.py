"""Fitting a job's `scaling` section to the cluster at hand."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from raytrain._errors import UserError
from raytrain.cluster._session import EMBEDDED_LABEL
from raytrain.job import Job

_CORES_PER_CPU_WORKER = 16
_CORES_PER_GPU_WORKER = 2


@dataclass(frozen=True)
class Placement:
    workers: int
    resources: dict[str, float]
    """What Ray sets aside for each worker."""
    collators: int
    embedded: bool

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.resources

    @property
    def threads(self) -> int:
        return max(int(self.resources["CPU"]), 1)

    def __str__(self) -> str:
        size = "GPU worker" if self.on_gpu else "CPU worker"
        threads = "" if self.on_gpu else f" of {self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.workers} {size}{'s' * (self.workers > 1)}{threads}"


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def place(job: Job, nodes: Sequence[Mapping[str, Any]]) -> Placement:
    scaling = job.scaling
    needs: dict[str, float] = dict(scaling.resources)
    if scaling.accelerator_type:
        needs[f"accelerator_type:{scaling.accelerator_type}"] = 0.001
    offers = [node["Resources"] for node in nodes if node["Resources"].get("CPU")]
    if scaling.device == "gpu" or (scaling.device == "auto" and any(offer.get("GPU") for offer in offers)):
        needs.setdefault("GPU", 1)

    capacities = [_capacity(offer, needs) for offer in offers]
    if scaling.workers != "auto":
        workers = scaling.workers
    elif "GPU" in needs:
        workers = int(min(sum(capacities), job.train.batch_size))
    else:
        natural = (math.ceil(offer["CPU"] / needs.get("CPU", _CORES_PER_CPU_WORKER)) for offer in offers)
        workers = int(min(sum(map(min, capacities, natural)), job.train.batch_size))
    if not 0 < workers <= sum(capacities):
        wanted = ", ".join(f"{amount:g} {name}" for name, amount in needs.items()) or "a CPU"
        raise UserError(
            f"scaling: {max(workers, 1)} worker(s) with {wanted} each do not fit; "
            f"the cluster has room for {sum(capacities):g}"
        )
    if "CPU" not in needs:
        needs["CPU"] = _cores_each(offers, capacities, workers, _CORES_PER_GPU_WORKER if "GPU" in needs else math.inf)
    collators = scaling.collators if scaling.collators != "auto" else 2 if "GPU" in needs else 1
    return Placement(workers, needs, collators, all(EMBEDDED_LABEL in node.get("Labels", ()) for node in nodes))


def place_trials(job: Job, nodes: Sequence[Mapping[str, Any]]) -> Placement:
    """One worker for each trial that runs at a time: at most half of them, so the rest learn from those."""
    alone = place(job.replace({"scaling.workers": 1}), nodes)
    needs = alone.resources if alone.on_gpu or "CPU" in job.scaling.resources else alone.resources | {"CPU": 1}
    room = sum(_capacity(node["Resources"], needs) for node in nodes)
    return place(job.replace({"scaling.workers": int(min(room, math.ceil(job.tune.trials / 2)))}), nodes)


def _capacity(offer: Mapping[str, float], needs: Mapping[str, float]) -> float:
    return min((math.floor(offer.get(name, 0) / amount + 1e-6) for name, amount in needs.items()), default=math.inf)


def _cores_each(offers: Sequence[Mapping[str, float]], capacities: Sequence[float], workers: int, most: float) -> float:
    """The largest equal share of cores with which all the workers fit. It may be a fraction of one."""
    shares = [
        offer["CPU"] / together
        for offer, capacity in zip(offers, capacities, strict=True)
        for together in range(1, int(min(capacity, workers)) + 1)
    ]
    share = min(sorted(shares, reverse=True)[workers - 1], most)
    return math.floor(share) or math.floor(share * 1000) / 1000
