"""Scores of generated text, from counts that add up over rows."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from raytrain.tasks._task import Counts

NAMES = ("bleu", "chrf", "exact_match", "subtoken_f1")
_SAMPLES = 3
_SAMPLE_LENGTH = 200
_UNITS_PER_NAT = 10**6
"""Counts are whole numbers."""
_HUMP = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def subtokens(text: str) -> list[str]:
    """`parseHTTP_header` has `parse`, `http` and `header`."""
    return re.findall(r"[^\W_]+", _HUMP.sub(" ", text).lower())


class Scorer:
    def __init__(self, bleu_tokenizer: str) -> None:
        # sacrebleu's public calls take a whole corpus at once, so these two private ones are used; a test holds them.
        self._metrics: dict[str, Any] = {"bleu": BLEU(tokenize=bleu_tokenizer, force=True), "chrf": CHRF()}

    def count(self, scored: Sequence[tuple[str, str, str]], surprise: float = 0, tokens: int = 0) -> Counts:
        """`scored` holds each row's source, target and prediction."""
        counts = Counts({("tokens",): tokens})
        counts["surprise",] = round(surprise * _UNITS_PER_NAT) if math.isfinite(surprise) else 0
        for _, target, prediction in scored:
            for name, metric in self._metrics.items():
                [figures] = metric._extract_corpus_statistics([prediction], [[target]])
                counts.update({(name, str(index)): figure for index, figure in enumerate(figures)})
            gold, found = Counter(subtokens(target)), Counter(subtokens(prediction))
            counts.update({("rows",): 1, ("exact",): int(target.split() == prediction.split())})
            counts.update({("shared",): (gold & found).total(), ("subtokens",): gold.total() + found.total()})
        shortened = [[text[:_SAMPLE_LENGTH] for text in texts] for texts in scored]
        counts.update(("sample", *texts) for texts in _samples(shortened))
        return counts

    def metrics(self, counts: Counts) -> dict[str, Any]:
        if not counts["rows",]:
            return {}
        scores = {}
        for name, metric in self._metrics.items():
            size = len(metric._extract_corpus_statistics(["a"], [["a"]])[0])
            scores[name] = metric._compute_score_from_stats([counts[name, str(index)] for index in range(size)]).score
        samples = _samples([key[1:] for key in counts if key[0] == "sample"])
        return scores | {
            "exact_match": counts["exact",] / counts["rows",],
            "subtoken_f1": 2 * counts["shared",] / max(counts["subtokens",], 1),
            "perplexity": math.exp(min(counts["surprise",] / _UNITS_PER_NAT / max(counts["tokens",], 1), 700)),
            "samples": [dict(zip(("source", "target", "prediction"), texts, strict=True)) for texts in samples],
        }


def _samples(scored: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """The same rows at each evaluation, however they are dealt to the workers."""
    return sorted(scored, key=lambda texts: (zlib.crc32(texts[0].encode()), *texts))[:_SAMPLES]
