"""DeBERTa-v3 over packed tokens. Its attention adds two terms to each score, by the distance between the tokens.

Hugging Face scores each token against all position buckets and gathers. Here it is scored against the distances
that occur, in order, so that the wanted scores lie on a slant and a view finds them.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from raytrain.models.dropout import dropout, runs_eagerly_on_cpu
from raytrain.models.layers import BertLayer
from raytrain.models.packing import Packed


def is_deberta_v3(config: Any) -> bool:
    return (
        getattr(config, "relative_attention", False)
        and getattr(config, "share_att_key", False)
        and getattr(config, "position_buckets", -1) > 0
        and set(config.pos_att_type or ()) == {"c2p", "p2c"}
        and not getattr(config, "conv_kernel_size", 0)
    )


class Distances(NamedTuple):
    """For rows of at most L tokens."""

    embeddings: Tensor
    """Those of the buckets that such rows reach."""
    of_keys: Tensor
    """[2L]: the embedding for a key that stands -L, ..., L - 1 tokens after its query."""
    of_queries: Tensor
    """The same for a query that stands so far after its key."""


def distances(stack: Any, longest: int) -> Distances:
    embeddings = stack.get_rel_embedding()
    reached, buckets = _buckets(longest, stack.position_buckets, stack.max_relative_positions, embeddings.device)
    return Distances(embeddings[reached], *buckets)


@cache  # Never emptied, since a CUDA graph may point at an entry.
def _buckets(longest: int, span: int, max_position: int, device: torch.device) -> tuple[slice, Tensor]:
    steps = torch.arange(-longest, longest)
    buckets = make_log_bucket_position(torch.stack([-steps, steps]), span, max_position).long()
    buckets = (buckets + span).clamp(0, 2 * span - 1)
    first = int(buckets.min())
    return slice(first, int(buckets.max()) + 1), (buckets - first).to(device, non_blocking=True)


class DebertaLayer(BertLayer):
    def _mix(self, states: Tensor, packed: Packed, *context: Any) -> Tensor:
        embeddings, of_keys, of_queries = context
        inner, tokens = self.attention.self, states.shape[0]
        # The tokens and the distances share two projections, so one call serves both.
        both = torch.cat([states, inner.pos_dropout(embeddings).to(states.dtype)])
        sizes = [tokens, embeddings.shape[0]]
        queries = inner.query_proj(both).unflatten(-1, (self.heads, -1))
        query, position_queries = (queries * (3 * queries.shape[-1]) ** -0.5).split(sizes)
        key, position_keys = inner.key_proj(both).unflatten(-1, (self.heads, -1)).split(sizes)
        value = inner.value_proj(states).unflatten(-1, (self.heads, -1))
        positions = (
            position_keys.index_select(0, of_keys).permute(1, 2, 0),
            position_queries.index_select(0, of_queries).permute(1, 2, 0),
        )
        kernel = attend_row_by_row if runs_eagerly_on_cpu(states) else attend_on_grid
        return kernel(query, key, value, positions, packed, inner.dropout.p if self.training else 0.0).flatten(1)


def attend_on_grid(
    query: Tensor, key: Tensor, value: Tensor, positions: tuple[Tensor, Tensor], packed: Packed, dropout_rate: float
) -> Tensor:
    """`positions` are the distances' keys and queries, as [heads, head size, 2L]."""
    grid = packed.grid
    query, key, value = (grid.pad(states) for states in (query, key, value))
    by_query, by_key = (
        _slant(torch.bmm(states.flatten(0, 1).transpose(0, 1), table).unflatten(1, grid.items.shape)).transpose(0, 1)
        for states, table in zip((query, key), positions, strict=True)
    )
    bias = torch.where(grid.filled[:, None, None, :], by_query + by_key.mT, -torch.inf).contiguous()
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate, scale=1.0)
    return grid.unpad(mixed.transpose(1, 2))


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, positions: tuple[Tensor, Tensor], packed: Packed, dropout_rate: float
) -> Tensor:
    middle = positions[0].shape[-1] // 2
    mixed = []
    for length, *row in zip(packed.lengths, *(each.split(packed.lengths) for each in (query, key, value)), strict=True):
        row_query, row_key, row_value = (states.transpose(0, 1) for states in row)
        position_keys, position_queries = (table[..., middle - length : middle + length] for table in positions)
        bias = _slant(torch.bmm(row_query, position_keys)) + _slant(torch.bmm(row_key, position_queries)).mT
        scores = torch.baddbmm(bias, row_query, row_key.mT)
        mixed.append(torch.bmm(dropout(scores.softmax(-1), dropout_rate), row_value).transpose(0, 1))
    return torch.cat(mixed)


def _slant(scores: Tensor) -> Any:
    """From [..., L, 2L] to [..., L, L], where `result[i, j]` is `scores[i, j - i + L]`."""
    length = scores.shape[-2]
    return scores.flatten(-2)[..., length:].unflatten(-1, (length, 2 * length - 1))[..., :length]
