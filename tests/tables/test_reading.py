"""Each format's rows, as people save them and as they get damaged."""

import csv
import gzip
import io
import json
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet import ShardfleetError
from shardfleet.tables import base
from tests.inputs.helpers import jobs_in
from tests.rows.helpers import jsonl, parquet, shard_rows, tar, through, unchanged

CLEAN = 'id,text,score\n007,"a, b",1.50\n2, crêpes ,\n3,"say ""hi""\r\nagain",12e3\n'
ROWS = [
    {"id": "007", "text": "a, b", "score": "1.50"},
    {"id": "2", "text": " crêpes ", "score": ""},
    {"id": "3", "text": 'say "hi"\r\nagain', "score": "12e3"},
]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


SAVED = {
    "clean": CLEAN.encode(),
    "marked": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": written(ROWS).encode("cp1252"),
    "old mac": written(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
    "semicolons": written(ROWS, delimiter=";").encode(),
    "tabs": written(ROWS, delimiter="\t").encode(),
    "declared": ("sep=|\n" + written(ROWS, delimiter="|")).encode(),
    "title": f"Clips of March\n{CLEAN}".encode(),
    "padded title": f"Clips,,\n,,\n{CLEAN}".encode(),
    "comments": f"# Exported today\n# By hand\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n2,", "\n\n,,\n2,").encode() + b",,\n\n\x1a",
    "joined": CLEAN.replace("\n2,", "\n\ufeffid,text,score\n2,").encode(),
    "trailing delimiter": written(ROWS, lineterminator="~", quoting=csv.QUOTE_ALL)
    .replace("~", ",\n")
    .encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(tmp_path, how):
    (path := tmp_path / "T.CSV").write_bytes(SAVED[how])
    assert [[row for _, row in rows] for rows in shard_rows(path, 2)] == [ROWS[:2], ROWS[2:]]


cells = st.text(st.sampled_from('ab ,;"\n\r\té𝄞'), max_size=6)


@given(st.lists(cells, min_size=1, max_size=12), st.integers(1, 5), st.sampled_from(["utf-8", "utf-16"]))
def test_cutting_loses_and_changes_no_row(tmp_path_factory, texts, per_shard, encoding):
    folder = tmp_path_factory.mktemp("cut")
    rows = [{"n": str(n), "text": text} for n, text in enumerate(texts)]
    (folder / "t.csv").write_bytes(written(rows).encode(encoding))
    (folder / "t.jsonl").write_bytes(
        "\n\n".join(json.dumps(r, ensure_ascii=False) for r in rows).encode(encoding)
    )
    parquet(folder / "t.parquet", row_group_size=4, n=[row["n"] for row in rows], text=texts)
    wanted = [rows[start : start + per_shard] for start in range(0, len(rows), per_shard)]
    for name in ("t.csv", "t.jsonl", "t.parquet"):
        shards = shard_rows(folder / name, per_shard, quoted=True)
        assert [[row for _, row in shard] for shard in shards] == wanted
    assert [line for shard in shard_rows(folder / "t.jsonl", per_shard) for line, _ in shard] == [
        2 * n + 1 for n in range(len(rows))
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('p\ts\na\t"open\nb\tplain\nc\tclose"\n', "line 2: a quote joins 3 lines.*\n.*quoted = false"),
        ('p\ts\na\t"Is it?"\nb\tIt is.\n', "line 2: the quotes around value 2.*\n.*quoted = false"),
        ('p,s\na,"open\nb,plain\n', "line 2: a quote is unclosed"),
        ("text\nhello, world\nso, there\nand, on\n", "header seems to be text.*\n.*`names`"),
        ("a,b,a\n1,2,3\n", "`a` is there twice"),
        ("Values,\nid,text\n1,x\n", "column 2 has values and no name"),
        ("PK\x03\x04", "zip archive or a workbook"),
    ],
)
def test_a_table_in_doubt_is_refused_with_its_cause(tmp_path, text, words):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(ShardfleetError, match=words):
        through(unchanged, path)


def test_table_keys_decide_what_cannot_be_told(tmp_path):
    (path := tmp_path / "t.txt").write_text('/root\na|"open\nb|close"\n')
    result = through(unchanged, path, table={"names": ["p", "s"], "quoted": False}, format="csv")
    assert result.rows == [{"p": "a", "s": '"open'}, {"p": "b", "s": 'close"'}]


def test_bad_lines_are_failed_rows_named_by_file_and_line(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_LINE_CHARACTERS", 100)
    lines = [b'{"n": 1}', b'{"n": 2', b"[3]", b'{"n": "\xff"}', b'{"n": "%s"}' % (b"x" * 500), b'{"n": 6}']
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    (tmp_path / "b.csv").write_text('m,k\n1,2\n3\n4,5,6\n"x" y,7\n8,9\n')
    result = through(unchanged, tmp_path, max_failed_rows=7)
    assert [(row["n"], row["m"]) for row in result.rows] == [(1, None), (6, None), (None, "1"), (None, "8")]
    causes = ["not JSON", "not an object", "not UTF-8", "limit of 100", "1 values", "3 values", "quote"]
    places = [f"a.jsonl, line {n}" for n in (2, 3, 4, 5)] + [f"b.csv, line {n}" for n in (3, 4, 5)]
    assert [row for row, _ in result.failed_rows] == places
    assert all(cause in error for cause, (_, error) in zip(causes, result.failed_rows, strict=True))


MEMBERS = {
    "./clips/007.wav": b"RIFF", "./clips/007.txt": "é".encode(), "./clips/._007.wav": b"",
    "./clips/8.meta.json": b'{"k": 1}', "./clips/8.WAV": b"x" * 700, "./9.wav": b"",
}  # fmt: skip


def test_a_tars_members_make_rows_by_name(tmp_path):
    wanted = [
        {"id": "clips/007", "wav": b"RIFF", "txt": "é"},
        {"id": "clips/8", "meta.json": {"k": 1}, "wav": b"x" * 700},
        {"id": "9", "wav": b""},
    ]
    assert [row for [(_, row)] in shard_rows(tar(tmp_path / "a.tar", MEMBERS), 1)] == wanted
    assert [row for _, row in shard_rows(tar(tmp_path / "a.tar.gz", MEMBERS), 1)[0]] == wanted
    assert list(through(unchanged, tmp_path / "a.tar").rows[0]) == ["id", "txt", "meta.json"]
    with pytest.raises(ShardfleetError, match="`1` do not lie together"):
        through(unchanged, tar(tmp_path / "b.tar", {"1.a": b"", "2.a": b"", "1.b": b""}))


def test_a_tar_is_read_as_webdataset_reads_it(tmp_path):
    members = [
        ("__meta__/info.json", b"{}"),
        ("1.id", b"77"),
        ("1.txt", b"a"),
        ("2.txt", b"b"),
        ("1.txt", b"c"),
    ]
    assert shard_rows(tar(tmp_path / "a.tar", SimpleNamespace(items=lambda: members)), 9) == [
        [
            ("1", {"__key__": "1", "id": "77", "txt": "a"}),
            ("2", {"id": "2", "txt": "b"}),
            ("1 (2)", {"id": "1", "txt": "c"}),
        ]
    ]


def test_a_sample_past_the_limit_is_a_failed_row(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 600)
    result = through(unchanged, tar(tmp_path / "a.tar", MEMBERS), max_failed_rows=1)
    assert result.failed_rows == [("a.tar, clips/8", "It is over the limit of 600 bytes.")]


def _zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.ZST", "a.parquet", "at-header.tar", "in-data.tar"])
def test_a_truncated_file_is_published_and_fails_its_shard(tmp_path, name):
    path, count = tmp_path / name, 3000
    if name.endswith(".tar"):
        tar(path, {f"{n}.bin": b"x" * 600 for n in range(count)})
    elif name.endswith(".parquet"):
        parquet(path, count)
    else:
        text = jsonl(path, [{"n": n * 7919 % 10007} for n in range(count)]).read_bytes()
        path.write_bytes(gzip.compress(text) if name.endswith("gz") else _zstd(text))
    assert through(unchanged, path).counts["rows_out"] == count
    data = path.read_bytes()
    path.write_bytes(
        data[: {"at-header.tar": 1536 * 5, "in-data.tar": 1536 * 5 + 700}.get(name, len(data) // 2)]
    )
    assert jobs_in(tmp_path, each="row", input=name, rows={"per_shard": 2})
    with pytest.raises(ShardfleetError, match=f"{name} is cut short or damaged") as caught:
        through(unchanged, path, max_failed_rows="100%")
    assert caught.value.kind == "permanent"


def test_other_files_are_a_row_each(tmp_path):
    for name in ("cats/1.jpg", "dogs/2.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    rows = through(lambda row: {"seen": row["file"].read_text()}, tmp_path).rows
    assert rows == [{"id": name, "seen": name} for name in ("cats/1.jpg", "dogs/2.jpg")]
    (tmp_path / "metadata.csv").write_text("a\n1\n")
    with pytest.raises(ShardfleetError, match=r"both tables, such as metadata.csv, and other files"):
        through(unchanged, tmp_path)


@pytest.mark.parametrize("keys", [{"columns": ["Text"]}, {"keep": ["Text"]}, {"table": {"file": "{Text}"}}])
def test_a_wrong_column_name_is_refused_before_any_work(tmp_path, keys):
    for path in (
        parquet(tmp_path / "a.parquet", id=[1], text=["x"]),
        jsonl(tmp_path / "a.jsonl", [{"id": 1, "text": "x"}]),
    ):
        with pytest.raises(
            ShardfleetError, match=r"`Text`, and .* has id, text\.\nDid you mean `text`"
        ) as caught:
            through(unchanged, path, **keys)
        assert caught.value.exit_status == 2


def test_shards_are_a_few_hundred_of_several_batches_and_small_files_share_one(tmp_path):
    def sizes(name, **rows):
        return [job.fields["about"] for job in jobs_in(tmp_path, each="batch", input=name, rows=rows)]

    parquet(tmp_path / "large.parquet", 1_000_000)
    parquet(tmp_path / "small.parquet", 300)
    assert 200 < len(sizes("large.parquet")) <= 256 and sum(sizes("large.parquet")) == 1_000_000
    assert sizes("small.parquet") == [128, 172]
    for number in range(5):
        jsonl(tmp_path / f"many/{number}.jsonl", [{"n": n} for n in range(4)])
    assert sizes("many", per_shard=10) == [8, 8, 4]
