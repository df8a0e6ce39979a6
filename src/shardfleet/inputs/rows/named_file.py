"""Where the file is that a row names."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from shardfleet.spec.row_keys import fill_from
from shardfleet.text import locations


class FetchError(Exception):
    """A row's file cannot be had. `refused` is the row's own fault; the other kinds may be an outage."""

    def __init__(self, kind: Literal["refused", "missing", "unreachable"], text: str) -> None:
        super().__init__(text)
        self.kind = kind


def location_named_by(row: Mapping[str, Any], template: str, table: str) -> str:
    """`table` is the location of the row's own file. Raises FetchError."""
    try:
        named = fill_from(template, row).strip()
        urlsplit(named)
    except ValueError as error:
        raise FetchError("refused", f"It names no file: {error}.") from None
    location = locations.resolve(named, locations.split(table)[0])
    if "\0" in named or not locations.may_name(table, location):
        raise FetchError("refused", f"A table from a URL cannot name {locations.shown(named)!r:.200}.")
    return location
