"""Self-attention within each of the packed rows. All tensors are [tokens, heads, head size]."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.models.dropout import dropout, runs_eagerly_on_cpu
from raytrain.models.packing import Packed

_SCORES_WORTH_A_TURN = 32_768
"""Roughly how many attention scores a CPU computes in the time that Python takes for one turn of a loop."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None = None
) -> Tensor:
    """`reach` is how far to each side a token may look."""
    kernel = attend_row_by_row if runs_eagerly_on_cpu(query) else attend_flat if _has_flash(query) else attend_on_grid
    return kernel(query, key, value, packed, dropout_rate, reach)


def _has_flash(query: Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 128
    return fits and query.is_cuda and _is_ampere_or_newer(query.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_ampere_or_newer(device: torch.device) -> bool:
    return _capability(device) >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


_capability = cache(torch.cuda.get_device_capability)


def attend_flat(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Any:
    """Flash attention on the packed tokens themselves. torch's public `varlen_attn` has no dropout."""
    longest = packed.grid.items.shape[1]
    rows = packed.bounds, packed.bounds, longest, longest
    window = {"window_size_left": reach, "window_size_right": reach}
    return torch.ops.aten._flash_attention_forward(query, key, value, *rows, dropout_rate, False, False, **window)[0]


def attend_on_grid(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Tensor:
    """One fused call for all rows, padded to one length."""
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
    """No padding, and each row's scores stay in the CPU's cache. Short rows share a turn, masked from each other."""
    scaled, grid = query * query.shape[-1] ** -0.5, packed.grid
    turns = _turns(packed.lengths, math.isqrt(_SCORES_WORTH_A_TURN // query.shape[1]))
    sizes = list(map(sum, turns))
    tensors = scaled, key, value, grid.cells // grid.items.shape[1]
    mixed = []
    for lengths, *parts, rows in zip(turns, *(each.split(sizes) for each in tensors), strict=True):
        own_query, own_key, own_value = (states.transpose(0, 1) for states in parts)
        scores = torch.bmm(own_query, own_key.transpose(1, 2))
        if len(lengths) > 1:
            scores = scores.masked_fill(rows[:, None] != rows, -torch.inf)
        if reach is not None and max(lengths) > reach + 1:
            scores = scores.masked_fill(~_near(scores.shape[-1], reach, scores), -torch.inf)
        mixed.append(torch.bmm(dropout(scores.softmax(-1), dropout_rate), own_value).transpose(0, 1))
    return torch.cat(mixed)


def _turns(lengths: list[int], most_tokens: int) -> list[list[int]]:
    turns = [lengths[:1]]
    for length in lengths[1:]:
        if sum(turns[-1]) + length > most_tokens:
            turns.append([])
        turns[-1].append(length)
    return turns


def _near(length: int, reach: int, like: Tensor) -> Tensor:
    positions = torch.arange(length, device=like.device)
    return (positions[:, None] - positions).abs() <= reach
