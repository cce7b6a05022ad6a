from functools import cache

import pytest
import torch

from raytrain.cluster.session import connected
from tests import models

torch.set_num_threads(1)  # The models are tiny, and the other core has tests of its own.


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a plain encoder of the given family."""
    tokenizer = models.build_tokenizer()

    @cache
    def build(family="bert"):
        folder = tmp_path_factory.mktemp(family)
        models.save_encoder(folder, family, tokenizer)
        return str(folder)

    return build


@pytest.fixture(scope="session")
def checkpoint(encoder, tmp_path_factory):
    """The folder of an untrained GLiNER2 model with the given encoder family and config."""

    @cache
    def build(family="bert", **settings):
        folder = tmp_path_factory.mktemp("checkpoint")
        models.save_checkpoint(folder, encoder(family), **settings)
        return str(folder)

    return build


@pytest.fixture(scope="module")
def cluster():
    with connected():
        yield


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    models.save_t5(folder)
    return str(folder)
