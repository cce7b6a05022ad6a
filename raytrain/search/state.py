"""All that is known of a sweep's trials. It is stored at every change, and a killed sweep goes on from it."""

from typing import Any, Literal

from pydantic import BaseModel

from raytrain.storage.files import read_json, write_json
from raytrain.storage.run_folder import FORMAT, RunFolder, check_format
from raytrain.training.checkpoint import Progress


class Point(BaseModel):
    """A trial's standing at a step where it was judged."""

    step: int
    share: float
    score: float
    """The selection metric: at the last step, the best one of the trial."""
    merit: float
    """What trials at the same share are ranked by. Higher is better."""


class Trial(BaseModel):
    number: int
    values: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    curve: list[Point] = []
    error: str | None = None
    confirms: int | None = None
    """The trial that this one repeats on another seed."""
    start_seconds: float | None = None
    """From its being handed out to its first step."""
    progress: Progress | None = None
    """The last state of a trial that has finished."""

    @property
    def standing(self) -> tuple[float, float]:
        return (self.curve[-1].share, self.curve[-1].merit) if self.curve and self.status != "failed" else (-1, 0)

    def summary(self) -> dict[str, Any]:
        last = self.curve[-1] if self.curve else None
        figures = {"steps": last.step if last else 0, "score": last and last.score}
        return {
            **self.model_dump(exclude={"progress", "curve"}),
            **figures,
            "curve": [point.model_dump(exclude={"merit"}) for point in self.curve],
        }


class Ledger(BaseModel):
    trials: list[Trial] = []
    seconds: float = 0
    generation: int = 0
    """Under PBT, how often the weak have been replaced."""

    @classmethod
    def read(cls, folder: RunFolder) -> "Ledger":
        if not folder.ledger.exists():
            return cls()
        stored = read_json(folder.ledger)
        check_format(stored, folder.ledger)
        return cls.model_validate(stored)

    def write(self, folder: RunFolder) -> None:
        write_json(folder.ledger, {"format": FORMAT, **self.model_dump()})

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.confirms]

    def ranking(self) -> list[Trial]:
        """Best first: those that got further, then those that scored higher. Ties go to the earlier."""
        return sorted(self.searched, key=lambda trial: trial.standing, reverse=True)

    def add(self, values: dict[str, Any], confirms: int | None = None) -> Trial:
        self.trials.append(Trial(number=len(self.trials) + 1, values=values, confirms=confirms))
        return self.trials[-1]
