"""Keeping secrets out of text that came from a provider, a machine or a handler."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from shardfleet.model.text import printable, without_passwords

OWN_SECRETS = ("SHARDFLEET_AMQP_URL", "SHARDFLEET_REDIS_URL", "SHARDFLEET_SECRET", "SHARDFLEET_NOTIFY")
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^:/@\s]*:([^\s,]*)@")
_SHORTEST = 8


def secrets_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Each value that looks secret, with the name of its variable."""
    found = {}
    for name, value in environment.items():
        if _SECRET_NAME.search(name) and not value.startswith("/"):
            found[value] = name
        if name == "SHARDFLEET_NOTIFY":  # such a URL is its own password
            found |= dict.fromkeys(value.replace(",", " ").split(), name)
        for password in _URL_PASSWORD.findall(value):
            found[password] = found[unquote(password)] = name
    return {value: name for value, name in found.items() if len(value) >= _SHORTEST}


def redact(text: str, forwarded: Mapping[str, str] | None = None) -> str:
    """`text` without this process's secrets, and without any value that was `forwarded` to a machine."""
    hidden = {*secrets_in(os.environ), *secrets_in(forwarded or {})}
    hidden.update(
        value
        for name, value in (forwarded or {}).items()
        if len(value) >= _SHORTEST and not name.startswith("SHARDFLEET_")
    )
    return _without(hidden, text)


def fit_for_a_log(text: str) -> str:
    """A handler's words, with no password of ours and nothing that steers a terminal."""
    if not text:
        return text
    ours = {name: os.environ.get(name, "") for name in OWN_SECRETS}
    return _without(secrets_in(ours), printable(text))


def _without(hidden: Iterable[str], text: str) -> str:
    for value in sorted(hidden, key=len, reverse=True):
        text = text.replace(value, "***")
    return without_passwords(text)
