"""Keeping secrets out of text that is stored or shown."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from shardfleet.text.display import printable
from shardfleet.text.passwords import MASK, without_passwords
from shardfleet.text.secret_names import is_secret_name

OWN_SECRETS = ("SHARDFLEET_AMQP_URL", "SHARDFLEET_REDIS_URL", "SHARDFLEET_SECRET", "SHARDFLEET_NOTIFY")
_URL_PASSWORD = re.compile(r"://[^:/@\s]*:([^\s,]*)@")
_OPTION = re.compile(r"--?([\w-]+)(?:=(.*))?", re.DOTALL)
_HARMLESS_NAME = re.compile("(?i)(eos|bos|pad|unk|sep|cls|mask|stop)_token|(sort|text|id|group|join)_key")
_SHORTEST = 6  # a shorter value would be found in any text
_given: set[str] = set()  # secrets that this process has been given in some other way than its environment


def secrets_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Each value that looks secret, with the name of its variable."""
    found = {}
    for name, value in environment.items():
        if is_secret_name(name) and not (value.startswith("/") and os.path.lexists(value)):
            found[value] = name
        if name == "SHARDFLEET_NOTIFY":  # such a URL is its own password
            found |= dict.fromkeys(value.replace(",", " ").split(), name)
        if "@" in value:
            for password in _URL_PASSWORD.findall(value):
                found[password] = name
                found[unquote(password)] = name
    return {value: name for value, name in found.items() if len(value) >= _SHORTEST}


def secrets_among(value: Any, name: str = "") -> set[str]:
    """The secrets in a run's params or a command's words, known by their names."""
    if isinstance(value, Mapping):
        return {secret for key, item in value.items() for secret in secrets_among(item, str(key))}
    if isinstance(value, list | tuple):
        return {secret for key, item in _named_words(value, name) for secret in secrets_among(item, key)}
    if not isinstance(value, str):
        return set()
    is_harmless = _HARMLESS_NAME.search(name)
    names_a_column = name.lower().endswith("key") and re.fullmatch("[a-z_.]+", value)
    if is_harmless or names_a_column:
        name = ""  # it may still be a URL with a password
    return set(secrets_in({name: value}))


def _named_words(words: Iterable[Any], name: str) -> Iterable[tuple[str, Any]]:
    """`--api-key X` and `--api-key=X` give X that name."""
    after_option = ""
    for word in words:
        option = _OPTION.fullmatch(word) if isinstance(word, str) else None
        yield (option[1], option[2]) if option else (after_option or name, word)
        after_option = option[1] if option and option[2] is None else ""


def keep_secret(values: Iterable[str]) -> None:
    """Have `redact` hide these too, for as long as the process lasts."""
    _given.update(values)


def redact(text: str, forwarded: Mapping[str, str] | None = None) -> str:
    """`text` without this process's secrets, and without any value that was `forwarded` to a machine."""
    return without_passwords(without_values(text, forwarded))


def without_values(text: str, forwarded: Mapping[str, str] | None = None) -> str:
    hidden = {*_given, *secrets_in(os.environ), *secrets_in(forwarded or {})}
    hidden.update(
        value
        for name, value in (forwarded or {}).items()
        if len(value) >= _SHORTEST + 2 and not name.startswith("SHARDFLEET_")
    )
    for value in sorted(hidden, key=len, reverse=True):
        for spelling in (value, value.strip(), quote(value, safe=""), repr(value)[1:-1]):
            if spelling:
                text = text.replace(spelling, MASK)
    return text


def redact_values(value: Any) -> Any:
    """JSON's values, with every text in them redacted."""
    if isinstance(value, Mapping):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def fit_for_a_log(text: str) -> str:
    """A handler's words, with no secret and nothing that steers a terminal."""
    return redact(printable(text)) if text else text
