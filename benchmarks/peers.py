"""The peers' own trainers, set up from a job. As a command, this is a peer's whole run.

A key that the job leaves at `auto` gets its starting value, since a peer chooses none from the data.

python -m benchmarks.peers JOB.yaml FOLDER
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raytrain import Job


def train_gliner2(job: Job, folder: Path, *, renames: bool = True) -> None:
    """It renames the entity types in a fifth of the rows, which lengthens its prompts, unless `renames` is off."""
    import torch
    from gliner2 import AutoExtractor, ExtractorConfig
    from gliner2.training.trainer import ExtractorTrainer, TrainingConfig

    from raytrain.tasks.extraction.boundary.settings import PUBLISHED

    job = job.resolved()
    torch.manual_seed(job.train.seed)
    heads = (
        {"architecture": "boundary", "boundary_head": PUBLISHED} if job.extraction.architecture == "boundary" else {}
    )
    model = AutoExtractor.from_config(ExtractorConfig(model_name=job.model.name, **heads))
    if not renames:
        model.processor.sampling_config.synthetic_entity_label_prob = 0.0
    config = TrainingConfig(
        output_dir=str(folder / "trainer"),
        num_epochs=job.train.epochs,
        batch_size=job.train.batch_size,
        encoder_lr=job.train.encoder_lr,
        task_lr=job.train.head_lr,
        seed=job.train.seed,
        fp16=False,
        bf16=False,
        eval_strategy="no",
        save_total_limit=1,
        logging_steps=job.train.log_every,
        num_workers=0,
        pin_memory=False,
        log_proposal_metrics=False,
    )
    ExtractorTrainer(model, config).train(_rows(job))
    model.save_pretrained(str(folder))
    if job.data.test:
        _answer_test_split(model.eval(), job)


def _answer_test_split(model: Any, job: Job) -> None:
    outputs = [row["output"] for row in _rows(job)]
    schema = model.create_schema().entities(sorted({name for output in outputs for name in output["entities"]}))
    if relations := {name for output in outputs for relation in output.get("relations", ()) for name in relation}:
        schema = schema.relations(sorted(relations))
    model.batch_extract([row["input"] for row in _rows(job, "test")], schema, batch_size=32)


def train_sequence(job: Job, folder: Path, **arguments: Any) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    job = job.resolved()
    tokenizer = AutoTokenizer.from_pretrained(job.model.name)
    classes, encoded = classified_tokens(job, tokenizer)
    head = {"num_labels": 1} if job.task == "regression" else {"id2label": dict(enumerate(classes))}
    model = AutoModelForSequenceClassification.from_pretrained(job.model.name, **head)
    _fit_encoder(job, folder, model, encoded, arguments, processing_class=tokenizer)


def train_tagger(job: Job, folder: Path, **arguments: Any) -> None:
    from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

    job = job.resolved()
    tokenizer = AutoTokenizer.from_pretrained(job.model.name)
    tags, encoded = tagged_tokens(job, tokenizer)
    model = AutoModelForTokenClassification.from_pretrained(job.model.name, id2label=dict(enumerate(tags)))
    _fit_encoder(job, folder, model, encoded, arguments, data_collator=DataCollatorForTokenClassification(tokenizer))
    tokenizer.save_pretrained(folder)


def tagged_tokens(job: Job, tokenizer: Any, split: str = "train") -> tuple[list[str], list[Any]]:
    """As transformers' `run_ner.py`, which labels each word's first token. raytrain only finds the mentions."""
    from raytrain.tasks.tagging.entities import read_labelled

    types = sorted({entity.label for row in _rows(job) for entity in read_labelled(row, job).entities})
    tags, encoded = ["O", *(f"{prefix}-{name}" for name in types for prefix in "BI")], []
    for row in (read_labelled(each, job) for each in _rows(job, split)):
        tokens = tokenizer(row.text, truncation=True, max_length=job.model.max_length, return_offsets_mapping=True)
        words, labels = tokens.word_ids(), []
        for (start, _), word, before in zip(tokens.pop("offset_mapping"), words, [None, *words], strict=False):
            inside = (
                f"{'BI'[start > each.start]}-{each.label}" for each in row.entities if each.start <= start < each.end
            )
            labels.append(-100 if word in (None, before) else tags.index(next(inside, "O")))
        encoded.append({**tokens, "labels": labels})
    return tags, encoded


def classified_tokens(job: Job, tokenizer: Any, split: str = "train") -> tuple[list[str], list[Any]]:
    splits = [each for each in ("train", "validation", "test") if getattr(job.data, each)]
    classes = sorted({row["label"] for each in splits for row in _rows(job, each)})
    return classes, [
        {
            **tokenizer(row["text"], row.get("text_pair"), truncation=True, max_length=job.model.max_length),
            "label": float(row["label"]) if job.task == "regression" else classes.index(row["label"]),
        }
        for row in _rows(job, split)
    ]


def _fit_encoder(
    job: Job, folder: Path, model: Any, rows: list[Any], arguments: dict[str, Any], **collation: Any
) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    groups = [
        {"params": model.base_model.parameters(), "lr": job.train.encoder_lr},
        {"params": model.classifier.parameters(), "lr": job.train.head_lr},
    ]
    optimizers = torch.optim.AdamW(groups, weight_decay=job.train.weight_decay, fused=True), None
    settings = TrainingArguments(**_arguments(job, folder), **arguments)
    Trainer(model, settings, train_dataset=rows, optimizers=optimizers, **collation).train()
    model.save_pretrained(folder)


def train_seq2seq(job: Job, folder: Path, **arguments: Any) -> None:
    import transformers

    job = job.resolved()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model.name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.model.name)
    encoded = [tokenizer(job.seq2seq.prefix + row["source"], text_target=row["target"]) for row in _rows(job)]
    arguments |= {"learning_rate": job.train.encoder_lr}
    settings = transformers.Seq2SeqTrainingArguments(**_arguments(job, folder), **arguments)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    transformers.Seq2SeqTrainer(model, settings, collator, encoded).train()
    model.save_pretrained(folder)


def _arguments(job: Job, folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder / "trainer"),
        "num_train_epochs": job.train.epochs,
        "per_device_train_batch_size": job.train.batch_size,
        "warmup_steps": job.train.warmup,
        "seed": job.train.seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def _rows(job: Job, split: str = "train") -> list[Any]:
    return [json.loads(line) for line in Path(getattr(job.data, split)[0]).read_bytes().splitlines()]


PEERS: dict[str, Callable[..., None]] = {
    "extraction": train_gliner2,
    "token_classification": train_tagger,
    "classification": train_sequence,
    "regression": train_sequence,
    "seq2seq": train_seq2seq,
}

if __name__ == "__main__":
    given = Job.load(sys.argv[1])
    PEERS[given.task](given, Path(sys.argv[2]))
