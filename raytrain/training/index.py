"""The passages that a split's queries are searched for in. The ranks embed them together, and each holds them all."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import orjson
import torch
from torch import Tensor, nn

from raytrain.data.sources import CORPUS
from raytrain.data.store import Corpus, Ids, SplitReader
from raytrain.tasks.contract import Task
from raytrain.training.batches import ROWS_PER_RANK, sampler_for
from raytrain.training.world import World


def build_index(task: Task, corpus: Corpus, split: str, ids: Ids, model: nn.Module, world: World) -> object:
    """None unless the task searches. If `ids` are a share of the split, that share of `data.corpus` is taken too."""
    labels = corpus.splits[split].labels
    if not task.searches(labels):
        return None
    rows = list(_parsed(task, corpus, split, ids))
    size = corpus.splits[CORPUS].rows if CORPUS in corpus.splits else 0
    taken = size * len(ids) // corpus.splits[split].rows
    others = _parsed(task, corpus, CORPUS, np.arange(taken) * size // taken) if taken else ()
    passages, chunk = task.passages_of(chain(rows, others)), ROWS_PER_RANK * world.size
    parts = [
        _embedded(task, labels, passages[start : start + chunk], model, world)
        for start in range(0, len(passages), chunk)
    ]
    return task.index_of(rows, passages, torch.cat(parts)) if parts else None


def _parsed(task: Task, corpus: Corpus, split: str, ids: Ids) -> Iterator[object]:
    return (task.parse(orjson.loads(record)) for record in SplitReader(corpus, split).records(ids))


def _embedded(task: Task, labels: object, passages: Sequence[object], model: nn.Module, world: World) -> Tensor:
    collator, own = task.collator(labels, training=False), np.arange(len(passages))[world.rank :: world.size]
    lengths = np.array([collator.measure(passages[each]).tokens for each in own], np.int64)
    [passes] = sampler_for(task, World(world.device)).split(own, lengths)
    passes += [own[:0]] * (max(world.gather(len(passes))) - len(passes))  # Sharded ranks must all run equally often.
    batches = (collator.collate([passages[each] for each in ids] or passages[:1]) for ids in passes)
    found = [task.embed(model, batch.to(world.device))[: len(ids)] for ids, batch in zip(passes, batches, strict=True)]
    vectors = found[0].new_zeros(len(passages), found[0].shape[1])
    vectors[torch.from_numpy(np.concatenate(passes)).to(world.device)] = torch.cat(found)
    return world.sum(vectors)
