"""All that is known of a sweep's trials. It is stored at every change, and a killed sweep goes on from it."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from raytrain.results import Pace, Progress, TrialStatus, TrialSummary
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


class Survey(BaseModel):
    """What a few steps tell of a starting model, beside its pace."""

    frozen: Point | None
    """The score of a head that was fitted on the frozen encoder, if the task fits one and there was time."""
    milliseconds: float
    megabytes: float


class Trial(BaseModel):
    number: int
    values: dict[str, object]
    derived: dict[str, object] = {}
    """The job keys that follow from `values`, and are not searched."""
    role: Literal["survey", "final"] | None = None
    """A survey only measures a model. A final trial trains the winner on all folds. Neither has a curve."""
    status: TrialStatus = "running"
    curve: list[Point] = []
    error: str | None = None
    confirms: int | None = None
    """The trial that this one repeats on another seed or fold."""
    start_seconds: float | None = None
    """From its being handed out to its first step."""
    progress: Progress | None = None
    """The last state of a trial that has finished."""
    repeated_steps: int = 0
    """Those trained again, since it was called back after its checkpoint had been deleted."""
    max_tokens: int | None = None
    """The smaller `train.max_tokens` that it goes on with, if it has run out of memory."""
    pace: Pace | None = None
    survey: Survey | None = None
    cut_short: bool = False

    @property
    def settings(self) -> dict[str, object]:
        return self.derived | self.values

    @property
    def standing(self) -> tuple[float, float]:
        return (self.curve[-1].share, self.curve[-1].objective) if self.curve and self.status != "failed" else (-1, 0)

    def point_at(self, share: float) -> Point | None:
        return next((point for point in self.curve if point.share == share), None)

    def summary(self) -> TrialSummary:
        return TrialSummary(
            number=self.number,
            values=self.values,
            derived=self.derived,
            role=self.role,
            cut_short=self.cut_short,
            status=self.status,
            error=self.error,
            confirms=self.confirms,
            start_seconds=self.start_seconds,
            steps=self.curve[-1].step if self.curve else self.progress.step if self.progress else 0,
            score=self.curve[-1].score if self.curve else None,
            curve=[point.model_dump(exclude={"objective", "loss", "cooling", "metrics"}) for point in self.curve],
        )


class Variant(BaseModel):
    """A model, a fold or another value that has a corpus of its own."""

    values: dict[str, object]
    chosen: dict[str, object]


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
    has_deadline: bool = False
    """In a state without this field, `tune.minutes` only keeps new trials from starting."""
    race: dict[str, int] | None = None
    """Under the search `timed`, the steps that each model gets for its first trial."""
    variants: list[Variant] | None = None
    """What each variant chose for the job's `auto` keys. In a state without this field, all take the sweep's values."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if folder.sweep.exists():
            return read_record(folder.sweep, cls)
        return cls(corners_first=True, has_deadline=True, variants=[])

    def write(self, folder: RunFolder) -> None:
        write_record(folder.sweep, self.model_dump())

    @property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials if not (trial.confirms or trial.role)]

    @property
    def surveys(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.role == "survey"]

    @property
    def finished(self) -> list[Trial]:
        """The searched trials that have a model, best first."""
        return [trial for trial in self.ranking() if trial.status == "finished"]

    def settings_of(self, trial: Trial) -> dict[str, object]:
        """All in which the trial's job may differ from the sweep's."""
        keys = {key for each in self.variants or () for key in each.values}
        own = {key: value for key, value in trial.settings.items() if key in keys}
        return next((each.chosen for each in self.variants or () if each.values == own), {}) | trial.settings

    def ranking(self) -> list[Trial]:
        """Best first: those that got further, then those that scored higher. Ties go to the earlier."""
        return sorted(self.searched, key=lambda trial: trial.standing, reverse=True)

    def leader(self) -> Trial | None:
        return next((trial for trial in self.ranking() if trial.curve and trial.status != "failed"), None)

    def add(self, values: dict[str, object], confirms: int | None = None, **more: Any) -> Trial:
        self.trials.append(Trial(number=len(self.trials) + 1, values=values, confirms=confirms, **more))
        return self.trials[-1]
