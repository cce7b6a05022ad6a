"""The failures that are reported as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The job or its data is at fault. The command exits with status 2."""


class TrainingError(Exception):
    """Training cannot go on, for a known reason. The command exits with status 1."""


class RowError(Exception):
    """One row is at fault. Whoever catches it adds the file and line."""


class RowLeftOut(RowError):
    """The row is meant not to be used. It is counted and listed like a bad one, but stops nothing."""


class LabelNotInText(RowError):
    """The row is bad, and its label counts among those that cannot be learnt."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    return f"did you mean '{get_close_matches(name, list(valid), n=1, cutoff=0)[0]}'?"
