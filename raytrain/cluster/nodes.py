"""What a cluster has, what of that is free, and what an autoscaler could add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import yaml
from ray._private import state

from raytrain.cluster.session import EMBEDDED_LABEL

Resources = Mapping[str, float]


@dataclass(frozen=True)
class NodeType:
    resources: Resources
    most: int


@dataclass(frozen=True)
class Cluster:
    total: Mapping[str, Resources]
    """By node id, for the nodes that are alive and not about to leave."""
    free: Mapping[str, Resources]
    embedded: bool = False
    autoscales: bool = False
    node_types: Sequence[NodeType] = ()
    """Empty where the autoscaler does not say, as under KubeRay."""


def look_at_cluster() -> Cluster:
    leaving = draining_nodes()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]
    total = {node["NodeID"]: node["Resources"] for node in nodes}
    if all(EMBEDDED_LABEL in node.get("Labels", ()) for node in nodes):
        return Cluster(total, total, embedded=True)
    free, node_types = state.available_resources_per_node(), _node_types()
    # A launcher names the type of each node that it starts.
    worker: Any = ray._private.worker.global_worker
    launched = any(node.node_type_name for node in worker.gcs_client.get_all_node_info().values())
    return Cluster(total, {node: free.get(node, {}) for node in total}, False, launched or bool(node_types), node_types)


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def _node_types() -> list[NodeType]:
    """From the file that `ray up` leaves on the head, where a job's driver runs."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = (yaml.safe_load(path.read_bytes()) if path.exists() else None) or {}
    return [
        NodeType(kind.get("resources", {}), 1 if name == config.get("head_node_type") else kind.get("max_workers", 0))
        for name, kind in config.get("available_node_types", {}).items()
    ]
