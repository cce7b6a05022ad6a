"""Rows for embedding, reranking and preference, and the library that the first two are compared with."""

import sys
from contextlib import contextmanager

import pytest

from tests.rigs.samples import ROOT, example_rows

TEXTS = list(dict.fromkeys(each["input"] for each in example_rows("train", 80)))
PAIRS = [{"query": " ".join(text.split()[-4:]), "positive": text} for text in TEXTS[:15]]
TRIPLETS = [pair | {"negative": TEXTS[20 + index]} for index, pair in enumerate(PAIRS)]
SCORED = [{"sentence1": TEXTS[index], "sentence2": TEXTS[-index], "score": index % 5 / 4} for index in range(1, 16)]
CANDIDATES = [
    {"query": pair["query"], "document": TEXTS[index + 7 * rank], "label": int(rank == 0)}
    for rank in range(4)
    for index, pair in enumerate(PAIRS[:5])
    if rank < 2 + index % 3
]
"""A query's rows do not follow each other."""
CORPUS = [{"text": text} for text in TEXTS[10:50]]
PREFERENCES = [
    {"prompt": pair["query"], "chosen": f"Well, {pair['positive']}", "rejected": f"Well, {TEXTS[30 + index][:30]}"}
    for index, pair in enumerate(PAIRS)
]


@contextmanager
def sentence_transformers():
    """`make tools` installs it apart, since with SciPy at hand every import of transformers is slower."""
    sys.path.append(folder := str(ROOT / ".peers"))
    try:
        yield pytest.importorskip("sentence_transformers", reason="make tools installs it")
    finally:
        sys.path.remove(folder)
