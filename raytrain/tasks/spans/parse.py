"""Reading GLiNER2's training format, and saying what is wrong with a row."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from raytrain.errors import LabelNotInText, NeedsKey, RowError, did_you_mean
from raytrain.tasks.fields import Record, check_label_count, composed
from raytrain.tasks.spans.row_layouts import ASTRAL, TOKENS, text_and_output
from raytrain.tasks.spans.rows import Kind, Mention, Question, Row, distinct_instances

_T = TypeVar("_T")
RESERVED_TOKENS = frozenset("[SEP_STRUCT] [SEP_TEXT] [P] [C] [E] [R] [L] [EXAMPLE] [OUTPUT] [DESCRIPTION]".split())
"""GLiNER2's prompt is built from these, so no name may be one. A test compares them with gliner2's."""
_KIND_KEYS: dict[str, Kind] = {
    "entities": "entity",
    "json_structures": "structure",
    "relations": "relation",
    "classifications": "classification",
}
_OUTPUT_KEYS = (*_KIND_KEYS, "entity_descriptions", "json_descriptions", "relation_descriptions", "record_metadata")
_CLASSIFICATION_KEYS = (
    *("task", "labels", "true_label", "multi_label", "prompt", "examples", "label_descriptions"),
    *("cls_threshold", "class_act", "top_k"),  # gliner2's decoding options, which do not bear on training
)
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def parse_row(record: Record, tag_names: Sequence[str] | None = None, *, in_utf16: bool = False) -> Row:
    text_key, given_text, given_output = text_and_output(record, tag_names)
    if not (text := _expect(given_text, str, f"'{text_key}'")).strip():
        raise RowError(f"'{text_key}' is empty")
    output_key = "schema" if "schema" in record else "output"
    output = _expect(given_output, dict, f"'{output_key}'")
    _check_keys(output, _OUTPUT_KEYS, f"'{output_key}'")
    labelled = frozenset(kind for key, kind in _KIND_KEYS.items() if output.get(key) is not None)
    mentions = _MentionReader(text, in_utf16=in_utf16 and text_key not in TOKENS)
    questions = [
        *_structures(output, mentions),
        *_entities(output, mentions),
        *_relations(output, mentions),
        *_classifications(output),
    ]
    if not labelled and not questions:
        raise RowError(f"'{output_key}' has none of {', '.join(_KIND_KEYS)}; an empty one will do")
    labelled |= {question.kind for question in questions}
    return Row(mentions.text, questions, labelled, record_metadata=output.get("record_metadata"))


class _MentionReader:
    def __init__(self, text: str, *, in_utf16: bool) -> None:
        self._in_utf16 = in_utf16
        self.text = composed(text)
        self._given = text
        self._lowered = self.text.lower()
        self._count = 0

    def read(self, value: object, owner: str) -> list[Mention]:
        if value in (None, "", []):  # Most are.
            return []
        items = _items(value)
        self._count += len(items)
        check_label_count(self._count)
        return list(dict.fromkeys(self._mention(item, owner) for item in items))

    def _mention(self, item: object, owner: str) -> Mention:
        if not isinstance(item, dict):
            mention = _scalar(item, f"a mention of {owner}")
            if mention.lower() not in self._lowered or mention.isspace():
                raise LabelNotInText(f"the mention {_show(mention)} of {owner} is not in the text")
            return Mention(mention)
        text, start, end = item.get("text"), item.get("start"), item.get("end")
        if not isinstance(text, str | None) or type(start) is not int or type(end) is not int:
            raise RowError(f"a span of {owner} needs 'text' and whole numbers 'start' and 'end': {_show(item)}")
        named = f"offsets {start} to {end} of {owner}"
        if self._in_utf16:
            start, end = (offset - bisect_left(self._pairs, offset) for offset in (start, end))
        if not 0 <= start < end <= len(self._given):
            raise self._bad_offsets(f"{named} are not within the {len(self._given)} characters", end)
        covered = self._given[start:end]
        if not covered.strip() or (text is not None and composed(covered).strip() != composed(text).strip()):
            raise self._bad_offsets(f"{named} cover {_show(covered)}, not {_show(text) if text else 'a word'}", end)
        # A mouse easily takes in the space beside a word.
        start, end = end - len(covered.lstrip()), start + len(covered.rstrip())
        if len(self.text) != len(self._given):
            start, end = (len(composed(self._given[:offset])) for offset in (start, end))
        return Mention(self.text[start:end], (start, end))

    @cached_property
    def _pairs(self) -> list[int]:
        """Lists where each character that takes two units of UTF-16 begins, in those units."""
        return [found.start() + before for before, found in enumerate(ASTRAL.finditer(self._given))]

    def _bad_offsets(self, cause: str, end: int) -> RowError:
        if self._in_utf16 or not ASTRAL.search(self._given, 0, max(end, 0)):
            return RowError(cause)
        return NeedsKey(f"{cause}; if they count an emoji as two, as JavaScript does, set data.offsets=utf-16")


def _entities(output: Record, mentions: _MentionReader) -> Iterator[Question]:
    descriptions = _descriptions(output.get("entity_descriptions"), "'entity_descriptions'")
    listed = _optional(output.get("entities"), dict, "'entities'")
    gold = {
        checked_name(name, "an entity type"): mentions.read(listed.get(name), f"entity type '{name}'")
        for name in listed | descriptions
    }
    if gold:
        yield Question("entity", "entities", list(gold), descriptions, instances=[gold])


def _structures(output: Record, mentions: _MentionReader) -> Iterator[Question]:
    described = _optional(output.get("json_descriptions"), dict, "'json_descriptions'")
    for name, occurrences in _occurrences(output, "json_structures").items():
        choices: dict[str, list[str]] = {}
        for fields in occurrences:
            for field, value in fields.items():
                if isinstance(value, dict) and "choices" in value:
                    offered = _names(value["choices"], f"the choices of '{name}.{field}'")
                    choices[field] = list(dict.fromkeys(choices.get(field, []) + offered))
        instances, list_fields = [], []
        for fields in occurrences:
            instance = {}
            for field, value in fields.items():
                owner = f"'{name}.{field}'"
                if field in choices:
                    value = _selection(value, owner)
                    instance[field] = [Mention(choice) for choice in _chosen(value, choices[field], owner)]
                else:
                    instance[field] = mentions.read(value, owner)
                list_fields += [field] if isinstance(value, list) else []
            instances.append(instance)
        yield Question(
            "structure",
            name,
            list(dict.fromkeys(field for fields in occurrences for field in fields)),
            _descriptions(described.get(name), f"the descriptions of '{name}'"),
            choices=choices,
            list_fields=list(dict.fromkeys(list_fields)),
            instances=distinct_instances(instances),
        )


def _selection(value: object, owner: str) -> object:
    if not isinstance(value, dict):
        return value
    if "value" not in value:
        raise RowError(f"{owner} has choices, so it needs a 'value' from among them")
    return value["value"]


def _relations(output: Record, mentions: _MentionReader) -> Iterator[Question]:
    descriptions = _descriptions(output.get("relation_descriptions"), "'relation_descriptions'")
    for name, occurrences in _occurrences(output, "relations").items():
        roles = list(occurrences[0])
        instances = []
        for fields in occurrences:
            if set(fields) != set(roles):
                raise RowError(f"relation '{name}' has the roles {roles} and also {list(fields)}")
            instance = {role: mentions.read(fields[role], f"'{name}.{role}'") for role in roles}
            if any(instance.values()) and not all(instance.values()):
                raise RowError(f"relation '{name}' has an empty role: {_show(fields)}")
            instances.append(instance)
        yield Question("relation", name, roles, prompt=descriptions.get(name), instances=distinct_instances(instances))


def _classifications(output: Record) -> Iterator[Question]:
    seen = set()
    for item in _optional(output.get("classifications"), list, "'classifications'"):
        _check_keys(_expect(item, dict, "a classification"), _CLASSIFICATION_KEYS, "a classification")
        if missing := [key for key in ("task", "labels", "true_label") if item.get(key) is None]:
            raise RowError(f"a classification lacks '{missing[0]}'")
        name = checked_name(item["task"], "a classification's task")
        owner = f"classification '{name}'"
        if name in seen:
            raise RowError(f"{owner} is given twice")
        seen.add(name)
        labels = _names(item["labels"], f"the labels of {owner}")
        true_labels = _chosen(item["true_label"], labels, owner)
        multi_label = _optional(item.get("multi_label"), bool, f"'multi_label' of {owner}")
        if not true_labels and not multi_label:
            raise RowError(f"{owner} has no true label, which only a 'multi_label' task may lack")
        examples = _optional(item.get("examples"), list, f"the examples of {owner}")
        if not all(isinstance(example, list) and len(example) == 2 for example in examples):
            raise RowError(f"each example of {owner} must be a pair of a text and a label")
        yield Question(
            "classification",
            name,
            labels,
            _descriptions(item.get("label_descriptions"), f"the label descriptions of {owner}"),
            prompt=_optional(item.get("prompt"), str, f"the prompt of {owner}") or None,
            examples=[[_scalar(part, f"an example of {owner}") for part in example] for example in examples],
            multi_label=multi_label or len(true_labels) > 1,
            true_labels=true_labels,
        )


def _occurrences(output: Record, key: str) -> dict[str, list[Record]]:
    occurrences = defaultdict(list)
    for item in _optional(output.get(key), list, f"'{key}'"):
        for name, fields in _expect(item, dict, f"each item of '{key}'").items():
            if checked_name(name, f"a name in '{key}'") == "entities":
                raise RowError(f"the name 'entities' in '{key}' is reserved by gliner2")
            _names(list(_expect(fields, dict, f"'{name}' in '{key}'")), f"the fields of '{name}'")
            occurrences[name].append(fields)
    return occurrences


def _chosen(value: object, offered: list[str], owner: str) -> list[str]:
    chosen = list(dict.fromkeys(_scalar(item, f"the answer to {owner}") for item in _items(value)))
    for label in chosen:
        if label not in offered:
            raise RowError(f"the answer {_show(label)} to {owner} is not among its labels {_show(offered)}")
    return chosen


def _descriptions(value: object, what: str) -> dict[str, str]:
    given = _optional(value, dict, what)
    return {name: _expect(text, str, f"'{name}' in {what}") for name, text in given.items() if text}


def _items(value: object) -> list[object]:
    return [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]


def _names(value: object, what: str) -> list[str]:
    if not (items := _expect(value, list, what)):
        raise RowError(f"{what} must not be empty")
    check_label_count(len(items))
    return list(dict.fromkeys(checked_name(item, f"one of {what}") for item in items))


def checked_name(value: object, what: str) -> str:
    name = value if type(value) is str and value.isascii() else _scalar(value, what)
    if not name.strip() or name in RESERVED_TOKENS:
        raise RowError(f"{what} cannot be {_show(name)}")
    return name


def _scalar(value: object, what: str) -> str:
    return str(value) if type(value) in (int, float) else composed(_expect(value, str, what))


def _check_keys(mapping: Record, valid: Collection[str], what: str) -> None:
    for key in mapping:
        if key not in valid:
            raise RowError(f"unknown key {_show(key)} in {what}; {did_you_mean(key, valid)}")


def _optional(value: object, expected: type[_T], what: str) -> _T:
    return expected() if value is None else _expect(value, expected, what)


def _expect(value: object, expected: type[_T], what: str) -> _T:
    if not isinstance(value, expected):
        raise RowError(f"{what} must be {_JSON_NAMES[expected]}, not {_show(value)}")
    return value


def _show(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 80 else shown[:77] + "..."
