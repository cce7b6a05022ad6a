"""Self-attention within each of the packed rows. All tensors are [tokens, heads, head size]."""

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.tasks.encoders._dropout import dropout, runs_eagerly_on_cpu
from raytrain.tasks.encoders._packing import Packed


def attend(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None = None
) -> Tensor:
    """`reach` is how far to each side a token may look."""
    kernel = attend_row_by_row if runs_eagerly_on_cpu(query) else attend_on_grid
    return kernel(query, key, value, packed, dropout_rate, reach)


def attend_on_grid(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Tensor:
    """One fused call for all rows, which is what a GPU wants."""
    grid = packed.grid
    visible = grid.filled[:, None, None, :]
    if reach is not None:
        # Padding looks everywhere, since a cell with nothing in sight may yield NaN.
        visible = visible & (_near(visible.shape[-1], reach, query) | ~grid.filled[:, None, :, None])
    query, key, value = (grid.pad(states).transpose(1, 2) for states in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, visible, dropout_rate)
    return grid.unpad(mixed.transpose(1, 2))


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Tensor:
    """No padding and no mask, and each row's scores stay in the CPU's cache."""
    scaled = query * query.shape[-1] ** -0.5
    mixed = []
    for row in zip(*(states.split(packed.lengths) for states in (scaled, key, value)), strict=True):
        row_query, row_key, row_value = (states.transpose(0, 1) for states in row)
        scores = torch.bmm(row_query, row_key.transpose(1, 2))
        if reach is not None and scores.shape[-1] > reach + 1:
            scores = scores.masked_fill(~_near(scores.shape[-1], reach, scores), -torch.inf)
        mixed.append(torch.bmm(dropout(scores.softmax(-1), dropout_rate), row_value).transpose(0, 1))
    return torch.cat(mixed)


def _near(length: int, reach: int, like: Tensor) -> Tensor:
    positions = torch.arange(length, device=like.device)
    return (positions[:, None] - positions).abs() <= reach
