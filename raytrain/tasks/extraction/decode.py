"""From a micro-batch's scores to each row's answers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from raytrain.tasks.extraction.example import Example
from raytrain.tasks.extraction.gliner2_compat import decode_labels, decode_spans
from raytrain.tasks.extraction.span_index import valid_spans
from raytrain.tasks.extraction.span_model import Scores


def decode(examples: Sequence[Example], scores: Scores, max_width: int, threshold: float) -> Iterator[list[list[Any]]]:
    """For each row and question: the instances found, or the labels with their confidence."""
    label_logits = scores.label_logits.cpu()
    probabilities = scores.span_logits.float().sigmoid().cpu()
    span_questions = zip(scores.asked, scores.blocks, strict=True)
    for example in examples:
        valid = torch.from_numpy(valid_spans(example.word_count, max_width))
        answers: list[list[Any]] = []
        for question in example.questions:
            if question.kind == "classification":
                answers.append(decode_labels(question, label_logits[: len(question.fields)], threshold))
                label_logits = label_logits[len(question.fields) :]
                continue
            (_, fields, instances), block = next(span_questions)
            dense = torch.zeros(*valid.shape, instances, fields)
            if instances:
                dense[valid] = probabilities[block].unflatten(1, (instances, fields))
            answers.append(
                decode_spans(question, dense.permute(2, 3, 0, 1), example.words, example.choice_words, threshold)
            )
        yield answers
