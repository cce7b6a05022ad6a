"""The causes of extraction's errors, in the terminal and in the report."""

import json
from pathlib import Path

import pytest

import raytrain
from raytrain.reporting.summary import describe_evaluation
from tests.release import stored
from tests.rigs.browser import needs_chromium, opened

RUN = Path("finished/extraction")
CAUSES = {
    "relation": {
        "missed": {"mention": 1500, "pair": 480, "type": 20},
        "spurious": {"mention": 0, "pair": 0, "type": 0},
    },
    "structure": {
        "missed": {"value": 1, "instance": 3, "field": 0},
        "spurious": {"value": 0, "instance": 3, "field": 2},
    },
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    stored.unpack(tmp_path, 2)
    monkeypatch.chdir(tmp_path)


def test_evaluate_splits_every_error_and_says_so():
    result = raytrain.evaluate(str(RUN), "data/extraction.jsonl")
    assert set(result["error_causes"]) == {"relation", "structure"}
    for kind, verdicts in result["error_causes"].items():
        for verdict, counts in verdicts.items():
            assert sum(counts.values()) == sum(row[verdict] for row in result["per_label"][kind].values())
    lines = list(describe_evaluation(result | {"error_causes": CAUSES}))
    start = lines.index("Missed relations: 2,000")
    assert [line.partition(":")[0] for line in lines[start + 1 : start + 6]] == [
        "  1,500   75%  missed mention",
        "    480   24%  wrong pair",
        "     20    1%  wrong type",
        "",
        "Missed values of structures",
    ]


@needs_chromium
def test_the_report_shows_the_causes_if_the_result_has_them():
    assert "Where the errors lie" not in Path(raytrain.report(RUN)).read_text(encoding="utf-8")
    result = stored.read_json(RUN / "result.json")
    result["test"]["error_causes"] = CAUSES
    (RUN / "result.json").write_text(json.dumps(result))
    with opened(Path(raytrain.report(RUN)).absolute()) as page:
        assert page.locator("#causes h3").all_inner_texts() == [
            "Missed relations: 2,000",
            "Missed values of structures: 4",
            "Spurious values of structures: 5",
        ]
        assert page.locator("#causes tr", has_text="wrong pair").locator("td").last.inner_text() == "480"
