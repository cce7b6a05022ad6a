"""Fine-tune text models on Ray.

The names in `__all__`, and those of `raytrain.job` and `raytrain.tasks`, are the public interface. Modules whose
names begin with an underscore may change in any release.
"""

from raytrain.api import check, evaluate, predict, report, train, tune
from raytrain.errors import TrainingError, UserError
from raytrain.job import Job

__all__ = ["Job", "TrainingError", "UserError", "check", "evaluate", "predict", "report", "train", "tune"]
