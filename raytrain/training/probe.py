"""Fitting a new head on the frozen encoder's states, so that training starts from a head that already works."""

from collections.abc import Mapping

import numpy as np
import torch
from safetensors.torch import load, save_file
from torch import Tensor

from raytrain.data.cache import digest_of
from raytrain.storage.files import atomic
from raytrain.training.batches import SplitCollator
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_starting
from raytrain.training.world import World


def fitted_head(run: Run, world: World) -> Mapping[str, Tensor]:
    """The weights that `Task.fit_head` gives, the same on every rank. A sweep fits them once for all its trials."""
    if not (rows := min(run.task.rows_to_fit_head(run.labels), run.corpus.splits["train"].rows)):
        return {}
    job = run.job
    recipe = [run.corpus.folder.name, job.train.seed, job.model_dump(exclude={"train", "scaling", "tune"})]
    file = run.sweep.heads / f"{digest_of(recipe)}.safetensors" if run.sweep else None
    if file and world.gather(world.leads and file.exists())[0]:
        return load(file.read_bytes())
    head = world.gather(_fit(run, world, rows))[0]
    if file and world.leads:
        with atomic(file) as draft:
            save_file(head, draft)
    return head


@torch.no_grad()
def _fit(run: Run, world: World, rows: int) -> dict[str, Tensor]:
    task, model = run.task, load_starting(run, world)
    drawn = np.random.default_rng(run.job.train.seed).choice(run.corpus.splits["train"].rows, rows, replace=False)
    own: dict[int, object] = {}
    for ids, batch in SplitCollator(run, "train", world).collate_share(np.sort(drawn)):
        states = task.frozen_states(model, batch.to(world.device))
        own.update(zip(ids.tolist(), states, strict=True) if batch.rows else ())
    collator = task.collator(run.labels, training=False)
    extra = [task.frozen_states(model, collator.collate(each).to(world.device)) for each in task.extra_rows(run.labels)]
    del model
    merged = {row: each for part in world.gather(own) for row, each in part.items()}
    states = [*(merged[row] for row in sorted(merged)), *(each for part in extra for each in part)]
    return task.fit_head(states, run.labels) if world.leads else {}
