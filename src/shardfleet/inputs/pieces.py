"""`split`: large files of lines, cut at line ends."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Entry, Reader
from shardfleet.storage.parallel import ordered_map
from shardfleet.text.display import one_line
from shardfleet.text.files import binary_format, encoding_of

_READ_BYTES = 16 * 1024
_REMOTE_THREADS = 16
_TABLES = (".csv", ".tsv")
_DOCUMENTS = (".xml", ".html", ".htm", ".yaml", ".yml", ".toml")


def pieces(
    store: Reader, files: Iterable[Entry], size: int, known: Iterable[ShardSpec]
) -> Iterator[ShardSpec]:
    """Cuts follow the multiples of `size`, so each is found alone. What is appended to a file makes new pieces."""
    threads = _REMOTE_THREADS if store.remote else 1
    known_pieces: dict[str, list[Source]] = defaultdict(list)
    for shard in known:
        known_pieces[shard.inputs[0].path].append(shard.inputs[0])

    def with_ends(file: Entry) -> tuple[Entry, list[int]]:
        return file, _piece_ends(store, file, size, known_pieces.get(file.name, []), threads)

    try:
        for file, ends in ordered_map(with_ends, files, threads):
            stem, suffix = posixpath.splitext(file.name)
            for number, (start, end) in enumerate(pairwise([0, *ends])):
                source = Source(file.name, end - start, file.version, start)
                yield ShardSpec(f"{stem}_{number:05}{suffix}", (source,), {})
    except FileNotFoundError:
        raise StoreError(
            f"A file in {store.location} vanished while it was being split.",
            "Publish again once the inputs have stopped changing.",
        ) from None


def _piece_ends(store: Reader, file: Entry, size: int, known: list[Source], threads: int) -> list[int]:
    ends = _ends_up_to(known, file.size)
    if ends[-1:] == [file.size] and all(piece.version == file.version for piece in known):
        return ends
    _checked(store, file)

    def starts_a_line(position: int) -> bool:
        return position == file.size or _cut_within(store, file, 1, position) == position

    if not all(ordered_map(starts_a_line, ends, threads)):
        ends = []
    first_mark = (ends[-1] // size + 1) * size if ends else size
    cuts = ordered_map(partial(_cut_within, store, file, size), range(first_mark, file.size, size), threads)
    ends += filter(None, cuts)
    return ends if ends[-1:] == [file.size] else [*ends, file.size]


def _ends_up_to(known: list[Source], file_size: int) -> list[int]:
    """Where the known pieces end, as far as each follows the last and lies inside the file."""
    sizes = {piece.start: piece.size for piece in known if piece.size}
    ends = []
    position = 0
    while position in sizes and position + sizes[position] <= file_size:
        position += sizes[position]
        ends.append(position)
    return ends


def _cut_within(store: Reader, file: Entry, size: int, mark: int) -> int | None:
    """The first start of a line in the `size` bytes from `mark`, if one is there."""
    position = mark - 1
    limit = min(mark + size, file.size) - 1
    with store.open(file.name, position) as stream:
        while chunk := stream.read(min(_READ_BYTES, limit - position)):
            found = chunk.find(b"\n")
            if found >= 0:
                return position + found + 1
            position += len(chunk)
    return None


def _checked(store: Reader, file: Entry) -> Entry:
    if not file.version:
        raise UsageError(
            f"`split` cannot cut {one_line(file.name)}: its server has no such file, or does not say its length.",
            "Correct the URL, or remove `split` to make each file one shard.",
        )
    with store.open(file.name) as stream:
        head = stream.read(_READ_BYTES)
    if problem := split_problem(file.name, head):
        kind, remedy = problem
        raise UsageError(
            f"`split` cannot cut {one_line(f'{store.location}/{file.name}')}: it is {kind}.",
            f"{remedy}, or remove `split` to make each file one shard.",
        )
    return file


def split_problem(name: str, head: bytes) -> tuple[str, str] | None:
    """What a file is and what to do about it, unless each of its lines stands alone."""
    suffix = posixpath.splitext(name)[1].lower()
    if kind := binary_format(head):
        is_packed = "compressed" in kind or "archive" in kind
        return kind, "Unpack it to JSON Lines or plain text" if is_packed else "Give `input` only text files"
    encoding = encoding_of(head)
    if not encoding.startswith("utf-8"):
        return f"{encoding[:6].upper()} text", "Save it as UTF-8"
    if b"\0" in head:
        return "not text", "Give `input` only text files"
    if suffix in _TABLES:
        return "a table, whose later pieces would have no header", "Convert it to JSON Lines"
    if suffix in _DOCUMENTS or (suffix == ".json" and not _starts_json_lines(head)):
        return "one document, not a record a line", "Convert it to JSON Lines"
    if b"\r" in head[:-1] and b"\n" not in head:
        return "text whose lines end in a bare carriage return", "Save it with LF or CRLF line ends"
    return None


def _starts_json_lines(head: bytes) -> bool:
    line, newline, _ = head.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")
    if not newline:
        return not line.startswith(b"[")
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
