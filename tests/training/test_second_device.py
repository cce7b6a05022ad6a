"""Every task on a device other than the CPU, where a tensor that was left behind is an error, as it is on a GPU."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from raytrain.data.inputs import Line
from raytrain.inference.predictor import Predictor, open_trained
from raytrain.tasks.registry import TASKS
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.world import World
from tests.rigs import queries, second_device
from tests.rigs.models import build_decoder_tokenizer, save_decoder
from tests.rigs.ranks import CPU, curve, fit, fit_until, make_run, trained_steps
from tests.rigs.samples import KINDS, MIXED, example_rows, make_job, read_jsonl, row

TEXTS = [each["input"] for each in MIXED[:6]]
EVERY_KIND = [KINDS["entities"][0], KINDS["classifications"][1], KINDS["structures"][2], *KINDS["relations"]]
EVERY_KIND += KINDS["together"]
LONG = row("Mira left. " + "The drill broke. " * 30 + "Nils came.", entities={"person": ["Mira", "Nils"]})
CLASSES = [{"text": text, "text_pair": TEXTS[0], "label": "abc"[index % 3]} for index, text in enumerate(TEXTS)]
LABEL_SETS = [{"text": text, "label": list("abc"[: index % 4])} for index, text in enumerate(TEXTS)]
NUMBERS = [{"text": text, "label": index * 1.5} for index, text in enumerate(TEXTS)]
CHOICES = [
    {"context": text, "question": "Who?", "choices": TEXTS[: 2 + index % 2], "label": index % 2}
    for index, text in enumerate(TEXTS)
]
PAIRS = [{"source": text, "target": " ".join(text.split()[: 1 + index % 3])} for index, text in enumerate(TEXTS)]
CHATS = [
    {"messages": [{"role": "user", "content": pair["source"]}, {"role": "assistant", "content": pair["target"]}]}
    for pair in PAIRS
]

WINDOWS = {"extraction.windows": True, "model.max_length": 128, "extraction.window_overlap": 4}
TAG_WINDOWS = {"model.max_length": 24, "token_classification.window_overlap": 4}
WRITES = {"seq2seq.max_new_tokens": 4, "seq2seq.label_smoothing": 0.1}
NEW = {"seq2seq": {"width": 16, "encoder_layers": 1, "decoder_layers": 1, "tokenizer": {"size": 300}}} | WRITES
ANSWERS = {"causal_lm.generate": True, "causal_lm.max_new_tokens": 4}
LORA = {"train.lora.rank": 2}
# For each task and case: the fixture that builds the model and its arguments, the rows, and the job's keys.
CASES = {
    "extraction": {
        "spans": (("checkpoint", "deberta-v2"), EVERY_KIND, {"extraction.relation_instances": 2}),
        "windows": (("encoder", "modernbert"), [LONG, *KINDS["relations"]], WINDOWS | {"extraction.guided": True}),
        "boundary": (("boundary",), EVERY_KIND, {}),
    },
    "token_classification": {"windows": (("encoder", "bert"), example_rows("train", 6), TAG_WINDOWS)},
    "classification": {
        "single": (("encoder", "roberta"), CLASSES, {"classification.class_weights": "balanced"}),
        "multi": (("encoder", "mpnet"), LABEL_SETS, {"classification.class_weights": "balanced"}),
        "lora": (("encoder", "bert"), CLASSES, LORA),
    },
    "regression": {"standardized": (("encoder", "distilbert"), NUMBERS, {"regression.standardize": True})},
    "multiple_choice": {"uneven": (("encoder", "bert"), CHOICES, {})},
    "seq2seq": {
        "t5": (("t5",), PAIRS, WRITES),
        "transformer": (("new", "transformer"), PAIRS, NEW | {"seq2seq.beams": 2}),
        "lstm": (("new", "lstm"), PAIRS, NEW | {"seq2seq.beams": 2}),
    },
    "embedding": {"mined": (("encoder", "bert"), queries.PAIRS[:6], {"mining.negatives": 1})},
    "reranking": {"labelled": (("encoder", "bert"), queries.CANDIDATES, {})},
    "preference": {"llama": (("decoder", "llama"), queries.PREFERENCES[:6], {"causal_lm.max_new_tokens": 4})},
    "causal_lm": {
        "llama": (("decoder", "llama"), CHATS, ANSWERS),
        "qwen3": (("decoder", "qwen3"), CHATS, ANSWERS),
        "gemma": (("decoder", "gemma3_text"), CHATS, ANSWERS),
        "padded": (("decoder", "bloom"), CHATS, ANSWERS),
        "lora": (("decoder", "llama"), CHATS, ANSWERS | LORA),
    },
}
STEPS = {"train.max_steps": 3, "train.batch_size": 4, "train.log_every": 1, "train.eval_at_start": False}
STEPS |= {"train.eval_every": 3, "train.save_every": 3, "train.encoder_lr": 1e-3, "model.dropout": 0.0}
PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


@pytest.fixture(scope="module")
def child():
    """Runs a function in the one process that has the device, which is the function's first argument."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _register) as pool:
        yield lambda function, *arguments: pool.submit(_call, function, *arguments).result()


def _register():
    global _device
    torch.set_num_threads(1)
    _device = second_device.register()


def _call(function, *arguments):
    return function(_device, *arguments)


@pytest.fixture(scope="module")
def model(encoder, checkpoint, boundary, t5, tmp_path_factory):
    tokenizer = build_decoder_tokenizer()
    builders = {
        "encoder": encoder,
        "checkpoint": checkpoint,
        "boundary": boundary,
        "t5": lambda: t5,
        "new": str,
        "decoder": lambda family: save_decoder(tmp_path_factory.mktemp(family), family, tokenizer),
    }
    return lambda kind, *arguments: builders[kind](*arguments)


@contextmanager
def computing_on(device):
    """A stage that fell back to the CPU would give the CPU's results too."""
    second_device.calls.clear()
    yield
    assert device == CPU or any(second_device.calls[each] for each in PRODUCTS)


def train_test_and_predict(device, job, rows):
    run, world, events = make_run(job), World(device), []
    with computing_on(device):
        if device != CPU:  # The CPU's run is unbroken, so a faulty resume shows.
            fit_until(1, run, world)
        trainer = fit(run, world, events.append)
    assert trained_steps(events) == ([1, 2, 3] if device == CPU else [2, 3])
    trainer.release()
    export_model(run, world, trainer.progress, run.folder)
    with computing_on(device):
        result = evaluate_export(run, world, trainer.progress)
    with computing_on(device):
        predict = Predictor(open_trained(str(run.folder.model), {}), device)
        predicted = predict([Line("row", json.dumps(each).encode()) for each in rows])
    assert all("prediction" in each for each in predicted), predicted
    return {
        "curve": curve(run.folder),
        "validation": result["validation"],
        "test": result["test"],
        "tested": read_jsonl(run.folder.predictions),
        "predicted": predicted,
    }


def to_rounding(value):
    if isinstance(value, dict):
        return {key: to_rounding(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(to_rounding, value))
    return pytest.approx(value, rel=1e-3, abs=2e-4) if isinstance(value, float) else value


def test_every_task_has_a_case():
    assert {task for task, cases in CASES.items() if cases} == TASKS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "case"), [(task, case) for task in TASKS for case in CASES.get(task, ())])
def test_it_trains_resumes_tests_and_predicts_as_on_the_cpu(child, model, tmp_path, task, case):
    recipe, rows, values = CASES[task][case]
    job = make_job(tmp_path, model(*recipe), STEPS | {"task": task} | values, train=rows, validation=rows, test=rows)
    expected = train_test_and_predict(CPU, job, rows)
    assert child(train_test_and_predict, job.replace({"name": "second"}), rows) == to_rounding(expected)


MIXTURES = {
    "sum": lambda own, cpu: own + cpu,
    "product": lambda own, cpu: cpu @ own,
    "list": lambda own, cpu: torch.cat([own, cpu]),
    "mask": lambda own, cpu: own.masked_fill(cpu > 0, 0),
    "selection": lambda own, cpu: own.index_select(0, cpu.long()),
    "index into the CPU": lambda own, cpu: cpu[own.long()],
    "scalar in place": lambda own, cpu: cpu.sum().add_(own.sum()),
    "layer": lambda own, cpu: torch.nn.Linear(2, 2)(own),
}


def mix(device, name):
    values = torch.ones(2)
    return MIXTURES[name](values.to(device), values)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_the_device_refuses_a_cpu_tensor(child, name):
    mix(CPU, name)
    with pytest.raises(RuntimeError, match="expected all tensors on second"):
        child(mix, name)
