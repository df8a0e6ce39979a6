"""`{name}` in the words of a command. Other braces are left alone, for awk, jq and the shell."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shardfleet.spec.shard import Shard
from shardfleet.text.files import clean_name

BUILT_IN = ("input", "inputs", "output", "scratch", "id")
_NAME = r"\w(?:[\w .-]*\w)?"
_PLACEHOLDER = re.compile(rf"\{{\{{(\w+)\}}\}}|(\$?)\{{({_NAME})\}}")


def placeholders(words: Sequence[str]) -> set[str]:
    return {match[3] for word in words for match in _PLACEHOLDER.finditer(word) if match[3]}


def columns_wanted(words: Sequence[str], arguments: Collection[str]) -> list[str]:
    """The placeholders that only a manifest's column could fill. `${NAME}` is more likely the shell's."""
    names = (match[3] for word in words for match in _PLACEHOLDER.finditer(word) if not match[2])
    return [name for name in dict.fromkeys(names) if name and name not in BUILT_IN and name not in arguments]


def field_for(name: str, fields: Collection[str]) -> str | None:
    """A column may be spelt as its header is, or as its field is."""
    if name in fields:
        return name
    alike = [field for field in fields if clean_name(field) == clean_name(name)]
    return alike[0] if len(alike) == 1 else None


def misspelt(name: str, fields: Iterable[str]) -> str | None:
    """The field that a placeholder which fits none was probably meant for."""
    return next(iter(difflib.get_close_matches(clean_name(name), list(fields), n=1, cutoff=0.8)), None)


def fill(word: str, values: Mapping[str, Any]) -> str:
    def value_of(match: re.Match[str]) -> str:
        escaped, dollar, name = match.groups()
        if escaped:
            return f"{{{escaped}}}"
        if name not in values:
            return match[0]
        return dollar + (values[name] if isinstance(values[name], str) else json.dumps(values[name]))

    return _PLACEHOLDER.sub(value_of, word)


def command_for(words: Sequence[str], arguments: Mapping[str, Any], shard: Shard) -> list[str]:
    used = placeholders(words)
    own: dict[str, str] = {name: name for name in ("input", "output", "scratch", "id") if name in used}
    values = {**shard.fields, **arguments}
    for name in columns_wanted(words, values):
        if (field := field_for(name, shard.fields)) is None:
            continue
        if field in ("input", "id"):
            own[name] = field
        else:
            values[name] = shard.fields[field]
    values |= {name: str(getattr(shard, attribute)) for name, attribute in own.items()}
    return [
        filled
        for word in words
        for filled in (map(str, shard.inputs) if word == "{inputs}" else [fill(word, values)])
    ]
