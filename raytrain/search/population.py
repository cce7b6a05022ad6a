"""Population-based training: between generations, the weakest trials take over from the strongest.

Tune's own PBT keeps a second copy of every checkpoint, takes no searcher, and cannot be resumed from the ledger.
"""

from random import Random
from typing import Any

from raytrain.search.space import Space, bounds
from raytrain.search.state import Ledger
from raytrain.storage.files import copy
from raytrain.training.run import Run

_SHARE_REPLACED = 0.25
_FACTORS = (0.5, 0.8, 1.25, 2.0)


def next_generation(ledger: Ledger, space: Space, sweep: Run) -> list[tuple[int, int]]:
    """Returns who took over from whom. Until the ledger is written, this can be done again with the same result."""
    random = Random(f"{sweep.job.train.seed}/{ledger.generation}")
    ranking = ledger.ranking()
    count = max(int(len(ranking) * _SHARE_REPLACED), 1)
    strong = [trial for trial in ranking[:count] if trial.status != "failed"]
    weak = [trial for place, trial in enumerate(ranking[count:], count) if place >= len(ranking) - count or trial.error]
    taken = []
    for trial in (trial for trial in weak if strong and trial.status != "finished"):
        donor = random.choice(strong)
        source, target = (sweep.folder.trial(each.number) for each in (donor, trial))
        copy(source.checkpoints, target.checkpoints)
        copy(source.metrics, target.metrics)
        train = sweep.job.replace(donor.values).train
        current: Any = train.rate_changes[-1] if train.rate_changes else train
        rates = {"encoder_lr": current.encoder_lr, "head_lr": current.head_lr}
        for key, dimension in space.dimensions.items():
            (low, high), name = bounds(dimension) or [], key.removeprefix("train.")
            rates[name] = min(max(rates[name] * random.choice(_FACTORS), low), high)
        changes = [*(change.model_dump() for change in train.rate_changes), {"step": donor.curve[-1].step + 1, **rates}]
        trial.values = donor.values | {"train.rate_changes": changes}
        trial.status, trial.error, trial.curve = "running", None, list(donor.curve)
        taken.append((trial.number, donor.number))
    ledger.generation += 1
    return taken
