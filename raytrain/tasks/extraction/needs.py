"""The width and the windows at which an extraction row loses no label."""

import math
from collections import Counter
from collections.abc import Iterator

from raytrain.tasks.extraction.gliner2_compat import Source
from raytrain.tasks.extraction.windows import Document, Example
from raytrain.tasks.lengths import length_for
from raytrain.tasks.spans.rows import Instance, Question

WIDEST = 128
"""Every span up to the width is scored in every row, so one stray label of a page's length must not set it."""


def needs_of(document: Document, max_length: int, source: Source) -> Counter[str]:
    whole, needs = document.whole, Counter[str]()
    width = max((each for each in _widths(whole) if each <= WIDEST), default=0)
    if width > source.own_limits.words:
        needs["extraction.max_width"] = width
    # A mention is taken from the window in whose half of an overlap it starts, so it must end there too.
    needs["extraction.window_overlap"] = 2 * width
    if whole.truncated:
        extents = [_extent(whole, each, instance) for each in whole.questions for instance in _joint(each)]
        overlap = needs["extraction.window_overlap"] = max([2 * width, *extents])
        words, prompt = len(whole.words.tokens), whole.prompt.word_positions[len(whole.choice_words)]
        # A window holds twice its overlap, and no less text than prompt.
        wanted = prompt + max(math.ceil((max_length - prompt) * 2 * overlap / words), prompt)
        needs |= Counter(length_for(wanted, source.positions) if wanted > max_length else {})
    return +needs


def _widths(example: Example) -> Iterator[int]:
    for question, (_, _, field, mention) in example.mentions():
        yield from (last - first + 1 for first, last in example.spans(question, field, mention)[:1])


def _joint(question: Question) -> list[Instance]:
    """Lists the instances whose parts must lie in one window."""
    return question.instances if question.kind in ("relation", "structure") else []


def _extent(example: Example, question: Question, instance: Instance) -> int:
    """Counts the fewest words in a row that hold each of the instance's mentions once."""
    mentions = [(field, each) for field, own in instance.items() if field not in question.choices for each in own]
    places = sorted(
        (last, first, number)
        for number, mention in enumerate(mentions)
        for first, last in example.spans(question, *mention)
    )
    found, latest, extents = len({number for *_, number in places}), dict[int, int](), []
    for last, first, number in places:
        latest[number] = first
        extents += [last - min(latest.values()) + 1] * (len(latest) == found)
    return min(extents, default=0)
