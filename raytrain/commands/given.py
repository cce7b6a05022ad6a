"""What a Python caller hands over, in the forms that every function takes."""

import os
from collections.abc import Iterable, Mapping

from raytrain.job import Job
from raytrain.job.keys import Values, dotted_fields
from raytrain.job.yaml_file import parse_override, read_schema
from raytrain.storage.paths import AnyPath, location


def as_values(overrides: Values | Iterable[str] | None) -> Values:
    """Takes dotted keys, whole sections, or `key=value` texts as on the command line."""
    if overrides is None or isinstance(overrides, Mapping):
        return dict(each for key, value in (overrides or {}).items() for each in _by_key(key, value))
    return dict(parse_override(each, Job) for each in ([overrides] if isinstance(overrides, str) else overrides))


def _by_key(key: str, value: object) -> Iterable[tuple[str, object]]:
    """A section sets only the keys that it names."""
    if isinstance(value, Mapping) and value and any(own.startswith(f"{key}.") for own, _ in dotted_fields(Job)):
        return [each for name, member in value.items() for each in _by_key(f"{key}.{name}", member)]
    return [(key, value)]


def as_schema(schema: object) -> object:
    return read_schema(os.fspath(schema)) if isinstance(schema, str | os.PathLike) else schema


def as_sources(data: object, name: str, folder: AnyPath) -> list[str]:
    """Gives the paths that `data` names, or else that of a file in `folder` with its rows."""
    from raytrain.data.inputs import Dataset, as_lines, paths_in, store_lines  # It imports pyarrow and numpy.

    if paths := paths_in(data):
        return paths
    if isinstance(data, Dataset):
        from raytrain.cluster.preparing import store_dataset

        return [location(store_dataset(data, name, folder))]
    return [location(store_lines((line + b"\n" for line in as_lines(data, name)), name, folder))]
