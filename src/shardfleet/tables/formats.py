"""A file's format, by its name, and the reader for each format."""

import math
import posixpath
from collections.abc import Sequence

from shardfleet.spec.row_keys import Format, TableKeys
from shardfleet.storage.base import Reader
from shardfleet.tables.base import RowFile, Table
from shardfleet.tables.dialect import HEAD_LINES, dialect_of
from shardfleet.tables.json_array import JsonArrayTable
from shardfleet.tables.records import BadLine
from shardfleet.tables.tar import TarTable
from shardfleet.tables.text import CsvTable, JsonLinesTable, LinesTable
from shardfleet.tables.text_file import TextFile

_FORMATS: dict[str, Format] = {
    ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tar": "tar",
}  # fmt: skip
_COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(posixpath.splitext(name)[1].lower())


def plain_suffix(name: str) -> str:
    """Return a name's suffix in lower case, as it would be with the file decompressed."""
    stem, suffix = posixpath.splitext(name.lower())
    if suffix == ".tgz":
        return ".tar"
    return posixpath.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix


def format_of(name: str) -> Format:
    """Return the table format that a name plainly shows, or "files" if it shows none."""
    return _FORMATS.get(plain_suffix(name), "files")


def possible_format_of(name: str) -> Format:
    """Like `format_of`, with the suffixes that mean a table only in a run that is known to read tables."""
    if name.lower().endswith(_ARROW_SUFFIXES):
        return "arrow"
    if plain_suffix(name) == ".json" and compression_of(name):
        return "jsonl"
    return format_of(name)


def row_file(store: Reader, path: str, format: Format) -> RowFile:
    compresses_itself = format in ("parquet", "arrow")
    return RowFile(store, path, format, None if compresses_itself else compression_of(path))


def open_table(
    file: RowFile,
    keys: TableKeys,
    *,
    wanted: Sequence[str] | None = None,
    exact: bool = True,
    limit: float = math.inf,
) -> Table:
    """Open a file as rows. What `keys` leave open is guessed from `limit` bytes. Raises UsageError if ambiguous."""
    if file.format == "tar":
        return TarTable(file)
    if file.format == "parquet":
        from shardfleet.tables.parquet import ParquetTable  # pyarrow is slow to import

        return ParquetTable(file, wanted, exact=exact)
    if file.format == "arrow":
        from shardfleet.tables.arrow import ArrowTable

        return ArrowTable(file, wanted)
    if file.format in ("json", "jsonl"):  # programs write these, always in Unicode
        text = TextFile(file, keys.encoding or "utf-8")
        return JsonArrayTable(text) if file.format == "json" else JsonLinesTable(text)
    text = TextFile(file, keys.encoding, limit)
    if file.format == "lines":
        return LinesTable(text)
    try:
        dialect = dialect_of(text.first_lines(HEAD_LINES), keys, "\t" if file.format == "tsv" else ",")
        return CsvTable(text, dialect, limit)
    except BadLine as bad:
        raise bad.in_file(file.name) from None
