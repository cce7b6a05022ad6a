"""The names that the fields of a query and its passages usually have. They match in any letter case."""

import re
from collections.abc import Iterable, Sequence

QUERIES = ("query", "anchor", "question", "sentence1", "text1", "sentence_a", "text_a", "question1")
POSITIVES = ("positive", "positives", "pos", "answer")
DOCUMENTS = (
    *("document", "documents", "doc", "docs", "passage", "passages"),
    *("sentence2", "text2", "sentence_b", "text_b", "question2", "text"),
)
NEGATIVES = ("negative", "negatives", "neg", "hard_negative", "hard_negatives")
LABELS = ("label", "labels", "score", "scores", "relevance", "similarity_score")
_NUMBERED_NEGATIVE = re.compile(r"(hard_)?neg(ative)?_?\d+")


def first_called(names: Iterable[str], usual: Sequence[str]) -> str | None:
    spelled = {name.lower(): name for name in names}
    return next((spelled[each] for each in usual if each in spelled), None)


def label_among(names: Iterable[str], stated: str) -> str | None:
    """`stated` is the job's `data.fields.label`, whose default stands for any usual name."""
    return stated if stated != "label" else first_called(names, LABELS)


def negatives_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower() in NEGATIVES or _NUMBERED_NEGATIVE.fullmatch(name.lower())]


def may_hold_a_list(name: str) -> bool:
    return name.lower().endswith("s") or name.lower() in ("neg", "label", "score", "prediction")
