"""How the tasks that find spans read files, and the exports of labelling tools."""

from collections.abc import Collection, Iterator

from raytrain.data.checks import DataWarning, Occurrences, similar_labels
from raytrain.data.reader import Reader
from raytrain.data.records import LIST_FIELDS, Record, value_at
from raytrain.data.tools import objects_in, values_of
from raytrain.errors import RowError
from raytrain.job import Job

_ANSWERS = ("entities", "spans", "ner", "ner_tags", "relations", "json_structures", "classifications")


def check_text_field(job: Job) -> None:
    if isinstance(job.data.fields.text, list):
        raise ValueError(f"data.fields.text: {job.task} reads one field, since its offsets count from that start")


class SpanReader(Reader):
    reads_tokens = True

    def text_fields(self) -> list[str]:
        return [name for name in super().text_fields() if name not in LIST_FIELDS]

    def adapt(self, record: Record) -> Record:
        record, fields = super().adapt(record), self.fields
        if fields.text not in ("text", "input") and (text := value_at(record, str(fields.text))) is not None:
            record = {name: value for name, value in record.items() if name != "input"}
            record["tokens" if isinstance(text, list) and len(text) != 1 else "text"] = text
        if fields.label != "label" and (marks := value_at(record, fields.label)) is not None:
            are_tags = isinstance(marks, list) and any(isinstance(mark, str | int) for mark in marks)
            record = record | {"ner_tags" if are_tags or not record.keys() & {"text", "input"} else "entities": marks}
        elif "annotation_id" in record and not any(isinstance(value, list | dict) for value in record.values()):
            record = record | {"spans": []}  # Label Studio's short form has no key where nothing was marked.
        links = objects_in(record.get("relations"))
        if any("from_id" in link or "head_span" in link for link in links):
            spans = {str(span.get("id")): span for span in objects_in(record.get("entities"))}
            return record | {"relations": [_link(link, spans) for link in links]}
        return record

    def from_prodigy(self, record: Record) -> Record:
        has_none = "text" in record and all(record.get(key) is None for key in ("spans", "entities", "output"))
        return record | {"spans": []} if has_none and not isinstance(record.get("label"), list) else record

    def from_results(self, results: list[Record]) -> Record:
        values = values_of(results)
        spans = {str(each.get("id", number)): value for number, (each, value) in enumerate(values) if "start" in value}
        links = [_link(each, spans) for each in results if each.get("type") == "relation"]
        marked = [value for _, value in values if "start" in value]
        marked.sort(key=lambda span: str(span["start"]).zfill(12))
        return {"spans": marked} | ({"relations": links} if links else {})

    def fields_consumed(self, record: Record) -> set[str]:
        return super().fields_consumed(record) | ({str(self.fields.text), self.fields.label} - {"text", "label"})

    def check_labels(self, labels: Occurrences, training: Collection[str], split: str) -> Iterator[DataWarning]:
        return similar_labels(labels, training, split)

    def check_for_answer(self, unread: Collection[str], unlabelled: int) -> Iterator[DataWarning]:
        if self.fields.label == "label" and (name := next((name for name in _ANSWERS if name in unread), None)):
            yield DataWarning(f"'{name}' seems to hold answers, and is not read; a row's answers go in one layout")


def _link(link: Record, spans: dict[str, Record]) -> Record:
    """Returns a labelling tool's relation in GLiNER2's form."""
    ends = [
        link.get(f"{role}_span") or spans.get(str(link.get(key)))
        for role, key in (("head", "from_id"), ("child", "to_id"))
    ]
    names = link.get("labels")
    name = names[0] if isinstance(names, list) and len(names) == 1 else link.get("label") or link.get("type")
    if len(found := objects_in(ends)) < 2:
        raise RowError(f"a relation points at a span that the row lacks: {str(link)[:80]}")
    head, tail = (
        {side: span.get(side, span.get(f"{side}_offset")) for side in ("start", "end")}
        for span in (reversed(found) if link.get("direction") == "left" else found)
    )
    return {str(name): {"head": head, "tail": tail}}
