"""What every place that inputs are read from must do."""

import os
import uuid
from itertools import count

import pytest

from shardfleet.spec.errors import StoreError
from shardfleet.storage import open_store, s3_reader
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at

DATA = b"".join(b"line %d\n" % number for number in range(40_000))


@pytest.fixture(params=["disk", "s3", "http", "http without ranges", "sftp"])
def place(request, tmp_path, monkeypatch):
    """A reader, with a `put(name, data)`."""
    monkeypatch.setattr(s3_reader, "RANGE_BYTES", 100_000)
    kind, root, folder, times = request.param, f"{tmp_path}/my data", tmp_path / "my data", count(1)

    def put(name, data):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (time := next(times), time))

    if kind == "s3":
        put = open_store(root := f"{request.getfixturevalue('bucket')}/my data").write
    elif kind == "sftp":
        server, name = request.getfixturevalue("sftp"), f"my data {uuid.uuid4()}"
        root, folder = f"{server.url}/{name}", server.files / name
    elif kind != "disk":
        site = request.getfixturevalue("site")
        root, put = site.url, site.files.__setitem__
        site.habits |= {"no-ranges"} if "without" in kind else set()
    reader = folder_at(root, Readers())
    reader.put, reader.kind = put, kind
    return reader


def test_a_file_has_a_size_and_a_version_that_changes_with_it(place, tmp_path):
    name = "a b/é+%20&#?.txt"
    assert (place.stat(name), place.read(name)) == (None, None)
    place.put(name, b"one")
    first = place.stat(name)
    assert (first.name, first.size, place.read(name)) == (name, 3, b"one")
    assert place.download(name, tmp_path / "copy") == first == place.stat(name)
    place.put(name, b"two")
    assert place.stat(name).version not in ("", first.version)


def test_a_listing_agrees_with_stat_and_skips_refused_folders(place):
    names = ["a/1", "a/deep/2", "b/3", "c"]
    for name in names:
        place.put(name, name.encode())
    if place.kind.startswith("http"):
        with pytest.raises(StoreError, match="cannot be listed"):
            list(place.list())
        return
    assert place.stat("a") is None
    assert list(place.list()) == [place.stat(name) for name in names]
    assert [entry.name for entry in place.list(enter=lambda folder: folder != "a/deep")] == [
        "a/1",
        "b/3",
        "c",
    ]
    assert [entry.name for entry in place.list("a")] == names[:2] and not list(place.list("absent"))


def test_streams_read_by_count_by_line_and_by_range(place):
    place.put("lines", DATA)
    with place.open("lines", 7) as stream:
        assert stream.read(7) == b"line 1\n"
        assert list(stream) == DATA.splitlines(True)[2:]
    with place.open("lines", len(DATA)) as stream:
        assert stream.read() == b""
    with place.open_ranges("lines") as file:
        assert (file.seek(-5, os.SEEK_END), file.read(99)) == (len(DATA) - 5, DATA[-5:])
        assert (file.seek(200_000), file.read(70_000)) == (200_000, DATA[200_000:270_000])
    for opener in (place.open, place.open_ranges):
        with pytest.raises(FileNotFoundError), opener("absent"):
            pass


def test_downloads_are_exact(place, tmp_path):
    place.put("big", DATA)
    place.put("empty", b"")
    for name, span, expected in [
        ("big", None, DATA),
        ("big", (99_999, 200_002), DATA[99_999:300_001]),
        ("big", (5, 0), b""),
        ("empty", None, b""),
        ("empty", (0, 0), b""),
    ]:
        place.download(name, tmp_path / "copy", span)
        assert (tmp_path / "copy").read_bytes() == expected
    for name, span in [("absent", None), ("big", (len(DATA) - 1000, 2000)), ("big", (len(DATA) + 9, 1))]:
        with pytest.raises(FileNotFoundError):
            place.download(name, tmp_path / "copy", span)


@pytest.mark.parametrize("place", ["s3", "http", "sftp"], indirect=True)
def test_ranges_never_come_from_two_versions(place):
    place.put("file", b"old" * 10)
    with place.open_ranges("file") as file:
        assert file.read(3) == b"old"
        place.put("file", b"new" * 10)
        with pytest.raises(StoreError, match="replaced"):
            file.read(3)
