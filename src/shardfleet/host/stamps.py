"""Telling whether a local file has changed. Its stamp says when to look, and its hash decides."""

import os
from typing import IO

import xxhash

_CHANGE_TIME = " ctime="
_CHUNK = 1024 * 1024


def stamp_of(found: os.stat_result) -> str:
    """Both times, as in Git: a copy may be given the old modification time, but never the old change time."""
    return f"{found.st_mtime_ns}{_CHANGE_TIME}{found.st_ctime_ns}"


def portable(version: str) -> str:
    """The part of a file's version that a move, a new link or a careful copy keeps."""
    return version.partition(_CHANGE_TIME)[0]


def is_same_version(stored: str, now: str) -> bool:
    """Formats 1 and 2 stored no change time."""
    return stored in (now, portable(now))


def hash_of_stream(stream: IO[bytes], size: int | None = None) -> bytes:
    """Of its next `size` bytes, or of all that is left."""
    hasher = xxhash.xxh3_128()
    left = float("inf") if size is None else size
    while chunk := stream.read(int(min(left, _CHUNK))):
        hasher.update(chunk)
        left -= len(chunk)
    return hasher.digest()


def hash_of_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hash_of_stream(file, os.fstat(file.fileno()).st_size)
