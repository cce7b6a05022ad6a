"""`raytrain export`, and using its folder: through raytrain, and by its card alone."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import requires

import numpy as np
import pytest
from packaging.requirements import Requirement

import raytrain
from raytrain import UserError
from raytrain.inference.onnx import int8
from tests.rigs.cases import CASES
from tests.rigs.ranks import finished
from tests.rigs.samples import ROOT, approximately, command, make_job
from tests.rigs.sequences import LEARN, ROWS, TEXTS, job_for

pytestmark = pytest.mark.slow
# Each kind of head meets another family, since tracing takes seconds.
FAMILIES = {
    "new span heads": "bert",
    "new boundary heads": "deberta-v2",
    "tagging": "modernbert",
    "multi": "distilbert",
    "regression": "roberta",
    "embedding": "mpnet",
    "reranking": "bert",
}
WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'raytrain']))\n"


def card_answers(folder):
    """The card's texts and its prediction, from a process that can import neither torch nor raytrain."""
    [code] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    code = WITHOUT_TORCH + code.replace("print(prediction)", "print(json.dumps([texts, prediction]))")
    return json.loads(subprocess.run([sys.executable, "-Ic", code], cwd=folder, check=True, stdout=-1).stdout)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_graph_answers_as_its_run_does(name, tmp_path, encoder):
    case, folder = CASES[name], tmp_path / "onnx"
    values = {"task": case.task, **case.values, "train.max_steps": 2}
    rows = case.rows[:: 6 if case.task == "extraction" else 1]  # Untrained heads find much, which is slow to decode.
    run = finished(make_job(tmp_path, encoder(FAMILIES[name]), values, train=case.rows, validation=rows))
    raytrain.export(run.path, folder)
    original, exported = raytrain.load(run.path), raytrain.load(folder)
    assert exported(rows) == approximately(original(rows))
    assert raytrain.evaluate(folder, rows)["loss"] == pytest.approx(run.read_result()["validation"]["loss"], 1e-4)
    assert not (folder / "model.safetensors").exists()

    texts, found = card_answers(folder)
    if case.task == "token_classification":
        assert [[word for word, _ in words] for words in found] == [["Your", "text", "."], ["Another", "."]]
    elif case.task == "extraction":
        assert found[::2] == [2, 32]
    else:
        rows = [{"query": each[0], "document": each[1]} if name == "reranking" else each for each in texts]
        assert found == approximately([row["prediction"] for row in original(rows)])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, encoder):
    values = LEARN | {"train.max_steps": 80, "model.dropout": 0.0}
    return finished(job_for("single", tmp_path_factory.mktemp("run"), encoder(), values, validation=ROWS["single"]))


@pytest.fixture(scope="module")
def small(classifier):
    done = command("export", classifier.path, folder := classifier.path.parent / "int8", "--format", "onnx", "--int8")
    assert done.exit_code == 0, done.output
    assert re.search(r"Original +1.0000 .* MB .* ms\nONNX in int8 +1.0000", done.stdout)
    return folder


def test_int8_is_smaller_and_near_and_a_row_does_not_depend_on_its_neighbours(classifier, small):
    model = raytrain.load(small)
    found, expected = (
        np.array([list(row["scores"].values()) for row in each(TEXTS)])
        for each in (model, raytrain.load(classifier.path))
    )
    assert 0 < np.abs(found - expected).max() < 0.05
    np.testing.assert_allclose([list(model(text)["scores"].values()) for text in TEXTS], found, atol=2e-3)
    assert (small / "model.onnx").stat().st_size < 0.8 * (classifier.model / "model.safetensors").stat().st_size
    texts, labels = card_answers(small)
    assert labels == [row["prediction"] for row in model(texts)]


def test_the_card_installs_a_tokenizers_that_its_example_is_tested_with(small):
    [needed] = (each for each in requires("raytrain") if each.startswith("tokenizers"))
    [named] = re.findall(r"pip install onnxruntime '(.+)'", (small / "README.md").read_text())
    assert Requirement(named) == Requirement(needed)


def test_the_folder_holds_no_path(classifier, small):
    for file in small.iterdir():
        assert not [
            each
            for each in (classifier.path.parent, ROOT, sys.prefix)
            if bytes(str(each), "utf-8") in file.read_bytes()
        ]


def test_a_model_that_loses_too_much_is_not_written(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_LEAST_SCALE", 1e3)  # Every weight is rounded to zero.
    with pytest.raises(UserError, match=r"in int8, accuracy falls from 1.0000 to 0.*nothing was written.*--validation"):
        raytrain.export(classifier.path, tmp_path / "out", int8=True)
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_exported_or_run_is_refused(classifier, small, tmp_path, encoder):
    choice = finished(job_for("multiple_choice", tmp_path, encoder(), {"train.max_steps": 1}))
    for model, folder, message in [
        (classifier.path, small, "exists already"),
        (classifier.path, small / "config.json", "exists already"),
        (classifier.model, tmp_path / "out", "it is not a run; name labelled rows with --validation"),
        (small, tmp_path / "out", "an ONNX export already"),
        (choice.path, tmp_path / "out", "its task is multiple_choice"),
    ]:
        with pytest.raises(UserError, match=message):
            raytrain.export(model, folder)
    with pytest.raises(UserError, match="runs on CPUs"):
        raytrain.load(small, overrides={"scaling.device": "gpu"})
    (shutil.copytree(small, tmp_path / "cut") / "model.onnx").write_bytes((small / "model.onnx").read_bytes()[:999])
    with pytest.raises(UserError, match=r"model\.onnx.*damaged"):
        raytrain.load(tmp_path / "cut")
