"""The record of the task `multiple_choice`, and how it reads and checks its labels."""

from collections.abc import Iterator

from raytrain.data.checks import DataWarning, Occurrences
from raytrain.data.reader import Reader
from raytrain.data.records import Record, spelling, value_at
from raytrain.errors import RowError
from raytrain.tasks.sequence.class_checks import FEW_ROWS
from raytrain.tasks.spec import TaskSpec


class ChoiceReader(Reader):
    def text_fields(self) -> list[str]:
        return [self.fields.context, self.fields.question]

    def optional_fields(self) -> list[str]:
        return [name for name in self.text_fields() if name not in ("context", "question")]

    def read_label(self, label: object, record: Record) -> object:
        first, choices = self.data.first_choice, value_at(record, self.fields.choices)
        if first is None or not isinstance(choices, list):  # The task says what is wrong with such choices.
            return label
        marks = [chr(ord(first) + n) if isinstance(first, str) else str(first + n) for n in range(len(choices))]
        mark = spelling(label[0] if isinstance(label, list) and len(label) == 1 else label).upper()
        if mark not in marks:
            raise RowError(
                f"with data.first_choice={first}, the label should be one of {', '.join(marks[:9])}, not '{mark[:40]}'"
            )
        return marks.index(mark)

    def signs_in(self, record: Record) -> list[str]:
        signs = super().signs_in(record)
        label, choices = value_at(record, self.fields.label), value_at(record, self.fields.choices)
        if isinstance(choices, list) and (index := spelling(label)).isdecimal() and label not in choices:
            signs += ["index", *{0: ["zero"], len(choices): ["past the end"]}.get(int(index), ())]
        return signs

    def check_signs(self, signs: Occurrences, split: str) -> Iterator[DataWarning]:
        counts, places = signs
        if not counts["zero"] and self.data.first_choice is None:
            advice = "so they seem to count from 1; set data.first_choice=1, or 0 if they do count from 0"
            if past := counts["past the end"]:
                cause = f"no answer is 0, and {past:,} equal the number of choices"
                yield DataWarning(f"{places['past the end']}: {cause}, {advice}", stops=True)
            elif counts["index"] >= FEW_ROWS:
                yield DataWarning(f"none of the {counts['index']:,} answers is 0, {advice}")
        yield from super().check_signs(signs, split)


MULTIPLE_CHOICE = TaskSpec(
    "multiple_choice",
    "raytrain.tasks.sequence.multiple_choice:MultipleChoiceTask",
    ChoiceReader,
    answer="choice",
    sections=("classification",),
)
