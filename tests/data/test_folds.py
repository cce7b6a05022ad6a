"""`data.folds`: every row is held out once, beside the same test share."""

from collections import Counter

import numpy as np
import orjson
import pytest

from raytrain import Job, UserError
from raytrain.data.store import SplitReader
from tests.rigs.ranks import make_run
from tests.rigs.sequences import job_for


def rows_of(run, split):
    records = SplitReader(run.corpus, split).records(np.arange(run.corpus.splits[split].rows))
    return [orjson.loads(record) for record in records]


@pytest.mark.parametrize(
    ("kind", "count", "values"),
    [("single", 90, {}), ("single", 90, {"data.group_by": "user"}), ("regression", 90, {}), ("regression", 1500, {})],
)
def test_each_row_is_in_one_fold_and_the_test_share_in_none(tmp_path, encoder, kind, count, values):
    rows = [{"text": f"Text number {row}.", "label": row % 3, "user": row // 4} for row in range(count)]
    job = job_for(kind, tmp_path, encoder(), {"data.folds": 4, "data.test": 0.2, **values}, train=rows)
    whole, *folds = (make_run(job.replace({"data.fold": fold})) for fold in (None, 1, 2, 3, 4))
    assert "validation" not in whole.corpus.splits
    held_out = [rows_of(fold, "validation") for fold in folds]
    assert sorted(str(row) for fold in held_out for row in fold) == sorted(map(str, rows_of(whole, "train")))
    for fold, own in zip(folds, held_out, strict=True):
        assert rows_of(fold, "test") == rows_of(whole, "test")
        assert [row for row in rows_of(whole, "train") if row not in own] == rows_of(fold, "train")
        if values:
            assert not {row["user"] for row in own} & {row["user"] for row in rows_of(fold, "train")}
        elif kind == "single":
            assert set(Counter(row["label"] for row in own).values()) == {6}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data.folds": 5, "data.validation": 0.1}, "give only one"),
        ({"data.folds": 5, "data.fold": 6}, "one of the folds"),
        ({"data.folds": 1}, "greater than or equal to 2"),
        ({"train.seeds": 3}, "so give one"),
    ],
)
def test_keys_that_do_not_fit_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        Job.load(None, {"data.train": "a", **values})
