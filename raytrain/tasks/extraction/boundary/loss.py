"""gliner2's loss terms for mentions. Each is a row's sum over that row's count, so it does not depend on other rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.tasks.extraction.boundary.collate import Gold, Layout
from raytrain.tasks.extraction.boundary.mentions import Candidates, Marginals, Mentions
from raytrain.tasks.extraction.gliner2_compat import MASKED, HeadSettings

_INSIDE_WEIGHT = 0.5
# gliner2's trainer adds the gold spans to the candidates: always at first, and ever less often after that.
_ALL_GOLD_UNTIL, _LAST_GOLD_SHARE = 0.15, 0.25
_WARMUP_SHARE = 0.1
binary_loss = partial(functional.binary_cross_entropy_with_logits, reduction="none")


class Schedule(NamedTuple):
    """The defaults are those of evaluation, so that the losses of two steps compare."""

    gold_share: float = 0.0
    consistency: float = 1.0
    overlap: float = 0.0

    @classmethod
    def after(cls, done: int, steps: int, settings: HeadSettings, *, scaled: bool) -> "Schedule":
        """A checkpoint's schedules suit its own long training. If `scaled`, they end within this run."""
        warmup, anneal = settings.consistency_warmup_steps, settings.soft_iou_anneal_steps
        if scaled:
            warmup, anneal = min(warmup, _WARMUP_SHARE * steps), min(anneal, steps)
        faded = max(min(done / steps, 1) - _ALL_GOLD_UNTIL, 0) / (1 - _ALL_GOLD_UNTIL)
        return cls(
            1 - faded * (1 - _LAST_GOLD_SHARE),
            min(done / warmup, 1.0) if warmup else 1.0,
            max(1 - done / anneal, 0.0) if anneal else 0.0,
        )


def mention_losses(
    found: Mentions, gold: Gold, layout: Layout, settings: HeadSettings, schedule: Schedule, *, training: bool
) -> dict[str, Tensor]:
    """Returns each term that has a weight, weighted and summed over the rows."""
    marginals, candidates, asked = found.marginals, found.candidates, layout.queries.filled
    boundaries, words = (each > MASKED for each in (marginals.starts, marginals.inside))
    reduced = partial(_reduced, settings.loss_reduction)
    same = (candidates.spans[..., None, :] == gold.spans[:, None, None]).all(-1)
    right = (same & gold.of_queries[:, :, None]).any(-1) & candidates.filled
    counted = _hardest(candidates, right, settings)
    if training and settings.negative_query_ratio and settings.loss_reduction != "global":
        counted = counted & _sampled_queries(right.any(-1), asked, gold.query_draws, settings)[..., None]
    starts, ends, inside = gold.marginals.float()
    counts = gold.of_queries.sum(-1).float()

    def of_queries(loss: Callable[..., Tensor], values: Tensor | None, targets: Tensor) -> Tensor | None:
        return None if values is None else _mean(loss(values, targets), asked)

    terms: dict[str, tuple[float, Callable[[], Tensor | None]]] = {
        "start": (1, lambda: reduced(_boundary_loss(marginals.starts, starts, settings), boundaries)),
        "end": (1, lambda: reduced(_boundary_loss(marginals.ends, ends, settings), boundaries)),
        "inside": (_INSIDE_WEIGHT, lambda: reduced(_weighted(marginals.inside, inside, settings), words)),
        "pair": (1, lambda: reduced(binary_loss(candidates.logits, right.float()), counted)),
        "soft_iou": (
            settings.soft_iou_aux_weight * schedule.overlap,
            lambda: reduced(binary_loss(candidates.logits, _overlaps(candidates.spans, gold)), counted),
        ),
        "rerank_listwise": (settings.rerank_listwise_weight, lambda: _listwise(candidates.logits, right, candidates)),
        "proposal": (settings.proposal_loss_weight, lambda: _listwise(candidates.proposal_logits, right, candidates)),
        "consistency": (
            settings.consistency_loss_weight * schedule.consistency,
            lambda: _inconsistency(candidates, marginals),
        ),
        "abstention": (
            settings.abstention_loss_weight,
            lambda: of_queries(binary_loss, found.absence_logits, (counts == 0).float()),
        ),
        "count": (
            settings.count_loss_weight,
            lambda: of_queries(partial(functional.poisson_nll_loss, reduction="none"), found.log_counts, counts),
        ),
    }
    return {name: weight * value for name, (weight, term) in terms.items() if weight and (value := term()) is not None}


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    """Sums the means of the rows."""
    return (torch.where(counted, values, 0).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)).sum()


def _reduced(reduction: str, values: Tensor, counted: Tensor) -> Tensor:
    if reduction == "global":
        return _mean(values, counted)
    sums = torch.where(counted, values, 0).sum(-1)
    return sums.sum() if reduction == "sum" else _mean(sums / counted.sum(-1).clamp(min=1), counted.any(-1))


def _weighted(logits: Tensor, targets: Tensor, settings: HeadSettings) -> Tensor:
    return binary_loss(logits, targets, targets + (1 - targets) * settings.boundary_negative_weight)


def _boundary_loss(logits: Tensor, targets: Tensor, settings: HeadSettings) -> Tensor:
    if settings.boundary_marginal_loss == "bce":
        return _weighted(logits, targets, settings)
    chance = logits.masked_fill(logits == MASKED, 0).sigmoid()
    if_right = chance.clamp(min=1e-8).log() * (1 - chance) ** settings.boundary_focal_gamma_positive
    if_wrong = (1 - chance + settings.boundary_focal_clip).clamp(1e-8, 1).log()
    if_wrong = if_wrong * chance**settings.boundary_focal_gamma_negative * settings.boundary_negative_weight
    return torch.where(targets > 0, if_right, if_wrong).neg()


@torch.no_grad()
def _hardest(candidates: Candidates, right: Tensor, settings: HeadSettings) -> Tensor:
    """Marks each query's right candidates, and its likeliest wrong ones."""
    width, rights = right.shape[-1], right.sum(-1, keepdim=True)
    if settings.minimum_hard_negatives >= width:
        return candidates.filled
    wanted = (settings.hard_negatives_per_positive * rights).clamp(settings.minimum_hard_negatives, width)
    if settings.hard_negative_keep_all_when_absent:
        wanted = wanted.masked_fill(rights == 0, width)
    order = candidates.logits.masked_fill(right, MASKED).argsort(dim=-1, descending=True, stable=True)
    hard = torch.zeros_like(right).scatter_(2, order, torch.arange(width, device=order.device) < wanted)
    return (hard | right) & candidates.filled


def _sampled_queries(answered: Tensor, asked: Tensor, draws: Tensor, settings: HeadSettings) -> Tensor:
    wanted = (answered.sum(1, keepdim=True) * settings.negative_query_ratio).ceil()
    ranks = draws.masked_fill(answered | ~asked, -1).argsort(dim=1, descending=True).argsort(dim=1)
    return answered.logical_or(ranks < wanted.clamp(1, settings.max_negative_queries_per_batch))


def _overlaps(spans: Tensor, gold: Gold) -> Tensor:
    """Gives each candidate's highest intersection over union with a gold span of the query."""
    (first, last), (gold_first, gold_last) = spans[..., None, :].unbind(-1), gold.spans[:, None, None].unbind(-1)
    shared = (torch.minimum(last, gold_last) - torch.maximum(first, gold_first)).clamp(min=0)
    shares = shared / (last - first + gold_last - gold_first - shared).clamp(min=1)
    return (shares * gold.of_queries[:, :, None]).amax(-1)


def _listwise(logits: Tensor, right: Tensor, candidates: Candidates) -> Tensor:
    of_all, of_right = (torch.where(each, logits, MASKED).logsumexp(-1) for each in (candidates.filled, right))
    return _mean(of_all - of_right, right.any(-1))


def _inconsistency(candidates: Candidates, marginals: Marginals) -> Tensor:
    """A boundary should be as likely a start as it is that some candidate from there is right, and so for ends."""
    none_right = (-candidates.logits.sigmoid().clamp(max=1 - 1e-6)).log1p()
    losses = []
    for logits, places in zip(marginals, candidates.spans.unbind(-1), strict=False):
        index, zeros = places.expand_as(none_right), torch.zeros_like(logits)
        reached = zeros.scatter_add(2, index, candidates.filled.float()) > 0
        losses.append(_mean((1 - zeros.scatter_add(2, index, none_right).exp() - logits.sigmoid()) ** 2, reached))
    return torch.stack(losses).mean()
