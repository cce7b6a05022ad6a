"""Fitting a job's `scaling` section to the cluster at hand."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytrain.cluster.nodes import Cluster, Resources
from raytrain.errors import UserError, counted
from raytrain.job import Job

_CORES_PER_CPU_WORKER = 16
_CORES_PER_GPU_WORKER = 2
_CORES_PER_TIMED_TRIAL = 8
_MOST_REQUESTS = 256


class NoRoom(Exception):
    """The workers do not fit now. `may_come` if an autoscaler, or the end of other work, can change that."""

    def __init__(self, message: str, bundles: list[dict[str, float]], *, may_come: bool) -> None:
        super().__init__(message)
        self.bundles = bundles
        self.may_come = may_come
        self.copies = 1
        """How many times the `bundles` could be put to use."""


@dataclass(frozen=True)
class Placement:
    workers: int
    resources: dict[str, float]
    """What Ray sets aside for each worker."""
    collators: int
    collator_nodes: Sequence[str]
    """The nodes that have cores but can hold no worker."""
    embedded: bool
    avoided: Collection[str] = ()
    """Nodes that Ray would still send work to, in vain."""

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.resources

    @property
    def threads(self) -> int:
        return max(int(self.resources["CPU"]), 1)

    @property
    def options(self) -> dict[str, Any]:
        """`resources`, as `ray.remote` takes them."""
        others = dict(self.resources)
        return {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0), "resources": others}

    def __str__(self) -> str:
        if self.on_gpu:
            return counted(self.workers, "GPU worker")
        return f"{counted(self.workers, 'CPU worker')} of {counted(self.threads, 'thread')}"


def place(job: Job, cluster: Cluster) -> Placement:
    """NCCL takes one rank on a GPU, so only a lone worker gets a fraction of one."""
    if not 0 < job.scaling.resources.get("GPU", 0) < 1:
        return place_actors(job, cluster)
    try:
        if (group := place_actors(job.replace({"scaling.resources.GPU": 1}), cluster)).workers > 1:
            return group
    except NoRoom:
        if worker_range(job)[0] > 1:
            raise
    return place_actors(job.replace({"scaling.workers": 1}), cluster)


def worker_range(job: Job) -> tuple[int, int | None]:
    """The fewest and the most workers that the job asks for. `auto` sets no upper limit."""
    wanted = job.scaling.workers
    if isinstance(wanted, list):
        return wanted[0], wanted[1]
    return (1, None) if wanted == "auto" else (wanted, wanted)


def place_actors(job: Job, cluster: Cluster) -> Placement:
    """Places workers that form no group, and so may share a GPU."""
    (least, limit), needs = worker_range(job), _needs(job, cluster)
    most = min(limit or math.inf, job.train.batch_size)
    offers = [offer for offer in cluster.free.values() if offer.get("CPU")]
    capacities = [_capacity(offer, needs) for offer in offers]
    if sum(capacities) < least:
        raise _no_room(least, needs, cluster)

    natural = capacities
    if "GPU" not in needs:
        by_cores = (math.ceil(offer["CPU"] / needs.get("CPU", _CORES_PER_CPU_WORKER)) for offer in offers)
        natural = list(map(min, capacities, by_cores))
    workers = int(max(least, min(sum(natural), most)))
    collator_nodes = [node for node, offer in cluster.total.items() if offer.get("CPU") and not _capacity(offer, needs)]
    if "CPU" not in needs:
        needs["CPU"] = _cores_each(offers, capacities, workers, _CORES_PER_GPU_WORKER if "GPU" in needs else math.inf)
    if isinstance(job.scaling.workers, list):  # Room left over would be taken for a node that has joined.
        workers = int(max(workers, min(_room(offers, needs), most)))
    collators = job.scaling.collators if job.scaling.collators != "auto" else 2 if "GPU" in needs else 1
    return Placement(workers, needs, collators, collator_nodes, cluster.embedded, cluster.silent)


def place_trials(job: Job, cluster: Cluster, most_at_a_time: int) -> tuple[Placement, int]:
    """The workers of one trial, and how many trials run at a time."""
    workers = worker_range(job)[0]
    try:
        one = place(job.replace({"scaling.workers": workers}), cluster)
    except NoRoom as lack:
        lack.copies = min(most_at_a_time if job.tune.concurrency == "auto" else job.tune.concurrency, _MOST_REQUESTS)
        raise
    needs = dict(one.resources)
    if "CPU" not in job.scaling.resources:
        # A group's collators reserve nothing, so that they always start, but they are left a core each.
        needs["CPU"] = 1 + (one.collators if runs_as_group(job) and not one.collator_nodes else 0)
        if job.tune.search == "timed" and not one.on_gpu:  # One long trial is worth more than several short ones.
            needs["CPU"] = max(needs["CPU"], min(one.resources["CPU"], _CORES_PER_TIMED_TRIAL))
    fitting = max(_room(cluster.free.values(), needs) // workers, 1)
    at_a_time = int(min(fitting, most_at_a_time)) if job.tune.concurrency == "auto" else job.tune.concurrency
    together = job.replace({"scaling.workers": workers * at_a_time})
    return replace((place if workers > 1 else place_actors)(together, cluster), workers=workers), at_a_time


def room_for_trials(cluster: Cluster, trial: Placement) -> float:
    """How many could run at a time, once an autoscaler has added all the nodes that it may."""
    return (
        max(_room(cluster.total.values(), trial.resources), _room_when_grown(cluster, trial.resources)) / trial.workers
    )


def memory_per_worker(cluster: Cluster, placement: Placement) -> int:
    """Returns the bytes that a worker has on the node with the least for each, if it is filled with workers."""
    shares = (
        offer.get("memory", 0) / min(workers, placement.workers)
        for offer in cluster.total.values()
        if (workers := _capacity(offer, placement.resources))
    )
    return int(min(shares))


def collator_node(cluster: Cluster, placement: Placement) -> dict[str, float] | None:
    """What to ask an autoscaler for, to get a node that has cores but can hold no worker."""
    needs = _in_catalogue(placement.resources)
    kinds = [kind.resources for kind in cluster.node_types if kind.most and not _capacity(kind.resources, needs)]
    if cores := max((kind.get("CPU", 0) for kind in kinds), default=0):
        return {"CPU": cores}
    # KubeRay does not name its node types, but its autoscaler prefers a node without GPUs.
    return {"CPU": 1} if cluster.autoscales and not cluster.node_types and placement.on_gpu else None


def runs_as_group(job: Job) -> bool:
    """Whether a trial needs a process group, and so a `TorchTrainer` of its own."""
    return job.scaling.workers not in ("auto", 1) or job.scaling.strategy != "ddp"


def takes_gpus(job: Job, cluster: Cluster) -> bool:
    return "GPU" in _needs(job, cluster)


def stated_needs(job: Job) -> dict[str, float]:
    """The Ray resources that the job itself names for each worker."""
    kind = job.scaling.accelerator_type
    return {**job.scaling.resources, **({f"accelerator_type:{kind}": 0.001} if kind else {})}


def _needs(job: Job, cluster: Cluster) -> dict[str, float]:
    scaling, needs = job.scaling, stated_needs(job)
    offers = [*cluster.total.values(), *(kind.resources for kind in cluster.node_types if kind.most)]
    has_gpus = bool(scaling.accelerator_type) or any(offer.get("GPU") for offer in offers)
    if scaling.device == "gpu" or (scaling.device == "auto" and has_gpus):
        needs.setdefault("GPU", 1)
    elif scaling.device == "auto" and "GPU" not in needs and cluster.autoscales and not cluster.node_types:
        raise UserError(
            "scaling.device: this cluster has no GPU now, but it may have GPU nodes that are scaled to zero. "
            "Set it to gpu to wait for them, or to cpu."
        )
    return needs


def _no_room(workers: int, needs: Resources, cluster: Cluster) -> NoRoom:
    wanted = ", ".join(f"{amount:g} {name}" for name, amount in needs.items()) or "a CPU"
    request = f"{workers} worker{'s' * (workers > 1)} with {wanted}{' each' * (workers > 1)}"
    bundles = [{"CPU": 1, **needs}] * workers
    if (room := _room(cluster.total.values(), needs)) >= workers:
        return NoRoom(f"{request}, for which other work must end", bundles, may_come=True)
    if (grown := _room_when_grown(cluster, needs)) >= workers:
        return NoRoom(f"{request}, which the autoscaler has been asked for", bundles, may_come=True)
    limit = f"can grow to hold {grown:g}" if cluster.autoscales else f"has room for {room:g}"
    return NoRoom(f"{request}; the cluster {limit}", bundles, may_come=False)


def _room_when_grown(cluster: Cluster, needs: Resources) -> float:
    if not cluster.node_types:
        return math.inf if cluster.autoscales else 0
    return sum(_room([kind.resources], _in_catalogue(needs)) * kind.most for kind in cluster.node_types if kind.most)


def _in_catalogue(needs: Resources) -> Resources:
    """`ray up` fills in a type's CPUs and GPUs from the cloud's catalogue, but not always its accelerator's name."""
    return {name: amount for name, amount in needs.items() if not name.startswith("accelerator_type:")}


def _room(offers: Iterable[Resources], needs: Resources) -> float:
    return sum(_capacity(offer, needs) for offer in offers if offer.get("CPU"))


def _capacity(offer: Resources, needs: Resources) -> float:
    return min((math.floor(offer.get(name, 0) / amount + 1e-6) for name, amount in needs.items()), default=math.inf)


def _cores_each(offers: Sequence[Resources], capacities: Sequence[float], workers: int, most: float) -> float:
    """The largest equal share of cores with which all the workers fit. It may be a fraction of one."""
    shares = [
        offer["CPU"] / together
        for offer, capacity in zip(offers, capacities, strict=True)
        for together in range(1, int(min(capacity, workers)) + 1)
    ]
    share = min(sorted(shares, reverse=True)[workers - 1], most)
    return math.floor(share) or math.floor(share * 1000) / 1000
