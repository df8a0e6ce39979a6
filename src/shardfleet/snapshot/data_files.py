"""Tables, archives and media that lie beside a handler are its data, unless the code reads them."""

import mimetypes
import re
from collections.abc import Iterable
from pathlib import PurePath

from shardfleet.tables.formats import plain_suffix

_TABLES = (
    ".arrow", ".avro", ".csv", ".db", ".feather", ".jsonl", ".ndjson", ".orc", ".parquet", ".sqlite", ".tar",
    ".tsv", ".warc", ".xls", ".xlsx",
)  # fmt: skip
_MEDIA = ("image/", "audio/", "video/", "application/pdf")
_WORD = re.compile(r"""([\w.*%}-]+)(["'/]?)""")
_ANY_NAME = re.compile(r"^$|[*%}]")  # before a suffix, as in "*.csv" or f"{language}.csv"


def is_data(path: PurePath) -> bool:
    kind, _ = mimetypes.guess_type(path.name)
    return plain_suffix(path.name) in _TABLES or (kind or "").startswith(_MEDIA)


class Mentions:
    """The files, folders and suffixes that some texts may name. In doubt, a word counts as one."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._suffixes: set[str] = set()
        self.add(texts)

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            for word, closing in _WORD.findall(text):
                stem, dot, suffix = word.rstrip(".").rpartition(".")
                if dot or closing:
                    self._names.add(word.rstrip("."))
                if dot and _ANY_NAME.search(stem):
                    self._suffixes.add(dot + suffix)

    def cover(self, path: PurePath) -> bool:
        """Whether they name the file, one of its folders or its suffix. `path` is from the handler's folder."""
        last_words = {word for part in path.parts for word, _ in _WORD.findall(part)[-1:]}
        return bool(last_words & self._names) or path.suffix in self._suffixes
