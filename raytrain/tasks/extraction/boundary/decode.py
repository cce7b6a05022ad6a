"""From a boundary model's scores to the answers that gliner2 gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from raytrain.tasks.extraction.boundary.model import ScoredPairs, Scores
from raytrain.tasks.extraction.gliner2_compat import BoundaryDecoder, HeadSettings, Pair, Source
from raytrain.tasks.extraction.model import answers_of
from raytrain.tasks.extraction.windows import Example
from raytrain.tasks.spans.rows import Answer


def decode(examples: Sequence[Example], scores: Scores, source: Source, threshold: float) -> list[list[Answer]]:
    head, found = source.head, scores.mentions
    decoder = BoundaryDecoder(head, threshold, *found.candidates[:3], *found[2:4], found.choice_logits)

    def of_spans() -> Iterator[Answer]:
        records, pairs, relations = iter(scores.records), _likely(scores.relations, head, threshold), 0
        for row, example in enumerate(each for each in examples if each.span_questions):
            first, text = 0, (example.words, example.choice_words)
            for question in example.span_questions:
                if question.kind != "relation":
                    own = next(records) if question.record and head.enable_records else None
                    yield decoder.instances(question, row, first, own, *text)
                elif len(question.fields) > 1:
                    yield decoder.relations(pairs[relations], *text)
                    relations += 1
                else:
                    yield []
                first += len(question.fields)

    return answers_of(examples, of_spans(), scores.label_logits / head.classification_temperature, threshold)


def _likely(scored: ScoredPairs | None, head: HeadSettings, threshold: float) -> dict[int, list[Pair]]:
    """Lists the pairs that pass the threshold, by the number of their relation."""
    pairs: dict[int, list[Pair]] = defaultdict(list)
    if scored:
        chances = (scored.logits / head.relation_temperature).sigmoid()
        columns = (each[chances >= threshold].tolist() for each in (*scored.pairs, chances, scored.role_chances))
        for relation, spans, chance, roles in zip(*columns, strict=True):
            pairs[relation].append(Pair(chance, (*spans[:2], roles[0]), (*spans[2:], roles[1])))
    return pairs
