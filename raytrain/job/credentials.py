"""Telling a credential by its name or its look, since a job is stored, logged and sent to trackers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_FREE_FORM = re.compile(r"(^|\.)((task|search|scheduler)_options|scaling\.deepspeed|tune\.callbacks)\.")
"""The user names the keys in these sections."""
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secret|credential|authorization|cookie)s?( value| string| json)?$"
    r"|\b(pwd|bearer|pat)$"
    r"|(api|access|secret|private|account|auth|license|subscription|signing|encryption) ?keys?( id)?$"
    r"|(api|access|auth|hf|session|refresh) ?token$"
)
_IN_OPTIONS = re.compile(r"(key|token|signature)$|\b(sig|sas|auth|jwt|pass)$")
"""A service's options have no vocabulary tokens and no keys to sort by."""
_VOCABULARY = re.compile(
    r"\b(pad|padding|eos|bos|sep|separator|cls|mask|unk|unknown|start|end|stop|special|first|last|blank|space|newline"
    r"|prefix|suffix|label|answer|entity|marker|image|yes|no|true|false|positive|negative|per) token$"
)
_VOCABULARY_VALUE = re.compile(r".{,5}|[<\[].*[>\]]", re.DOTALL)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d+[A-Za-z]+\d)[A-Za-z\d]{12,}|^(sk|pk|rk)[-_]")
_ISSUED = re.compile(
    r"\b(hf_[A-Za-z\d]{20}|sk[-_]([\w-]*[-_])?[A-Za-z\d]{20}|gh[oprsu]_[A-Za-z\d]{20}|github_pat_\w{20}|glpat-[\w-]{20}"
    r"|xox[abprs]-[\w-]{10}|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}|ya29\.[\w.-]{20}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.)"
    r"|^Bearer \S{6,}$|-----BEGIN [A-Z ]*PRIVATE KEY"
)
"""Well-known services issue their keys in these shapes."""
_PASSWORD_IN_URI = re.compile(r"://[^/@\s?]*:(?!\d+[/?])[^@\s]*@")
_USER_IN_URI = re.compile(r"([\w+]+)://([^/@\s?]+)@")
_NAMES_A_USER = re.compile(r"abfss?|wasbs?|(web)?hdfs|viewfs|(git\+)?ssh|s?ftp|(postgres(ql)?|mysql)(\+\w+)?")
"""In these schemes, the word before an `@` is a container or a login."""
_URI_OPTIONS = re.compile(r"://[^\s?#]*([?#]\S*)")
_ASSIGNED = re.compile(r"([\w-]+)=[^\s&;]")


def find_credentials(value: object, key: str = "") -> Iterator[str]:
    """Yields the dotted key of each credential in a job's nested or dotted values. A list goes by its own key."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from find_credentials(member, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from find_credentials(member, key)
    elif value not in (None, "") and not isinstance(value, bool) and _is_credential(key, str(value)):
        yield key


def without_credentials(section: Mapping[str, Any], key: str) -> dict[str, Any]:
    kept = {
        name: without_credentials(member, f"{key}.{name}") if isinstance(member, Mapping) else member
        for name, member in section.items()
    }
    return {name: member for name, member in kept.items() if not any(find_credentials(member, f"{key}.{name}"))}


def refuse_credentials(values: object) -> None:
    """Raises a `ValueError` that names the key and not its value."""
    if key := next(find_credentials(values), None):
        own = "and have your task read it from os.environ"
        example = own if "task_options" in key else "as in AWS_SECRET_ACCESS_KEY or HF_TOKEN"
        raise ValueError(
            f"{key}: a job is stored and shown, so it may hold no credentials; set it in the environment, {example}"
        )


def _is_credential(key: str, text: str) -> bool:
    name = _spelled(key.rpartition(".")[2])
    if _ISSUED.search(text) or _is_in_uri(text):
        return True
    if key.startswith("storage_options."):
        return _names_secret_option(name)
    if not _FREE_FORM.search(key):
        return False
    if any(_ALWAYS.search(each) for each in (name, *map(_spelled, _ASSIGNED.findall(text)))):
        return True
    if re.search(r"\btoken$", name):
        return not (_VOCABULARY.search(name) or _VOCABULARY_VALUE.fullmatch(text))
    return bool(_IN_OPTIONS.search(name) and _RANDOM.search(text))


def _is_in_uri(text: str) -> bool:
    users = _USER_IN_URI.findall(text)
    options = (name for query in _URI_OPTIONS.findall(text) for name in _ASSIGNED.findall(query))
    return (
        bool(_PASSWORD_IN_URI.search(text))
        or any(user != "anonymous" and not _NAMES_A_USER.fullmatch(scheme.lower()) for scheme, user in users)
        or any(_names_secret_option(_spelled(name)) for name in options)
    )


def _names_secret_option(name: str) -> bool:
    return bool(_ALWAYS.search(name) or _IN_OPTIONS.search(name))


def _spelled(name: str) -> str:
    """Returns the name in plain words, as `api key` for `apiKey`, `API_KEY` and `api-key2`."""
    return " ".join(_WORDS.findall(name)).lower()
