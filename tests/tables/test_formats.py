"""A file is read whole and as it is meant, or refused with the cause."""

import datetime as dt
import gzip
import io
import json
import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet import ShardfleetError
from shardfleet.spec.row_keys import TableKeys
from shardfleet.storage.disk import DiskStore
from shardfleet.tables import json_array, text_file
from shardfleet.tables.base import Span
from shardfleet.tables.formats import open_table, row_file
from tests.inputs.helpers import jobs_in
from tests.rows.helpers import jsonl, parquet, shard_rows, tar, through, unchanged

RECORDS = [{"n": n, "text": f"é, ]{n}"} for n in range(7)]
LINES = "".join(json.dumps(row) + "\n" for row in RECORDS).encode()
PLAIN = "1,plain words\n" * 30_000  # longer than the head that a guess is made from
RUSSIAN = "Съешь же ещё этих мягких французских булок"


def saved(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def arrow_bytes(new_writer):
    table, sink = pa.Table.from_pylist(RECORDS), io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def rows_by_shard(path, per_shard, **keys):
    return [[row for _, row in shard] for shard in shard_rows(path, per_shard, **keys)]


@pytest.mark.parametrize(
    ("name", "data", "format"),
    [
        ("a.arrow", arrow_bytes(pa.ipc.new_stream), None),
        ("a.feather", arrow_bytes(pa.ipc.new_file), None),
        ("a.json", json.dumps(RECORDS, indent=1, ensure_ascii=False), "json"),
        ("a.json", json.dumps(RECORDS).encode("utf-16"), "json"),
    ],
    ids=["stream", "file", "array", "wide array"],
)
def test_arrow_files_and_json_arrays_are_cut_like_any_table(tmp_path, monkeypatch, name, data, format):
    monkeypatch.setattr(json_array, "_READ_CHARACTERS", 3)
    assert rows_by_shard(saved(tmp_path, name, data), 3, format=format) == [
        RECORDS[:3],
        RECORDS[3:6],
        RECORDS[6:],
    ]


def test_every_line_is_a_row_of_text(tmp_path):
    path = saved(tmp_path, "a.txt", ' one, "two"\r\n\r\nthree')
    assert through(unchanged, path, format="lines").rows == [
        {"text": t} for t in (' one, "two"', "", "three")
    ]


def test_packed_json_lines_are_tables_even_if_one_has_a_single_line(tmp_path):
    saved(tmp_path, "a.json.gz", gzip.compress(b'{"n": -1, "text": ""}\n'))
    saved(tmp_path, "b.json.zst", pa.compress(LINES, "zstd", asbytes=True))
    assert through(unchanged, tmp_path).rows == [{"n": -1, "text": ""}, *RECORDS]


@pytest.mark.parametrize("name", ["{}.json", "{}.json.gz"])
def test_a_folder_of_single_documents_is_a_row_each(tmp_path, name):
    for number, document in enumerate([{"parts": RECORDS}, [1, 2], {}]):
        data = json.dumps(document, indent=number).encode()
        saved(tmp_path, name.format(number), gzip.compress(data) if name.endswith("gz") else data)
    assert through(unchanged, tmp_path).rows == [{"id": name.format(number)} for number in range(3)]


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("a.json", json.dumps(RECORDS), 'format = "json"'),
        ("a.json.gz", gzip.compress(json.dumps(RECORDS).encode()), 'format = "json"'),
        ("a.JSON", json.dumps({"long": "x" * 300_000}).encode() + b"\n" + LINES, 'format = "jsonl"'),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.csv.xz", b"", "gzip or zstd"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_of_many_records_is_not_one_row_unless_that_is_asked_for(tmp_path, name, data, advice):
    saved(tmp_path, "0.json", "{}")
    saved(tmp_path, name, data)
    with pytest.raises(ShardfleetError, match=advice) as caught:
        through(unchanged, tmp_path)
    assert caught.value.exit_status == 2 and len(through(unchanged, tmp_path, format="files").rows) == 2


def test_hive_folders_give_columns(tmp_path):
    parquet(tmp_path / "in/lang=a%2Fb/year=2024/month=01/0.parquet", n=[1])
    jsonl(tmp_path / "in/lang=__HIVE_DEFAULT_PARTITION__/year=-5/month=10/0.jsonl", [{"n": 2}])
    wanted = [
        {"n": 2, "lang": None, "year": -5, "month": "10"},
        {"n": 1, "lang": "a/b", "year": 2024, "month": "01"},
    ]
    assert through(unchanged, tmp_path / "in").rows == wanted
    assert through(unchanged, tmp_path / "in/lang=a%2Fb").rows == wanted[1:]
    assert through(unchanged, tmp_path / "in", columns=["year"]).rows == [{"year": -5}, {"year": 2024}]


@pytest.mark.parametrize("per_shard", [20_000, 100_000])
def test_the_only_accent_may_come_in_the_last_shard(tmp_path, per_shard):
    path = saved(tmp_path, "a.csv", f"id,text\n{PLAIN}2,café\n".encode("cp1252"))
    assert rows_by_shard(path, per_shard)[-1][-1] == {"id": "2", "text": "café"}


@pytest.mark.parametrize("use", ["rows", "manifest"])
def test_another_code_page_is_refused_until_it_is_named(tmp_path, use):
    path = saved(tmp_path, "a.csv", f"id,text\n0,№ 5\n{PLAIN}2,{RUSSIAN}\n".encode("cp1251"))

    def last_text(**table):
        if use == "rows":
            return rows_by_shard(path, 20_000, **table)[-1][-1]["text"]
        return jobs_in(tmp_path, manifest=path.name, table=table)[-1].fields["text"]

    with pytest.raises(ShardfleetError, match='encoding = "cp1251"'):
        last_text()
    assert last_text(encoding="Windows-1251") == RUSSIAN


def test_a_file_of_two_encodings_is_garbled_neither_as_rows_nor_as_a_manifest(tmp_path):
    path = saved(tmp_path, "a.csv", "id,text\n0,Zoé\n".encode("cp1252") + f"{PLAIN}2,Zoé\n".encode())
    first, *_, last = (row for shard in rows_by_shard(path, 20_000) for row in shard)
    assert "not UTF-8" in first.reason and last["text"] == "Zoé"
    with pytest.raises(ShardfleetError, match="line 2: it is not UTF-8"):
        jobs_in(tmp_path, manifest=path.name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("naïve déjà vu, it\u2019s £5", "cp1252"),
        ("BMW città è più perché così già né può sarà però lì", "cp1252"),
        ("it\u2019s don\u2019t we\u2019re I\u2019m he\u2019d can\u2019t “so” “no” £5 café … ©", "cp1252"),
        ("Иван Петров", "cp1251"),
        ("東京へようこそ", "cp932"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy řeka měsíc", "cp1250"),
    ],
)
def test_a_few_accents_are_western_and_another_script_is_not(text, encoding):
    assert (
        text_file.code_page_of([word for word in text.encode(encoding).split() if not word.isascii()])
        == encoding
    )


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "a.tsv",
            "id\ttext\n" + PLAIN.replace(",", "\t") + '2\t"Stop"\n3\tSay "no"\n',
            "line 30002: .*\n.*quoted",
        ),
        ("a.csv", "Product kind\nHome|Kitchen\nToys|Lego\n", 'one column.\n.*delimiter = ","'),
        ("a.csv", "Customer review\n\nGreat\nAwful\n", "could be a title, or the header"),
        ("a.csv", "Name;Preis, EUR\nTee;1,50\n", 'delimiter = ";"'),
    ],
    ids=["late quote", "bars", "blank line", "two delimiters"],
)
def test_a_guess_that_may_be_wrong_is_refused(tmp_path, name, text, words):
    with pytest.raises(ShardfleetError, match=words):
        rows_by_shard(saved(tmp_path, name, text), 20_000)


def test_what_only_looks_like_a_title_is_read(tmp_path):
    path = saved(tmp_path, "a.csv", "Product kind\nHome|Kitchen\n")
    assert rows_by_shard(path, 9, delimiter=",") == [[{"Product kind": "Home|Kitchen"}]]
    assert rows_by_shard(saved(tmp_path, "b.csv", "text,,\na,,\nb,,\n"), 9) == [
        [{"text": "a"}, {"text": "b"}]
    ]
    assert rows_by_shard(saved(tmp_path, "c.csv", "My list\nid;n\na;1\n"), 9) == [[{"id": "a", "n": "1"}]]


def flipped_page():
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["intact"]}), sink, compression="none", write_page_checksum=True)
    return sink.getvalue().replace(b"intact", b"intacT", 1)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.parquet", flipped_page(), "checksum"),
        ("a.arrow", arrow_bytes(pa.ipc.new_stream)[:-8], "no end mark"),
        ("a.arrow", arrow_bytes(pa.ipc.new_stream) * 2, "more follows"),
        ("a.json", json.dumps(RECORDS)[:-1], "follows record 7"),
        ("a.json", json.dumps(RECORDS) * 2, "more follows"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_damage_that_a_reader_would_pass_over_fails_the_shard(tmp_path, name, data, words):
    with pytest.raises(ShardfleetError, match=f"is cut short or damaged.*{words}"):
        through(unchanged, saved(tmp_path, name, data), format="json" if name == "a.json" else None)


def test_tars_that_were_joined_fail_their_last_shard(tmp_path):
    once = tar(tmp_path / "a.tar", {f"{n}.txt": b"x" for n in range(4)}).read_bytes()
    for path in (saved(tmp_path, "a.tar", once * 2), saved(tmp_path, "a.tgz", gzip.compress(once * 2))):
        with pytest.raises(ShardfleetError, match="joined with `cat`"):
            shard_rows(path, 2)


def test_a_name_that_is_there_twice_is_an_error(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["id", "id"]), path := tmp_path / "a.parquet")
    for read in (lambda: through(unchanged, path), lambda: jobs_in(tmp_path, manifest=path.name)):
        with pytest.raises(ShardfleetError, match="two columns called `id`"):
            read()
    with pytest.raises(ShardfleetError, match="the key `id` twice"):
        through(unchanged, saved(tmp_path, "a.jsonl", '{"id": 1}\n{"id": 1, "id": 2}\n'))


@pytest.mark.parametrize(
    "times",
    [
        pa.array([dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]),
        pa.array([1_234_567_891], pa.timestamp("ns")),
    ],
    ids=["far", "fine"],
)
def test_sparks_times_keep_their_years_and_their_digits(tmp_path, times):
    pytest.importorskip("pandas")
    pq.write_table(
        pa.table({"at": times}), path := tmp_path / "a.parquet", flavor="spark", store_schema=False
    )
    assert pq.read_table(through(unchanged, path).output)["at"].combine_chunks().equals(times)


def test_a_file_that_is_closed_half_read_frees_its_pages_at_once(tmp_path):
    parquet(tmp_path / "a.parquet", 10_000)
    table = open_table(row_file(DiskStore(str(tmp_path)), "a.parquet", "parquet"), TableKeys())
    assert len(list(table.read(Span(0, 10)))) == 1
    table.close()
    is_alive = weakref.ref(table)
    del table
    assert is_alive() is None
