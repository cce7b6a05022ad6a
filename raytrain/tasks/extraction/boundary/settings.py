"""The settings of a boundary model's heads: those that new heads get, and more room for texts with many mentions."""

import math
from collections.abc import Mapping
from typing import Any

PUBLISHED: Mapping[str, Any] = {
    "candidate_pool": "shared",
    "pool_boundary_top_k": 32,
    "pool_size": 192,
    "candidate_attention_layers": 0,
    "query_attention_layers": 0,
    "boundary_attention_layers": 2,
    "boundary_attention_window": 128,
    "enable_span_content": True,
    "relation_pair_cap": 64,
    "relation_argument_proposal_threshold": 0.2,
    "relation_biaffine_content": True,
    "directional_relation_states": True,
    # Only a pool for each query reads the rest.
    "start_top_k": 24,
    "end_top_k": 24,
    "ends_per_start": 12,
    "starts_per_end": 12,
    "candidate_budget": 192,
    "training_candidate_budget": 192,
    "enable_rotary_endpoints": True,
    "endpoint_difference_features": True,
    "query_conditioned_inside_weight": True,
}
"""Where the GLiNER2.5 checkpoints differ from gliner2's defaults."""
FOR_NEW_HEADS: Mapping[str, Any] = {
    **PUBLISHED,
    "loss_reduction": "sum",
    "minimum_hard_negatives": 10**6,
    "negative_query_ratio": 0.0,
    "soft_iou_aux_weight": 0.0,
    "consistency_loss_weight": 0.0,
    "enable_abstention": False,
    "enable_count_head": False,
}
"""Every candidate counts in a summed loss, so a score is a probability that one threshold suits."""
_CAPS = ("pool_boundary_top_k", "start_top_k", "end_top_k", "candidate_budget", "training_candidate_budget")
_RELATION_CAPS = ("relation_heads_per_type", "relation_tails_per_type", "relation_pair_cap")


def most_mentions(head: Mapping[str, Any]) -> int:
    return int(head["pool_boundary_top_k" if head["candidate_pool"] == "shared" else "start_top_k"])


def with_room_for(mentions: int, head: Mapping[str, Any]) -> dict[str, Any]:
    """No weight depends on the caps, so a checkpoint's may change too."""
    own = most_mentions(head)
    caps = {name: math.ceil(head[name] * mentions / own) for name in (*_CAPS, *_RELATION_CAPS, "max_gold_per_query")}
    # Any start may meet any end. Where the candidates attend to each other, that would cost too much.
    growth = (mentions / own) ** (1 if head["candidate_attention_layers"] else 2)
    return {**head, **caps, "pool_size": math.ceil(head["pool_size"] * growth)}
