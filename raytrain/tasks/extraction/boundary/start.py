"""The weights that new boundary heads start with."""

from typing import Any

_BOUNDARY_LOGIT, _PAIR_LOGIT = -3.0, -4.0
_WORD_GAIN, _QUERY_GAIN, _PAIR_GAIN, _TYPE_GAIN = 2.0, 3.0, 2.0, 4.0


def expect_few(mentions: Any, relations: Any, records: Any) -> None:
    """A boundary's score is the product of its vector and a query, so opposite biases in the two shift them all."""
    head = mentions.boundary_query_head
    size = (-_BOUNDARY_LOGIT / head.boundary_dim**0.5) ** 0.5
    for name, layer in head.named_children():
        if name.endswith("_projection"):
            layer.bias.fill_(-size if "query" in name else size)
            layer.weight.sub_(layer.weight.mean(0))  # Or the other side's bias would turn each state into a shift.
    relations.mlp[-1].bias.fill_(_PAIR_LOGIT)
    relations.mlp[0].weight[:, -1] = 0
    records.latent_seed_head.bias.fill_(_PAIR_LOGIT)


def amplify(mentions: Any, relations: Any, records: Any) -> None:
    """Lets the words and the queries through at their full size, and starts each residual block as the identity."""
    encoder, head, scorer = mentions.boundary_encoder, mentions.boundary_query_head, mentions.shared_pool_scorer
    for block in (*encoder.attention_blocks, *encoder.refinement_blocks):
        block.output_projection.weight.zero_()
        block.output_projection.bias.zero_()
    for layer in (head.start_boundary_projection, head.end_boundary_projection, head.inside_text_projection):
        layer.weight.mul_(_WORD_GAIN)
    queries = head.start_query_projection, head.end_query_projection, head.inside_query_projection
    for layer in (*queries, scorer.query_projection, records.field_proj):
        layer.weight.mul_(_QUERY_GAIN)
    for layer in (relations.mlp[0], relations.head_content_projection, relations.tail_content_projection):
        layer.weight.mul_(_PAIR_GAIN)
    size = relations.mlp[0].out_features
    for weight in (relations.mlp[0].weight[:, 4 * size :], relations.relation_content_gate.weight):
        weight.mul_(_TYPE_GAIN)
