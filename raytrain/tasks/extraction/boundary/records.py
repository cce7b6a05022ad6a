"""How a boundary model is to tell each structure's instances apart, from what the rows say or show.

Without a `record`, a structure has one instance, made of each field's best spans. In the mode `natural`, each mention
of one field, the anchor, begins an instance. In `latent`, the model learns which spans do, and in `anchorless` it has
a fixed number of slots.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from raytrain.errors import RowError
from raytrain.tasks.extraction.gliner2_compat import checked_records
from raytrain.tasks.extraction.schema import StoredQuestion
from raytrain.tasks.spans.rows import Question, Row


class Evidence(TypedDict):
    """What some rows show of one structure."""

    repeats: bool
    anchors: list[str] | None
    """The fields that have one value in every instance, and another in each of a row's. None with no instance."""
    stated: dict[str, Any] | None


def stated_records(row: Row) -> dict[str, dict[str, Any]]:
    try:
        records = checked_records(row.record_metadata)
    except (ValueError, AttributeError) as error:
        raise RowError(f"'record_metadata' is not as gliner2 takes it: {error}") from None
    for question in row.questions:
        if (anchor := records.get(question.name, {}).get("anchor")) and anchor not in question.fields:
            raise RowError(f"'record_metadata' names the anchor '{anchor}', which '{question.name}' lacks")
    return records


def evidence_in(row: Row) -> dict[str, Evidence]:
    stated = stated_records(row)
    return {
        each.name: Evidence(repeats=len(each.instances) > 1, anchors=_anchors(each), stated=stated.get(each.name))
        for each in row.questions
        if each.kind == "structure"
    }


def _anchors(question: Question) -> list[str] | None:
    def tells_apart(field: str) -> bool:
        values = [instance.get(field, []) for instance in question.instances]
        distinct = {own[0].offsets or own[0].text.lower() for own in values if len(own) == 1}
        return field not in question.choices and len(distinct) == len(values)

    return list(filter(tells_apart, question.fields)) if question.instances else None


def joined(parts: Iterable[Mapping[str, Evidence]]) -> dict[str, Evidence]:
    whole: dict[str, Evidence] = {}
    for name, new in (each for part in parts for each in part.items()):
        old = whole.get(name, new)
        known = [anchors for anchors in (old["anchors"], new["anchors"]) if anchors is not None]
        anchors = [field for field in known[0] if field in known[-1]] if known else None
        whole[name] = Evidence(
            repeats=old["repeats"] or new["repeats"], anchors=anchors, stated=old["stated"] or new["stated"]
        )
    return whole


def with_record(known: StoredQuestion, evidence: Mapping[str, Evidence]) -> StoredQuestion:
    """gliner2 takes every field for a list unless it is told otherwise, whatever its `dtype`."""
    own = evidence.get(known["name"]) if known["kind"] == "structure" else None
    if not (own and (own["stated"] or own["repeats"])):
        return known
    anchor = next((field for field in own["anchors"] or () if field not in known["list_fields"]), None)
    record = own["stated"] or {"mode": "natural" if anchor else "latent", "anchor": anchor, "fields": {}}
    scalars = [field for field in known["fields"] if field not in (*known["list_fields"], record["anchor"])]
    stated = {field: {key: each for key, each in given.items() if each} for field, given in record["fields"].items()}
    fields = {field: {"cardinality": "optional_one"} for field in scalars} | stated
    return known | {"record": {"mode": record["mode"], "anchor": record["anchor"], "fields": fields}}


def is_scalar(record: Mapping[str, Any], field: str) -> bool:
    stated = record["fields"].get(field, {}).get("cardinality")
    return stated in ("optional_one", "required_one") if stated else field == record.get("anchor")
