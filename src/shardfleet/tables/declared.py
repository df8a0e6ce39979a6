"""Arrow types as a run file writes them."""

import re
from collections.abc import Mapping

import pyarrow as pa

from shardfleet.spec.errors import UsageError
from shardfleet.spec.row_keys import MEDIA
from shardfleet.tables.media import MEDIA_TYPE
from shardfleet.text.display import one_line

_TOKEN = re.compile(r"\s*([<>,:]|\[\d+\]|[^\s<>,:\[]+(?:\[[a-z]+(?:,\s*tz=[^\]]+)?\])?)")
_ZONED = re.compile(r"timestamp\[([a-z]+),\s*tz=([^\]]+)\]")
_NESTED = ("list", "large_list", "fixed_size_list", "struct", "map")


def parse_types(declared: Mapping[str, str]) -> dict[str, pa.DataType]:
    """Arrow's own spellings, and the shorter `list<float32>` and `list<float32>[384]`."""
    types = {}
    for name, text in declared.items():
        if text.strip().lower() in MEDIA:
            types[name] = MEDIA_TYPE
            continue
        tokens = [*_TOKEN.findall(text), ""][::-1]
        try:
            types[name] = _parse(tokens)
            _expect(tokens, "")
        except (ValueError, TypeError, IndexError):
            raise UsageError(
                f"`rows.types` gives `{one_line(name)}` the type {text!r:.80}, which is not one.",
                "Write such as string, int64, float32, bool, binary, timestamp[us], timestamp[us, tz=UTC], "
                "list<string>, list<float32>[384], map<string, double>, struct<code: string, at: int64>, "
                "image or audio.",
            ) from None
    return types


def _expect(tokens: list[str], token: str) -> None:
    if tokens.pop() != token:
        raise ValueError(token)


def _parse(tokens: list[str]) -> pa.DataType:
    """Take one type off the end of `tokens`, which are in reverse."""
    word = tokens.pop()
    if zoned := _ZONED.fullmatch(word):
        return pa.timestamp(zoned[1], zoned[2])
    word = word.lower()
    if word not in _NESTED:
        return pa.type_for_alias(word)
    fields = _parse_fields(tokens)
    if word == "struct":
        return pa.struct(fields)
    if word == "map":
        [(_, keys), (_, values)] = fields
        return pa.map_(keys, values)
    [(_, items)] = fields
    if tokens[-1].startswith("["):
        return pa.list_(items, int(tokens.pop()[1:-1]) or -1)
    return pa.large_list(items) if word == "large_list" else pa.list_(items)


def _parse_fields(tokens: list[str]) -> list[tuple[str, pa.DataType]]:
    _expect(tokens, "<")
    fields = []
    while True:
        name = ""
        if tokens[-2] == ":":
            name = tokens.pop()
            tokens.pop()
        fields.append((name, _parse(tokens)))
        if tokens[-1] != ",":
            _expect(tokens, ">")
            return fields
        tokens.pop()
