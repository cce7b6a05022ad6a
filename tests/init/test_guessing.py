"""`init` goes by what the fields are called, and tells quantities from classes."""

import pytest

from raytrain import UserError
from tests.rigs.samples import guessed


def texts(*names, **others):
    """The later a field stands, the shorter it is."""
    return [
        {name: f"{name} {n} " + "word " * 4 ** (len(names) - place) for place, name in enumerate(names)}
        | {name: values[n % len(values)] for name, values in others.items()}
        for n in range(12)
    ]


@pytest.mark.parametrize(
    ("rows", "fields"),
    [
        (texts("summary", "article"), {"source": "article", "target": "summary"}),
        (texts("tgt", "src"), {"source": "src", "target": "tgt"}),
        (texts("german", "original"), {"source": "original", "target": "german"}),
        (texts("response", "query", language=["en", "de"]), {"source": "query", "target": "response"}),
        (texts("response_k", "response_j", "article"), {"source": "article"}),
        (texts("hypothesis", "premise", label="xy"), {"text": "premise", "text_pair": "hypothesis"}),
        (texts("sentence2", "sentence1", label="xy"), {"text": "sentence1", "text_pair": "sentence2"}),
        (texts("document", "query", label="xy"), {"text": "query", "text_pair": "document"}),
        (texts("explanation", "text", label="xy"), {}),
        (texts("text", predicted_label="xy", gold_label="xyz"), {"label": "gold_label"}),
        (texts("text", city=["Oslo", "Rome"], price=[199, 299, 499]), {"label": "price"}),
    ],
)
def test_a_name_outranks_a_position(tmp_path, rows, fields):
    assert guessed(tmp_path, rows).data.fields.model_dump(exclude_defaults=True) == fields


def test_two_answers_whose_names_do_not_tell_the_better_are_not_guessed_between(tmp_path):
    with pytest.raises(UserError, match="preference data, but no name tells whether 'response_a' or 'response_b'"):
        guessed(tmp_path, texts("prompt", "response_a", "response_b", winner="ab"))


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("label", [101000, 265000, 864000], "regression"),
        ("label", [199, 299, 499], "regression"),
        ("label", [199, 299, 499, "on request"], "regression"),
        ("label", [1998, 1999, 2000], "regression"),
        ("label", range(18, 80), "regression"),
        ("price", ["$101,000", "$96,000"], "regression"),
        ("label", ["1 530", "252"], "regression"),
        ("num_comments", range(6), "regression"),
        ("score", range(101), "regression"),
        ("label", range(77), "classification"),
        ("label", map(str, range(100, 117)), "classification"),
        ("stars", range(1, 6), "classification"),
        ("category", [200, 404, 500], "classification"),
        ("label", ["USD", "EUR"], "classification"),
    ],
)
def test_quantities_are_not_classes(tmp_path, name, values, task):
    values = list(values)
    job = guessed(tmp_path, [{"text": f"row {n}", name: values[n % len(values)]} for n in range(200)])
    assert (job.task, job.data.fields.label) == (task, name)
    assert job.data.decimal == ("." if task == "regression" and isinstance(values[0], str) else None)
