"""One trial of a sweep, in an actor that goes on to the next."""

import math
from typing import Any

import ray.tune
import torch

from raytrain.training._batches import feed_in_process
from raytrain.training._loop import Trainer
from raytrain.training._run import Run
from raytrain.training._search import first_rung, rung_steps, trial_run
from raytrain.training._world import World

_TIE_BREAK = 1e-7


def lone_world(run: Run, threads: int) -> World:
    world = World(torch.device("cuda", 0) if run.on_gpu else torch.device("cpu"))
    world.settle(threads)
    return world


class TrialActor(ray.tune.Trainable):
    def setup(self, config: dict[str, Any], sweep: Run, threads: int) -> None:  # type: ignore[override]
        self._sweep = sweep
        self._world = lone_world(sweep, threads)
        self._begin(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stages.close()
        self._begin(new_config)
        return True

    def _begin(self, config: dict[str, Any]) -> None:
        self._run = trial_run(self._sweep, config["number"], config["values"])
        self._rungs = rung_steps(self._run, first_rung(self._sweep))
        self._trainer = Trainer(self._run, self._world, report=lambda line: None)
        self._stages = self._trainer.fit_in_stages(feed_in_process(self._run, rank=0), self._rungs)

    def step(self) -> dict[str, Any]:
        """Train up to the next rung."""
        progress = self._trainer.progress
        at_rung = next(self._stages, None)
        metrics = at_rung or (progress.best and progress.best["validation"])
        assert metrics is not None, "a sweep has validation data, and the last step is evaluated"
        return {
            "share": self._rungs[progress.step] if at_rung else 1.0,
            "steps": progress.step,
            "score": metrics[self._run.selection_metric()],
            # The loss breaks ties: at the first rung, fresh heads often all score 0, and none would stop.
            "merit": self._run.merit(metrics) - _TIE_BREAK * math.log1p(metrics["loss"]),
            "done": not at_rung,
        }

    def cleanup(self) -> None:
        self._stages.close()
