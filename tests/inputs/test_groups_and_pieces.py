import gzip
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.inputs.groups import grouped
from shardfleet.spec.errors import UsageError
from shardfleet.storage.base import Entry
from tests.inputs.helpers import jobs_in, make_files


def members(jobs):
    return {job.id: [source.path for source in job.inputs] for job in jobs}


def test_groups_keep_their_members_when_files_come_and_go(tmp_path):
    make_files(tmp_path / "in", "b", "c", "d", "e", "f")
    before = jobs_in(tmp_path, input="in", files_per_shard=2)
    assert members(before) == {"shard_00000": ["b", "c"], "shard_00001": ["d", "e"], "shard_00002": ["f"]}

    make_files(tmp_path / "in", "a", "cc", "g")
    (tmp_path / "in/b").write_text("longer")
    (tmp_path / "in/d").unlink()
    (tmp_path / "in/f").unlink()
    after = jobs_in(tmp_path, reversed(before), input="in", files_per_shard=2)

    assert members(after) == {
        "shard_00000": ["b", "c"],
        "shard_00001": ["e"],
        "shard_00003": ["a", "cc"],
        "shard_00004": ["g"],
    }
    assert after[0].inputs[0].size == 6


def test_adding_to_100_000_files_moves_none():
    def listing(numbers):
        return (Entry(f"{number:07}.wav", 1, "v") for number in numbers)

    before = list(grouped(listing(range(0, 200_000, 2)), 300, []))
    after = list(grouped(listing(sorted([*range(0, 200_000, 2), *range(1, 1001, 2)])), 300, before))
    assert after[: len(before)] == before
    assert [len(job.inputs) for job in after[len(before) :]] == [300, 200]


@given(st.text("ab\n", max_size=120), st.integers(1, 40))
def test_every_line_is_in_exactly_one_piece(text, size):
    data = text.encode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "big.txt").write_bytes(data)
        spans = [job.inputs[0] for job in jobs_in(Path(folder), input="big.txt", split=size)]
    parts = [data[span.start : span.start + span.size] for span in spans]
    assert [line for part in parts for line in part.splitlines(True)] == data.splitlines(True)
    assert all(parts) or parts == [b""]


def test_pieces_are_numbered_near_the_size_and_unmoved_by_appending(tmp_path):
    make_files(tmp_path, "in/small.jsonl", "in/dir/big.jsonl")
    lines = b"".join(b'{"n": %d}\r\n' % number for number in range(100_000))
    (tmp_path / "in/dir/big.jsonl").write_bytes(lines)
    *big, small = jobs_in(tmp_path, input="in", split="100kB")
    assert (big[3].id, small.id) == ("dir/big_00003.jsonl", "small_00000.jsonl")
    assert all(abs(job.size - 100_000) < 20 for job in big[:-1])

    (tmp_path / "in/dir/big.jsonl").write_bytes(lines * 2)
    starts = [job.inputs[0].start for job in jobs_in(tmp_path, input="in", split="100kB")]
    assert starts[: len(big)] == [job.inputs[0].start for job in big]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", gzip.compress(b"{}\n", mtime=0), "compressed with gzip"),
        ("a.txt", "one\ntwo\n".encode("utf-16"), "UTF-16"),
        ("a.bin", bytes(range(256)), "not text"),
        ("a.CSV", b"a,b\n1,2\n", "no header"),
        ("a.json", b'[\n{"a": 1}\n]\n', "one document"),
        ("a.txt", b"one\rtwo\r", "carriage return"),
    ],
)
def test_files_that_are_not_lines_are_not_split(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        jobs_in(tmp_path, input=name, split=4)
