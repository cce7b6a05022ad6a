"""What Ray runs first in each process of a submitted job. It is sent as a module of its own, and imports no raytrain.

It sets `HF_TOKEN`. Ray puts a runtime environment's variables on a command line and shows them in its Jobs API, and
it leaves a job's files on each node's disk. So the token travels as a one-time pad in a variable, and its cipher in
a file. Neither tells anything alone.
"""

import json
import os
import pkgutil
import platform
import secrets
import sys
from importlib import metadata
from pathlib import Path

MODULE = "raytrain_setup_hook"
_PAD, _CIPHER = "RAYTRAIN_PAD", f"{MODULE}.bin"
_USERS_HOOK = "RAYTRAIN_USERS_HOOK"


def pack(folder: Path, hub_token: str | None, users_hook: str | None) -> dict[str, str]:
    """Puts this module in the job's folder. Returns the variables that it needs there."""
    (folder / f"{MODULE}.py").write_bytes(Path(__file__).read_bytes())
    variables = {_USERS_HOOK: users_hook} if users_hook else {}
    if hub_token:
        pad = secrets.token_bytes(len(hub_token.encode()))
        (folder / _CIPHER).write_bytes(_xor(hub_token.encode(), pad))
        variables[_PAD] = pad.hex()
    return variables


def run() -> None:
    os.environ["RAYTRAIN_PYTHON"] = sys.executable  # No other variable names the Python that Ray itself runs on.
    if pad := os.environ.get(_PAD):
        os.environ["HF_TOKEN"] = _xor(Path(__file__).with_name(_CIPHER).read_bytes(), bytes.fromhex(pad)).decode()
    if users_hook := os.environ.get(_USERS_HOOK):  # Ray takes only one hook.
        pkgutil.resolve_name(users_hook)()


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))


if __name__ == "__main__":  # `submit` runs this first, to learn what the cluster has.
    found = {each.name: each.version for each in reversed(list(metadata.distributions())) if each.name}
    print(json.dumps({"python": platform.python_version(), **found}))
