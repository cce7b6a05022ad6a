"""Choosing the spans that all queries of a row score: its pool.

The likeliest starts meet the likeliest ends. Of those spans, each query's best few go first, and the best overall fill
the pool up. Gold spans that are to be trained on go before all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from raytrain.tasks.extraction.gliner2_compat import MASKED, HeadSettings

_RESERVED, _GOLD = 5e3, 1e4


class Pool(NamedTuple):
    spans: Tensor
    """[rows, candidates, 2]"""
    filled: Tensor
    sizes: list[int]


@torch.no_grad()
def choose(starts: Tensor, ends: Tensor, fits: Tensor, gold: Tensor, injected: Tensor, settings: HeadSettings) -> Pool:
    """`starts` and `ends` are [rows, queries, boundaries], and `fits` says how well each start suits each end."""
    _, queries, width = starts.shape
    most = min(settings.pool_boundary_top_k, width)
    first, last = (each.amax(1).topk(most).indices.sort().values for each in (starts, ends))
    starts, ends = (
        each.gather(2, own[:, None].expand(-1, queries, -1)) for each, own in ((starts, first), (ends, last))
    )
    keys = (first[:, :, None] * width + last[:, None]).flatten(1)
    valid = ((first[:, :, None] < last[:, None]) & (ends.amax(1) > MASKED)[:, None]).flatten(1)
    fits = fits.flatten(1).gather(1, keys).masked_fill_(~valid, -torch.inf)
    priority = fits + (starts.amax(1)[:, :, None] + ends.amax(1)[:, None]).flatten(1)

    if quota := min(settings.min_pool_per_query, most**2):
        best = (starts[..., None] + ends[:, :, None]).flatten(2).add_(fits[:, None]).topk(quota)
        ranks = _RESERVED + torch.arange(quota, 0, -1, device=keys.device)
        reserved = torch.where(best.values > MASKED, ranks, -torch.inf)
        priority.scatter_reduce_(1, best.indices.flatten(1), reserved.flatten(1), "amax")

    gold_keys = torch.where(injected, gold[..., 0] * width + gold[..., 1], -1)
    priority.masked_fill_((keys[:, :, None] == gold_keys[:, None]).any(-1), -torch.inf)
    priority = torch.cat([torch.where(injected, _GOLD, -torch.inf), priority], 1)
    sizes = torch.minimum((priority > -torch.inf).sum(1), injected.sum(1).clamp(min=settings.pool_size))
    listed = sizes.tolist()
    order = priority.argsort(dim=1, descending=True, stable=True)[:, : max(1, *listed)]
    filled = torch.arange(order.shape[1], device=keys.device) < sizes[:, None]
    chosen = torch.cat([gold_keys, keys], 1).gather(1, order) * filled
    return Pool(torch.stack([chosen // width, chosen % width], -1), filled, listed)
