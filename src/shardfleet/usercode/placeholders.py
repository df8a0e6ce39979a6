"""`{name}` in the words of a command. Other braces are left alone, for awk, jq and the shell."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardfleet.spec.shard import Shard
from shardfleet.text.files import clean_name

BUILT_IN = ("input", "inputs", "output", "scratch", "id")
_NAME = r"\w(?:[\w .-]*\w)?"
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<escaped>\w+)\}}\}}|(?P<dollar>\$?)\{{(?P<name>{_NAME})\}}")


def placeholders(words: Sequence[str]) -> set[str]:
    return {match["name"] for match in _matches(words) if match["name"]}


def _matches(words: Sequence[str]) -> Iterator[re.Match[str]]:
    for word in words:
        yield from _PLACEHOLDER.finditer(word)


def columns_wanted(words: Sequence[str], arguments: Collection[str]) -> list[str]:
    """The placeholders that only a manifest's column could fill. `${NAME}` is more likely the shell's."""
    names = dict.fromkeys(match["name"] for match in _matches(words) if match["name"] and not match["dollar"])
    return [name for name in names if name not in BUILT_IN and name not in arguments]


def field_for(name: str, fields: Collection[str]) -> str | None:
    """The field that a placeholder names. It may be spelt as the column's header is, or as the field is."""
    if name in fields:
        return name
    alike = [field for field in fields if clean_name(field) == clean_name(name)]
    return alike[0] if len(alike) == 1 else None


def misspelt(name: str, fields: Iterable[str]) -> str | None:
    """The field that a placeholder which fits none was probably meant for."""
    return next(iter(difflib.get_close_matches(clean_name(name), list(fields), n=1, cutoff=0.8)), None)


def fill(word: str, values: Mapping[str, Any]) -> str:
    def value_of(match: re.Match[str]) -> str:
        if match["escaped"]:
            return "{" + match["escaped"] + "}"
        if match["name"] not in values:
            return match[0]
        value = values[match["name"]]
        return match["dollar"] + (value if isinstance(value, str) else json.dumps(value))

    return _PLACEHOLDER.sub(value_of, word)


def command_for(words: Sequence[str], arguments: Mapping[str, Any], shard: Shard) -> list[str]:
    """The command's words, filled in for one shard."""
    values = {**shard.fields, **arguments}
    for name in columns_wanted(words, values):
        field = field_for(name, shard.fields)
        if field in ("input", "id"):
            values[name] = str(getattr(shard, field))
        elif field is not None:
            values[name] = shard.fields[field]
    for name in placeholders(words) & {"input", "output", "scratch", "id"}:
        values[name] = str(getattr(shard, name))
    command: list[str] = []
    for word in words:
        if word == "{inputs}":
            command += map(str, shard.inputs)
        else:
            command.append(fill(word, values))
    return command
