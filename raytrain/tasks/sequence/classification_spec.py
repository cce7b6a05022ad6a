"""The record of the task `classification`, and how it reads and checks its labels."""

from collections.abc import Collection, Iterator
from typing import get_args

from raytrain.data.checks import DataWarning, Occurrences, similar_labels
from raytrain.data.reader import Reader, read_classes
from raytrain.data.records import Record, flags_of, value_at
from raytrain.data.tools import is_label_studio, verdict_of
from raytrain.tasks.sequence.class_checks import FEW_ROWS, is_few, joined_labels, not_classes
from raytrain.tasks.sequence.keys import CluePreset
from raytrain.tasks.spec import TaskSpec


class TextsReader(Reader):
    """Reads a text or a pair of texts, as classification and regression do."""

    def optional_fields(self) -> list[str]:
        joined = self.fields.text if isinstance(self.fields.text, list) else ()
        return [] if self.data.preset else [*joined, *{self.fields.text_pair} - {"text_pair"}]


class ClassReader(TextsReader):
    has_classes = True

    def adapt(self, record: Record) -> Record:
        """Also reads doccano's `cats`, Label Studio's `{"choices": [...]}` and spaCy's `{"joy": 1.0, "anger": 0.0}`."""
        record, field = super().adapt(record), self.fields.label
        label = record.get(field, record.get("cats"))
        if isinstance(label, list) and field not in record:
            return record | {field: label}
        if isinstance(label, dict) and label.keys() == {"choices"}:
            return record if label["choices"] is None else record | {field: label["choices"]}
        if isinstance(label, dict) and (flags := flags_of(list(label.values()))) is not None:
            return record | {field: [name for name, flag in zip(label, flags, strict=True) if flag]}
        return record

    def fields_consumed(self, record: Record) -> set[str]:
        names = super().fields_consumed(record)
        if record.get(self.fields.label) is None and not is_label_studio(record):
            names |= {"cats", "accept"} if verdict_of(record) else {"cats"}
        return names

    def read_label(self, label: object, record: Record) -> object:
        if isinstance(label, dict) and not self.data.one_hot:  # Probabilities, which have the classes' names.
            return label
        label = read_classes(label, self.data)
        if self.data.label_names:
            return label
        return [*map(self._stripped, label)] if isinstance(label, list) else self._stripped(label)

    def _stripped(self, label: object) -> object:
        has_spaces = isinstance(label, str) and label != (stripped := label.strip())
        return stripped if has_spaces and label not in (self.job.classification.labels or ()) else label

    def signs_in(self, record: Record) -> list[str]:
        signs = super().signs_in(record)
        if isinstance(label := value_at(record, self.fields.label), list) and len(label) != 1:
            named = self.data.label_names or []  # They have taken the place of 0 and 1.
            is_vector = label and (flags_of(label) or all(each in named[:2] for each in label))
            signs += ["not single", *(["vector"] if is_vector else ())]
        return signs

    def check_signs(self, signs: Occurrences, split: str) -> Iterator[DataWarning]:
        counts, places = signs
        if counts["vector"] > counts["row"] / 2 and not self.data.one_hot:
            yield DataWarning(
                f"{places['vector']}: the labels look like 0/1 vectors, with one place for each class; "
                "set data.one_hot=true, and name the places with data.label_names",
                stops=counts["vector"] > 0.9 * counts["row"],
            )
        few, rows = counts["not single"], counts["row"]
        if split == "train" and self.job.classification.multi_label == "auto" and is_few(few, rows):
            yield DataWarning(
                f"the task is multi-label only because {few:,} of {rows:,} rows have no label or several, such as "
                f"{places['not single']}; if [] means not yet labelled, set data.no_label=\"'[]'\", "
                "and if the task is meant so, classification.multi_label=true"
            )
        yield from super().check_signs(signs, split)

    def check_labels(self, labels: Occurrences, training: Collection[str], split: str) -> Iterator[DataWarning]:
        if self.job.classification.labels:
            return
        counts = labels.counts
        own = [name for name in counts if split == "train" or name not in training]
        yield from similar_labels(labels, training, split)
        yield from not_classes(counts, own, self.job)
        yield from joined_labels(own, {*training, *counts}, self.job)
        if split == "train" and (unused := [name for name in self.data.label_names or () if name not in counts]):
            yield DataWarning(f"no row has the label {unused[0]!r}; data.label_names begins with the name of 0")
        if split == "train" and len(counts) > max(counts.total() / 2, FEW_ROWS):
            yield DataWarning(
                f"there are {len(counts):,} classes for {counts.total():,} labels; "
                "check data.fields.label, and whether the task is regression or seq2seq"
            )


CLASSIFICATION = TaskSpec(
    "classification",
    "raytrain.tasks.sequence.classification:ClassificationTask",
    ClassReader,
    answer="class",
    sections=("classification",),
    presets=get_args(CluePreset),
)
