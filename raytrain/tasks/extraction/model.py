"""What the two architectures share: the encoder, the states that the heads read, and the classifier."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain.job import Extraction
from raytrain.tasks.base_models import EncoderModel
from raytrain.tasks.extraction import guidance
from raytrain.tasks.extraction.collate import Prompts
from raytrain.tasks.extraction.gliner2_compat import Extractor, decode_labels
from raytrain.tasks.extraction.windows import Example
from raytrain.tasks.spans.rows import Answer, Kind


class States(NamedTuple):
    words: Tensor
    fields: Tensor
    counts: Tensor
    labels: Tensor
    label_logits: Tensor


class ExtractionModel(EncoderModel):
    """It has gliner2's weights under gliner2's names. Its heads run once for a micro-batch."""

    classifier: nn.Sequential

    def __init__(self, original: Extractor, settings: Extraction, heads: Mapping[str, nn.Module]) -> None:
        super().__init__(original.encoder)
        for name, child in original.named_children():
            if child is not self.encoder:
                self.add_module(name, heads.get(name, child))
        self._label_weight = 1.0 if settings.like_gliner2 else settings.label_weight
        self._guided = settings.guided and not settings.like_gliner2
        self._pooling = {"mean": "mean", "max": "amax"}.get(original.config.token_pooling)

    @torch.no_grad()
    def init_heads(self, labels_per_task: float) -> None:
        """As gliner2 makes them, they damp their input to almost nothing, and give every span and label even odds."""
        self.classifier[-1].get_parameter("bias").fill_(-math.log(max(labels_per_task - 1, 1)))

    @torch.no_grad()
    def init_guided(self, stand_ins: Mapping[int, int]) -> None:
        """Runs after `init_heads`."""
        guidance.copy_embeddings(self.encoder.get_input_embeddings().weight, stand_ins)
        guidance.amplify_labels(self.classifier)

    def freeze_unused_heads(self, kinds: Set[Kind]) -> None:
        """A head that the corpus never trains would only be worn down by weight decay."""
        serves = {"classifier": "classification", "record_decoder": "structure", "relation_scorer": "relation"}
        for name, head in self.heads().items():
            head.requires_grad_(serves[name] in kinds if name in serves else kinds != {"classification"})

    def _read(self, prompts: Prompts) -> States:
        words, fields, counts, labels = self.encode(prompts.packed).split(prompts.output_sizes)
        if self._pooling:
            pooled = words.new_zeros(sum(prompts.word_counts), words.shape[1])
            index = prompts.token_words[:, None].expand_as(words)
            words = pooled.scatter_reduce(0, index, words, self._pooling, include_self=False)
        return States(words, fields, counts, labels, self.classifier(labels).squeeze(-1).float())

    def _with_guidance(self, loss: Tensor, prompts: Prompts, states: States) -> Tensor:
        if not (self._guided and self.training):  # Not in the validation loss, which stays gliner2's.
            return loss
        markers, targets = prompts.markers, prompts.label_targets
        loss = loss + guidance.marker_loss(markers, states.fields, states.labels, targets)
        return loss + guidance.choice_loss(markers, states.label_logits, targets) * self._label_weight


def answers_of(
    examples: Sequence[Example], of_spans: Iterator[Answer], label_logits: Tensor, threshold: float
) -> list[list[Answer]]:
    """Gives each row's answers. `of_spans` has those to all questions but the classifications, in their order."""
    sizes = [len(each.fields) for example in examples for each in example.questions if each.kind == "classification"]
    logits = iter(label_logits.cpu().split(sizes) if sizes else ())
    return [
        [
            decode_labels(question, next(logits), threshold) if question.kind == "classification" else next(of_spans)
            for question in example.questions
        ]
        for example in examples
    ]
