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
    """A header that raises if it is missing or cut short, which tarfile would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _split(name: str) -> tuple[str, str]:
    """Split a member's name into its sample's key and its kind: `a/1.seg.png` gives `a/1` and `seg.png`."""
    folder, base_name = posixpath.split(posixpath.normpath(name))
    stem, _, kind = base_name.partition(".")
    return posixpath.join(folder, stem), kind.lower()


def _members(archive: tarfile.TarFile, limit: int | None) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        if limit is not None and member.offset >= limit:
            return
        archive.members.clear()  # type: ignore[attr-defined]
        is_hidden = posixpath.basename(member.name).startswith(".")
        if not (member.isdir() or is_hidden or _METADATA.match(posixpath.normpath(member.name))):
            yield member
        if archive.offset == limit:
            return


def _require_nothing_more(archive: tarfile.TarFile) -> None:
    """Raise unless only padding follows the archive's end. Reading it also checks a compressed file's checksum."""
    while rest := archive.fileobj.read(1024**2):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("more follows the archive's end, as when tars are joined with `cat`")


class _SampleNames:
    """Gives each sample a name of its own, numbering a key that comes again, as when tars are merged.

    If the key comes again with none of the kinds that it had, it is one sample in two pieces, which is an error.
    """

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
        """Yield each sample's name, row and end. Unless `read`, only the headers are looked at."""
        file = self._file
        names = _SampleNames(file)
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
                        _, kind = _split(member.name)
                        kinds.add(kind)
                        size += member.size
                        end = archive.offset
                        if read and isinstance(row, dict):
                            row = _with_member(row, archive, member, size)
                    if isinstance(row, dict):
                        key_column = "__key__" if "id" in row else "id"
                        row = {key_column: key} | row
                    yield names.of(key, frozenset(kinds)), row, end
                if span.end is None:
                    _require_nothing_more(archive)
            except tarfile.TarError as error:
                raise file.damaged(error) from None


def _with_member(
    row: dict[str, Any], archive: tarfile.TarFile, member: tarfile.TarInfo, size: int
) -> dict[str, Any] | Unreadable:
    _, kind = _split(member.name)
    if size > base.MAX_ROW_BYTES:
        return Unreadable(f"It is over the limit of {base.MAX_ROW_BYTES:,} bytes.")
    content = archive.extractfile(member) if member.isfile() else None
    if not content:
        return Unreadable(
            f"Its `{kind}` is a link. Pack the files with `tar --dereference --hard-dereference`."
        )
    if kind in row:
        return Unreadable(f"It has `{kind}` twice.")
    value: Any = content.read()
    suffix = kind.rpartition(".")[2]
    try:
        if suffix == "json":
            value = json.loads(value)
        elif suffix == "txt" or kind == "id":
            value = value.decode("utf-8-sig")

    except (ValueError, RecursionError) as error:
        return Unreadable(f"Its `{kind}` cannot be decoded: {error}.")
    return row | {kind: value}
