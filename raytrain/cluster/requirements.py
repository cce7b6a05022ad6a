"""Comparing what a cluster has installed with what raytrain needs for a job."""

from collections.abc import Mapping
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from raytrain.errors import UserError
from raytrain.job import Job

_IN_EVERY_RUN = {"ray", "torch", "transformers"}


def check_installed(installed: Mapping[str, str], job: Job) -> str | None:
    """`installed` has each package's version, and `python`'s. What the job may do without gives a warning."""
    have, own = {canonicalize_name(name): version for name, version in installed.items()}, metadata.metadata("raytrain")
    if not SpecifierSet(python := own["Requires-Python"]).contains(installed["python"]):
        raise UserError(f"the cluster has Python {installed['python']}, and raytrain needs {python}; start it on that")
    extras = {
        "deepspeed": job.scaling.strategy.startswith("zero"),
        "wandb": job.track.wandb,
        "mlflow": job.track.mlflow,
    }
    wanted = [{"extra": name, "sys_platform": "linux"} for name, is_used in extras.items() if is_used]
    lacking: dict[Requirement, str | None] = {}
    for each in map(Requirement, own.get_all("Requires-Dist") or ()):
        version = have.get(canonicalize_name(each.name))
        is_needed = not each.marker or any(map(each.marker.evaluate, wanted))
        if is_needed and not (version and each.specifier.contains(version, prereleases=True)):
            lacking[each] = version
    if not lacking:
        return None
    names = {each: f"{each.name}{each.specifier}" for each in lacking}
    text = "the cluster lacks what raytrain needs:" + "".join(
        f"\n  {name}: it has {lacking[each] or 'none'}" for each, name in names.items()
    )
    if any(each.name == "ray" for each in lacking):
        raise UserError(f"{text}\nInstall these on every node, and start Ray again.")
    text += (
        "\nInstall these on every node, or give --runtime-env a file with this line:"
        f"\n  pip: [{', '.join(map(repr, names.values()))}]"
    )
    if any(each.name in _IN_EVERY_RUN or each.marker for each in lacking):
        raise UserError(text)
    return f"Warning: {text}"
