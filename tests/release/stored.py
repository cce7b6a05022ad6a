"""What the first release stored, and what it made of it. `make_fixtures.py` tells how both came about."""

import hashlib
import json
import tarfile
from pathlib import Path

import orjson
import pytest

FOLDER = Path(__file__).parent / "format1"
ROOT_MARK = b"@ROOT@"
"""Stands for the folder that the archive is unpacked in, wherever the release wrote an absolute path."""


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read(name):
    return read_json(FOLDER / name)


def unpack(folder):
    """The stored jobs name their files relative to `folder`, so they are run from there."""
    with tarfile.open(FOLDER / "stored.tar.xz") as archive:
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
