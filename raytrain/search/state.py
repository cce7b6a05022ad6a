"""All that is known of a sweep's trials. It is stored at every change, and a killed sweep goes on from it."""

from typing import Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from raytrain.results import Progress, TrialStatus, TrialSummary
from raytrain.storage.run_folder import RunFolder, read_record, write_record


class Point(BaseModel):
    """A trial's result at a rung, or at its end."""

    model_config = ConfigDict(serialize_by_alias=True)

    step: int
    share: float
    """Of the trial's steps."""
    score: float
    """The selection metric: at the last step, the best one of the trial."""
    objective: float = Field(validation_alias=AliasChoices("objective", "merit"), serialization_alias="merit")
    """What trials at the same share are ranked by. Higher is better."""
    loss: float | None = None
    cooling: int = 0
    """The further steps, at falling rates, after which a copy was scored."""
    metrics: dict[str, float] = {}


class Trial(BaseModel):
    number: int
    values: dict[str, object]
    status: TrialStatus = "running"
    curve: list[Point] = []
    error: str | None = None
    confirms: int | None = None
    """The trial that this one repeats on another seed."""
    start_seconds: float | None = None
    """From its being handed out to its first step."""
    progress: Progress | None = None
    """The last state of a trial that has finished."""
    repeated_steps: int = 0
    """Those trained again, since it was called back after its checkpoint had been deleted."""
    max_tokens: int | None = None
    """The smaller `train.max_tokens` that it goes on with, if it has run out of memory."""

    @property
    def standing(self) -> tuple[float, float]:
        return (self.curve[-1].share, self.curve[-1].objective) if self.curve and self.status != "failed" else (-1, 0)

    def point_at(self, share: float) -> Point | None:
        return next((point for point in self.curve if point.share == share), None)

    def summary(self) -> TrialSummary:
        return TrialSummary(
            number=self.number,
            values=self.values,
            status=self.status,
            error=self.error,
            confirms=self.confirms,
            start_seconds=self.start_seconds,
            steps=self.curve[-1].step if self.curve else 0,
            score=self.curve[-1].score if self.curve else None,
            curve=[point.model_dump(exclude={"objective", "loss", "cooling", "metrics"}) for point in self.curve],
        )


class SweepState(BaseModel):
    """`sweep.json`"""

    trials: list[Trial] = []
    seconds: float = 0
    generation: int = 0
    """Under PBT, how often the weak have been replaced."""
    corners_first: bool = False
    """Whether the corners of the space are tried before any draw. Off in a state that does not have the field."""
    default_rates: dict[str, float] = {}
    """Those of the release that began the sweep, since the search `rates` goes by them."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return read_record(folder.sweep, cls) if folder.sweep.exists() else cls(corners_first=True)

    def write(self, folder: RunFolder) -> None:
        write_record(folder.sweep, self.model_dump())

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.confirms]

    def ranking(self) -> list[Trial]:
        """Best first: those that got further, then those that scored higher. Ties go to the earlier."""
        return sorted(self.searched, key=lambda trial: trial.standing, reverse=True)

    def leader(self) -> Trial | None:
        return next((trial for trial in self.ranking() if trial.curve and trial.status != "failed"), None)

    def add(self, values: dict[str, object], confirms: int | None = None) -> Trial:
        self.trials.append(Trial(number=len(self.trials) + 1, values=values, confirms=confirms))
        return self.trials[-1]
