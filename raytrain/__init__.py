"""Fine-tune text models on Ray.

The names in `__all__`, and those of `raytrain.job` and `raytrain.tasks`, are the public interface. Modules whose
names begin with an underscore may change in any release.
"""

from typing import Any

from raytrain._errors import TrainingError, UserError
from raytrain.job import Job

__all__ = ["Job", "TrainingError", "UserError", "check", "train", "tune"]


def train(job: Job) -> dict[str, Any]:
    """Train, select the best checkpoint, export it and test it. Returns what `result.json` holds."""
    # Ray and torch take seconds to import, which `import raytrain` should not.
    from raytrain.cluster._train import run_training

    return run_training(job)


def tune(job: Job) -> dict[str, Any]:
    """Search `job.tune.space`, then export and test the winner. Returns what `result.json` holds."""
    from raytrain.cluster._sweep import run_sweep

    return run_sweep(job)


def check(job: Job) -> dict[str, Any]:
    """Validate the job and its data, and train nothing. Returns the findings of each split, and the plan."""
    from raytrain.cluster._check import run_check

    return run_check(job)
