"""How long a run lets its rows be if the job does not say: as long as they are, up to what the model takes."""

USUAL_LENGTH = 512
"""The least, so that a model trained on short texts still reads longer ones."""
WITHOUT_POSITIONS = 2048
"""The most for a model with no limit of its own, such as T5, since its attention takes the square in memory."""


def first_length(positions: int | None) -> dict[str, int]:
    """For `Task.chosen_values`."""
    return {"model.max_length": min(USUAL_LENGTH, longest(positions))}


def length_for(tokens: int, positions: int | None) -> dict[str, int]:
    """For `Measure.needs`."""
    return {"model.max_length": min(rounded_up(tokens), longest(positions))}


def longest(positions: int | None) -> int:
    return positions or WITHOUT_POSITIONS


def rounded_up(tokens: int) -> int:
    """To a power of two, which leaves room for texts a little longer than those at hand."""
    return 1 << (tokens - 1).bit_length()
