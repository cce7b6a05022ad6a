"""A row as tokens, cut to the model's length, and where its answers lie among its words."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from raytrain.tasks.extraction.gliner2_compat import Prompt, Prompter, Words
from raytrain.tasks.extraction.rows import MAX_INSTANCES, Mention, Question

CUT = "cut by model.max_length"
OFF_BOUNDARIES = "not on word boundaries"
TOO_WIDE = "wider than extraction.max_width"
TOO_MANY = f"past the limit of {MAX_INSTANCES} instances"


@dataclass(frozen=True)
class Example:
    text: str
    questions: list[Question]
    prompt: Prompt
    choice_words: list[str]
    words: Words
    """The words that fit, which may be none."""
    uncut: Words
    prompter: Prompter

    @classmethod
    def encode(
        cls,
        prompter: Prompter,
        text: str,
        questions: list[Question],
        choice_words: list[str],
        max_length: int,
    ) -> "Example":
        uncut = prompter.words(text)
        prompt = prompter.prompt(questions, choice_words + uncut.tokens[:max_length])
        bounds = [*prompt.word_positions, len(prompt.token_ids)]
        kept = max(bisect_right(bounds, max_length) - 1, 0)
        # A word can have no token at all, and borrows the next word's; so it cannot be the last.
        kept = bisect_left(bounds, bounds[kept])
        prompt = Prompt(prompt.token_ids[: bounds[kept]], prompt.markers, bounds[:kept])
        count = max(kept - len(choice_words), 0)
        words = Words(uncut.text, uncut.tokens[:count], uncut.starts[:count], uncut.ends[:count])
        return cls(text, questions, prompt, choice_words, words, uncut, prompter)

    @property
    def truncated(self) -> bool:
        return len(self.words.tokens) < len(self.uncut.tokens)

    @property
    def word_count(self) -> int:
        """The choice words count: spans are scored over them too."""
        return len(self.prompt.word_positions)

    def spans(self, question: Question, field: str, mention: Mention) -> list[tuple[int, int]]:
        """The first and last word of each place where the mention stands, in the uncut text."""
        if field in question.choices:
            return [(at, at) for at, word in enumerate(self.choice_words) if word.lower() == mention.text.lower()]
        shift = len(self.choice_words)
        if mention.offsets:
            start, end = mention.offsets
            # Offsets inside a word are rounded outward, as gliner2 rounds them.
            return [
                (
                    shift + bisect_right(self.uncut.ends, start),
                    shift + bisect_left(self.uncut.starts, end) - 1,
                )
            ]
        wanted = self.prompter.split(mention.text)
        words, places = self._index
        return [
            (at, at + len(wanted) - 1) for at in places.get(wanted[0], ()) if words[at : at + len(wanted)] == wanted
        ]

    @cached_property
    def _index(self) -> tuple[list[str], dict[str, list[int]]]:
        words, places = self.choice_words + self.uncut.tokens, defaultdict(list)
        for at, word in enumerate(words):
            places[word].append(at)
        return words, places

    def lost_labels(self, max_width: int) -> Iterator[tuple[str, str]]:
        """The reason and the label, for each mention that the model can never give exactly."""
        for question in self.questions:
            for number, instance in enumerate(question.instances, 1):
                for field, mentions in instance.items():
                    for mention in mentions:
                        if reason := self.obstacle(question, number, field, mention, max_width):
                            yield reason, f"{question.name}.{field}: {mention.text}"

    def obstacle(self, question: Question, number: int, field: str, mention: Mention, max_width: int) -> str | None:
        spans = self.spans(question, field, mention)
        inside_word = mention.offsets and not all(map(_holds, (self.uncut.starts, self.uncut.ends), mention.offsets))
        if not spans or inside_word:
            return OFF_BOUNDARIES
        first, last = spans[0]
        if last - first >= max_width:
            return TOO_WIDE
        if last >= self.word_count:
            return CUT
        if number > MAX_INSTANCES:
            return TOO_MANY
        if question.kind == "relation" and len(question.fields) != 2:
            return "in a relation without exactly two roles"
        return None


def _holds(ordered: list[int], value: int) -> bool:
    return bisect_left(ordered, value) < bisect_right(ordered, value)
