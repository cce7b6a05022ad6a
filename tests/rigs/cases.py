"""A model and rows for each registered task, and for each kind of model that it trains in its own way."""

from typing import NamedTuple

import pytest

from raytrain.tasks.registry import TASKS
from tests.rigs import queries, sequences
from tests.rigs.samples import MIXED, example_rows, make_job
from tests.rigs.translations import SMALL, UNEVEN_PAIRS

REGISTERED = list(TASKS)
_WRITES = {"seq2seq.max_new_tokens": 6}
_ANSWERS = {"causal_lm.chat": True, "causal_lm.generate": True, "causal_lm.max_new_tokens": 6}


class Case(NamedTuple):
    task: str
    model: str
    """A fixture, or a model that starts from scratch."""
    rows: list
    values: dict
    strategy: str
    """The one that it is trained under on two workers."""

    def job(self, request, values=None, **splits):
        if self.model in ("encoder", "checkpoint", "boundary"):
            model = request.getfixturevalue(self.model)()
        else:
            model = request.getfixturevalue(self.model) if self.model in ("t5", "llama") else self.model
        values = {"task": self.task, **self.values, **(values or {})}
        return make_job(request.getfixturevalue("tmp_path"), model, values, **{"train": self.rows, **splits})


CASES = {
    "new span heads": Case("extraction", "encoder", MIXED, {}, "fsdp"),
    "new boundary heads": Case("extraction", "encoder", MIXED, {"extraction.architecture": "auto"}, "zero2"),
    "span": Case("extraction", "checkpoint", MIXED, {}, "zero2"),
    "boundary": Case("extraction", "boundary", MIXED, {}, "zero1"),
    "tagging": Case("token_classification", "encoder", example_rows("train", 15), {}, "zero1"),
    "single": Case("classification", "encoder", sequences.ROWS["single"], {}, "zero3"),
    "multi": Case("classification", "encoder", sequences.ROWS["multi"], {}, "ddp"),
    "regression": Case("regression", "encoder", sequences.ROWS["regression"], {}, "fsdp"),
    "multiple_choice": Case("multiple_choice", "encoder", sequences.ROWS["multiple_choice"], {}, "zero2"),
    "t5": Case("seq2seq", "t5", UNEVEN_PAIRS, _WRITES | {"seq2seq.beams": 2}, "fsdp"),
    "transformer": Case(
        "seq2seq", "transformer", UNEVEN_PAIRS, SMALL | _WRITES | {"seq2seq.tokenizer.alpha": 0.1}, "zero3"
    ),
    "lstm": Case(
        "seq2seq",
        "lstm",
        UNEVEN_PAIRS,
        SMALL | _WRITES | {"seq2seq.tokenizer.kind": "whitespace", "seq2seq.loss": "sequence"},
        "ddp",
    ),
    "llama": Case("causal_lm", "llama", UNEVEN_PAIRS, _ANSWERS, "zero3"),
    "embedding": Case("embedding", "encoder", queries.PAIRS, {"mining.negatives": 1}, "fsdp"),
    "reranking": Case("reranking", "encoder", queries.CANDIDATES, {}, "zero3"),
    "preference": Case("preference", "llama", queries.PREFERENCES, {"causal_lm.max_new_tokens": 6}, "zero3"),
}
each_task = pytest.mark.parametrize("task", REGISTERED)


def first_case(task):
    cases = [case for case in CASES.values() if case.task == task]
    assert cases, f"{task} needs a case in {__name__}"
    return cases[0]
