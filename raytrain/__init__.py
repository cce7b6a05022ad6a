"""Fine-tune text models on Ray.

    import raytrain

    result = raytrain.train(raytrain.Job.load("job.yaml"))
    rows = raytrain.predict(result["model"], [{"text": "Ada Lovelace lived in London."}])

Public are the names in `__all__` here, and in `raytrain.job`, `raytrain.events` and `raytrain.tasks`. All else may
change in any release.
"""

from raytrain.api import check, compare, evaluate, export, load, predict, report, serve_app, train, tune
from raytrain.errors import TrainingError, UserError
from raytrain.job import Job

__all__ = [
    "Job",
    "TrainingError",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "serve_app",
    "train",
    "tune",
]
