import gc
import os
import signal
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch

from raytrain.cluster.session import connected, fork_server
from raytrain.tasks.extraction.boundary.settings import PUBLISHED
from tests.rigs import models

torch.set_num_threads(1)  # The models are tiny, and the other core has tests of its own.

_RAY_FIXTURES = {"cluster", "nodes"}
_LONGEST_FIRST = [
    "test_hosts",
    "test_autoscaler",
    "test_nodes",
    "test_readme",
    "test_sweep",
    "test_cluster",
    "test_release",
    "test_report",
]
_CONNECTION = pytest.StashKey[ExitStack]()
_RAY_FOLDER = pytest.StashKey[Path]()


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    startup = str(Path(__file__).parent / "rigs/startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    config.stash[_CONNECTION] = connection = ExitStack()
    config.add_cleanup(connection.close)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Long files go first, so that the workers end together, and tests on `cluster` in a row, so that they share it."""
    for item in items:
        if _RAY_FIXTURES.intersection(item.fixturenames):
            item.add_marker("ray")
        if (mark := item.get_closest_marker("slow")) and item.name.endswith(f"[{mark.kwargs.get('but')}]"):
            item.own_markers.remove(mark)
    sharing = {item.path for item in items if _shares_ray(item)}
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    slow = {item.path for item in items if item.get_closest_marker("slow")}

    def place(item):
        file = item.path
        rank = _LONGEST_FIRST.index(file.stem) if file.stem in _LONGEST_FIRST else len(_LONGEST_FIRST)
        return rank, file not in sharing, file not in with_ray, file not in slow, file, not _shares_ray(item)

    items.sort(key=place)


def pytest_collection_finish():
    gc.freeze()  # Or each run's own `gc.collect()` goes through all that was imported.


def _shares_ray(item):
    return item is not None and "cluster" in item.fixturenames


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ray makes a session folder below `RAY_TMPDIR`, which gives away a start in a child process too."""
    if item.get_closest_marker("ray"):
        return (yield)
    # In /tmp, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        item.stash[_RAY_FOLDER] = Path(folder)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        yield
    finally:
        if not _shares_ray(nextitem):  # raytrain acts otherwise in a process that is connected.
            item.config.stash[_CONNECTION].close()
    if _RAY_FOLDER in item.stash and any(item.stash[_RAY_FOLDER].glob("ray/session_*")):
        pytest.fail("This test started Ray. Give it the `cluster` fixture, or mark it `ray`.", pytrace=False)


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


@pytest.fixture(scope="session")
def boundary(checkpoint):
    """The same for the architecture `boundary`, by default with the settings of the published checkpoints."""
    return lambda family="bert", head=PUBLISHED: checkpoint(
        family, architecture="boundary", boundary_head=(*head.items(),)
    )


@pytest.fixture(scope="module")
def cluster(pytestconfig):
    """An embedded Ray, which stays up from file to file until a test comes that does not ask for it."""
    pytestconfig.stash[_CONNECTION].enter_context(fork_server("extraction", "classification"))
    pytestconfig.stash[_CONNECTION].enter_context(connected())


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return models.save_decoder(folder, "llama", models.build_decoder_tokenizer(), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    models.save_t5(folder)
    return str(folder)
