"""Rows of a tar: the members that share a name up to its first dot, as in WebDataset."""

import json
import posixpath
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from typing_extensions import Self

from shardfleet.spec.errors import UsageError
from shardfleet.tables import base
from shardfleet.tables.base import Block, RowFile, Span, Table, Unreadable
from shardfleet.text.display import one_line

_METADATA = re.compile(r"__[^/]*__($|/)")  # of the whole archive, such as `__meta__`


class _WholeHeader(tarfile.TarInfo):
    """tarfile takes a missing or torn header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _split(name: str) -> tuple[str, str]:
    folder, base_name = posixpath.split(posixpath.normpath(name))
    stem, _, kind = base_name.partition(".")
    return posixpath.join(folder, stem), kind.lower()


def _members(archive: tarfile.TarFile, limit: int | None) -> Iterator[tarfile.TarInfo]:
    while (member := archive.next()) and (limit is None or member.offset < limit):
        archive.members.clear()  # type: ignore[attr-defined]
        is_hidden = posixpath.basename(member.name).startswith(".")
        if not (member.isdir() or is_hidden or _METADATA.match(posixpath.normpath(member.name))):
            yield member
        if archive.offset == limit:
            return


def _require_nothing_more(archive: tarfile.TarFile) -> None:
    """Only padding may follow an archive's end. Reading it also checks a compressed file's checksum."""
    while rest := archive.fileobj.read(1024**2):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("more follows the archive's end, as when tars are joined with `cat`")


class _SampleNames:
    """A key may come again, as when tars are merged. If it then has none of its kinds again, one sample is torn."""

    def __init__(self, file: RowFile) -> None:
        self._file = file
        self._seen: dict[str, tuple[frozenset[str], int]] = {}
        self._shared: dict[frozenset[str], frozenset[str]] = {}  # most samples have the same kinds

    def of(self, key: str, kinds: frozenset[str]) -> str:
        earlier, count = self._seen.get(key, (kinds, 0))
        if kinds.isdisjoint(earlier):
            raise UsageError(
                f"In {self._file.name}, the members named `{one_line(key)}` do not lie together.",
                "Pack it again with `tar --sort=name`.",
            )
        self._seen[key] = (self._shared.setdefault(earlier, earlier), count + 1)
        return f"{key} ({count + 1})" if count else key


class TarTable(Table):
    def __init__(self, file: RowFile) -> None:
        self._file = file

    def cut(self, per_shard: int) -> Iterator[Span]:
        return base.cut_every(((end, 1) for _, _, end in self._samples(Span(), read=False)), per_shard)

    def read(self, span: Span) -> Iterator[Block]:
        return base.in_blocks(self._samples(span, read=True))

    def _samples(self, span: Span, *, read: bool) -> Iterator[tuple[str, Any, int]]:
        file, names = self._file, _SampleNames(self._file)
        can_seek = not (span.start or file.store.remote or file.compression)
        with file.stream(span.start) as stream:
            try:
                archive = tarfile.open(  # noqa: SIM115
                    fileobj=stream, mode="r:" if can_seek else "r|", tarinfo=_WholeHeader, bufsize=65536
                )
                members = _members(archive, None if span.end is None else span.end - span.start)
                for key, sample in groupby(members, lambda member: _split(member.name)[0]):
                    row: dict[str, Any] | Unreadable = {}
                    size = end = 0
                    kinds = set()
                    for member in sample:
                        kinds.add(_split(member.name)[1])
                        size, end = size + member.size, archive.offset
                        if read and isinstance(row, dict):
                            row = _with(row, archive, member, size)
                    if isinstance(row, dict):
                        row = ({"__key__": key} if "id" in row else {"id": key}) | row
                    yield names.of(key, frozenset(kinds)), row, end
                if span.end is None:
                    _require_nothing_more(archive)
            except tarfile.TarError as error:
                raise file.damaged(error) from None


def _with(
    row: dict[str, Any], archive: tarfile.TarFile, member: tarfile.TarInfo, size: int
) -> dict[str, Any] | Unreadable:
    kind = _split(member.name)[1]
    if size > base.MAX_ROW_BYTES:
        return Unreadable(f"It is over the limit of {base.MAX_ROW_BYTES:,} bytes.")
    if not member.isfile() or not (content := archive.extractfile(member)):
        return Unreadable(
            f"Its `{kind}` is a link. Pack the files with `tar --dereference --hard-dereference`."
        )
    if kind in row:
        return Unreadable(f"It has `{kind}` twice.")
    value: Any = content.read()
    try:
        if (suffix := kind.rpartition(".")[2]) in ("txt", "json") or kind == "id":
            value = json.loads(value) if suffix == "json" else value.decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        return Unreadable(f"Its `{kind}` cannot be decoded: {error}.")
    return row | {kind: value}
