"""Columns from folders such as `lang=en/year=2024`, as Hive, Spark and pyarrow name them. No I/O."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from urllib.parse import unquote

_FOLDER = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # `007` and `01` would lose their zeros


def own_folders(root: str) -> list[str]:
    """Those that end the input folder's own path, as when `input` is one partition."""
    return [*takewhile(_FOLDER.fullmatch, reversed(root.split("/")))][::-1]


def texts_in(folders: Iterable[str]) -> dict[str, str | None]:
    matches = filter(None, map(_FOLDER.fullmatch, folders))
    return {unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches}


def numeric_keys(partitions: Iterable[dict[str, str | None]]) -> list[str]:
    """The keys whose values are all whole numbers."""
    is_numeric: dict[str, bool] = {}
    for partition in partitions:
        for key, text in partition.items():
            fits = text is None or bool(_WHOLE_NUMBER.fullmatch(text))
            is_numeric[key] = is_numeric.get(key, True) and fits
    return [key for key, fits in is_numeric.items() if fits]


def typed(partition: dict[str, str | None], numeric: Collection[str]) -> dict[str, str | int | None]:
    return {
        key: int(text) if key in numeric and text and _WHOLE_NUMBER.fullmatch(text) else text
        for key, text in partition.items()
    }
