"""What each release stored, and what it made of it. `make_fixtures.py` tells how both came about."""

import hashlib
import json
import tarfile
from contextlib import contextmanager
from pathlib import Path

import orjson
import pytest

FORMATS = (1, 2)
ROOT_MARK = b"@ROOT@"
"""Stands for the folder that the archive is unpacked in, wherever the release wrote an absolute path."""


def read_json(path):
    return json.loads(Path(path).read_bytes())


def _file(name, version):
    return Path(__file__).parent / f"format{version}" / name


def read(name, version=1):
    return read_json(_file(name, version))


def unpack(folder, version=1):
    """The stored jobs name their files relative to `folder`, so they are run from there."""
    with tarfile.open(_file("stored.tar.xz", version)) as archive:
        for member in archive:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read().replace(ROOT_MARK, bytes(folder)))


def corpus_key(corpus):
    """The name that the release would give the prepared corpus, for the data files as they now lie.

    It depends on their places and times, which no copy keeps.
    """
    stamps = {}
    for split, name in corpus["files"].items():
        path, status = Path(name), Path(name).stat()
        times = [status.st_mtime_ns, status.st_ctime_ns]
        stamps[split] = [[0, ascii(path), ascii(path.absolute()), status.st_size, times]]
    return hashlib.sha256(orjson.dumps([1, 4 * 2**20, stamps, *corpus["settings"]])).hexdigest()[:16]


def adopt_corpus(corpus, storage):
    """Puts the stored corpus where the release would have left it, had it run in this folder."""
    cache = Path(storage, ".prepared")
    cache.mkdir(exist_ok=True)
    return Path(corpus["folder"]).rename(cache / corpus_key(corpus))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def steps_of(folder):
    """What `metrics.jsonl` says of each step, less the timings."""
    names = ("step", "loss", "grad_norm", "encoder_lr", "head_lr", "rows_per_step", "validation")
    lines = read_lines(Path(folder, "metrics.jsonl"))
    return [{name: line[name] for name in names if name in line} for line in lines]


@contextmanager
def going_on(folder, expected):
    """Holds every step of the run or sweep that is resumed meanwhile to those of the release, left undisturbed."""
    before = {path: read_lines(path) for path in folder.rglob("metrics.jsonl")}
    assert before
    yield
    for path, lines in before.items():  # With their timings, which would differ had any step been trained again.
        assert read_lines(path)[: len(lines)] == lines != [], path
    assert_holds({each: steps_of(folder / each) for each in expected["steps"]}, expected["steps"], "the steps")


def assert_holds(found, expected, where="the result"):
    """Equal but for added keys, and for the rounding of another CPU."""
    if isinstance(expected, dict):
        assert isinstance(found, dict), where
        assert not expected.keys() - found.keys(), where
        assert expected or not found, where
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{where}[{index}]")
    else:
        wanted = pytest.approx(expected, rel=1e-4, abs=2e-6) if isinstance(expected, float) else expected
        assert found == wanted, f"{where}: {found!r}, not {expected!r}"
