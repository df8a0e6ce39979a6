import json
import lzma
import unicodedata

import msgpack
import pytest

from shardfleet.inputs.manifest import file
from shardfleet.spec.errors import UsageError
from shardfleet.spec.shard_spec import MAX_FIELDS, MAX_FIELDS_BYTES, Source
from tests.inputs.helpers import jobs_in, make_files

CLEAN = "id,input,speaker_name\n007,clips/a b.wav,Ann\n008,clips/café.wav,Zoé\n"


@pytest.fixture
def read(tmp_path):
    make_files(tmp_path, "clips/a b.wav", "clips/café.wav", "clips/id", "out/old.wav")

    def read(content, name="m.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return jobs_in(tmp_path, manifest=name)

    return read


def test_a_row_is_a_shard_and_its_values_stay_text(read):
    first, second = read(CLEAN)
    assert (first.id, first.inputs[0].path, first.size, second.id) == ("007", "clips/a b.wav", 2, "008")
    assert first.fields == {"id": "007", "input": "clips/a b.wav", "speaker_name": "Ann"}


SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "dos": CLEAN + "\x1a",
    "cp1252": CLEAN.encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case": CLEAN.replace("id,input,speaker_name", " ID ,Input,Speaker Name"),
    "padding": CLEAN.replace(",", " , "),
    "title": "Clips, March\nInput,,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "joined": CLEAN.replace("008", "\ufeffid,input,speaker_name\n008"),
    "json lines": "".join(
        json.dumps(dict(zip(["ID", "input", "speaker_name"], line.split(","), strict=True))) + "\n\n"
        for line in CLEAN.splitlines()[1:]
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_shards(read, form):
    assert read(SAVED_AS[form]) == read(CLEAN)


def test_a_list_of_paths(read, tmp_path):
    jobs = read(f'# March\n./clips/a b.wav\n\n"clips\\café.wav"\n{tmp_path}/clips/id\n', "m.txt")
    assert [(job.id, job.inputs[0].path) for job in jobs] == [
        ("a b.wav", "clips/a b.wav"),
        ("café.wav", "clips/café.wav"),
        ("id", f"{tmp_path}/clips/id"),
    ]


def test_a_file_whose_accent_is_decomposed_is_found(read, tmp_path):
    make_files(tmp_path, "clips/noe\u0308l.wav")
    (job,) = read("input\nclips/no\u00ebl.wav\n")
    assert job.id == "no\u00ebl.wav"
    assert (tmp_path / job.inputs[0].path).is_file()


def test_rows_need_no_input(read):
    (job,) = read('id,prompt\n1,"two\r\nlines, ""quoted"""\n')
    assert (job.id, job.inputs, job.fields["prompt"]) == ("1", (), 'two\r\nlines, "quoted"')


def test_json_values_keep_their_types_and_survive_a_message(read):
    row = {"id": 7, "input": ["clips/id", "clips/a b.wav"], "sampleRate": 1.5, "tags": [{"a": None}]}
    (job,) = read(json.dumps(row), "m.jsonl")
    assert (job.id, len(job.inputs)) == ("7", 2)
    assert msgpack.unpackb(msgpack.packb(job.fields)) == row


REFUSED = {
    "line 4: the input .*gone.wav does not exist": ("m.csv", CLEAN + "9,clips/gone.wav,Bo\n"),
    "line 1: .*does not exist.\n.*\n.*no column is called `input`": ("m.csv", "path\nclips/id\n"),
    "line 1: the input .*does not exist": ("m.txt", "x" * 300),
    "line 1: .*is a folder": ("m.txt", "clips"),
    "line 1: .*this run's output": ("m.txt", "out/old.wav"),
    "No driver is known for fpt://": ("m.txt", "fpt://127.0.0.1/a.wav"),
    "line 1: its URL is not well formed": ("m.txt", "https:///a.wav"),
    "line 1: it has no `id`, and its URL ends in no file name": ("m.txt", "https://example.org/?a=b.wav"),
    "line 1: no column .* are path, label": ("m.csv", "path,label\nclips/id,x\n"),
    "line 1: the column `id` is there twice": ("m.csv", "id,ID\n1,2\n"),
    "line 4: its `input` is empty": ("m.csv", CLEAN + "Total,,2\n"),
    "line 2: it has 3 values, and value 3 is under no column": ("m.csv", "id,name\n1,Lee, Ann\n"),
    "line 2: a quote is unclosed": ("m.csv", 'id,name\n1,"Ann\n2,Bo\n'),
    "line 2: it has no `id`": ("m.csv", "id,name\n,Ann\n"),
    "line 4: it is not UTF-8": ("m.csv", CLEAN.encode() + "9,x,é\n".encode("cp1252")),
    "line 4: it is not UTF-8 like": ("m.csv", CLEAN.encode() + "9,é,and more\n".encode("cp1252")),
    "line 1: the table is inside a Markdown fence": ("m.csv", f"```csv\n{CLEAN}```\n"),
    "lists no shards": ("m.csv", "id,input\n"),
    "compressed with xz": ("m.csv", lzma.compress(b"id\n1\n")),
    "a workbook": ("m.xlsx", b"PK\x03\x04rest"),
    "line 2: it is JSON, but not an object": ("m.json", '[{"id": "a"}, 7]'),
    "line 2: it is not JSON": ("m.jsonl", '{"id": "a"}\n{"id": \n'),
    "line 1: no column .* are path\\.": ("m.jsonl", '{"path": "a"}'),
    "its `id` is 1.5": ("m.jsonl", '{"id": 1.5}'),
    "holds nan": ("m.jsonl", '{"id": "a", "x": [NaN]}'),
    "over 64 bits": ("m.jsonl", json.dumps({"id": "a", "x": 2**70})),
    "nested": ("m.jsonl", '{"id": "a", "x": ' + "[" * 100 + "]" * 100 + "}"),
    "surrogate": ("m.jsonl", r'{"id": "a", "x": "\ud800"}'),
    "line 2: it has 1,001 fields": ("m.csv", ",".join(["id", *map(str, range(MAX_FIELDS))]) + "\n1"),
    "1,001 fields": ("m.jsonl", json.dumps(dict.fromkeys(["id", *map(str, range(MAX_FIELDS))], 1))),
    "its fields take": ("m.jsonl", json.dumps({"id": "a", "x": "y" * MAX_FIELDS_BYTES})),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_manifest_is_refused_with_its_cause(read, message):
    name, content = REFUSED[message]
    with pytest.raises(UsageError, match=message):
        read(content, name)


def test_a_missing_manifest_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.csv does not exist"):
        jobs_in(tmp_path, manifest="gone.csv")


@pytest.mark.parametrize(
    ("name", "text", "table", "shards"),
    [
        (
            "m.tsv", 'Path\tsentence\na b.wav\t"Open\ncafé.wav\tclose"\n', {"file": "clips/{Path}", "quoted": False},
            [("a b.wav", ["clips/a b.wav"], '"Open'), ("café.wav", ["clips/café.wav"], 'close"')],
        ),
        (
            "m.txt", "/root\ncafé|one, two\n",
            {"names": ["id", "sentence"], "file": "clips/{id}.wav", "delimiter": "|"},
            [("café", ["clips/café.wav"], "one, two")],
        ),
        ("m.jsonl", '{"custom_id": 7, "sentence": "x"}\n', {"id": "q-{custom_id}"}, [("q-7", [], "x")]),
    ],
)  # fmt: skip
def test_table_keys_say_which_columns_name_the_shard_and_its_file(read, tmp_path, name, text, table, shards):
    (tmp_path / name).write_text(text)
    jobs = jobs_in(tmp_path, manifest=name, table=table)
    assert [(job.id, [one.path for one in job.inputs], job.fields["sentence"]) for job in jobs] == shards
    with pytest.raises(UsageError, match=r"`table.id` names `nmae`; the columns are .*sentence"):
        jobs_in(tmp_path, manifest=name, table=table | {"id": "{nmae}"})


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("rows_before", [0, 40_000])
def test_the_only_accent_may_come_last(read, encoding, rows_before):
    text = "id,word\n" + "1,plain\n" * rows_before + "2,café\n"
    assert read(text.encode(encoding))[-1].fields == {"id": "2", "word": "café"}


def test_text_that_the_detector_misjudges(read, tmp_path):
    make_files(tmp_path, "BMW é.wav")
    assert [job.id for job in read("BMW é.wav\n", "m.txt")] == ["BMW é.wav"]
    assert [job.id for job in read('"id"\r\n"0"\r\n"1"\r\n"2"\r\n"3"\r\n'.encode("utf-16-le"))] == list(
        "0123"
    )


def test_a_manifest_too_large_to_hold_is_refused(read, monkeypatch):
    monkeypatch.setattr(file, "MAX_MANIFEST_BYTES", 10)
    with pytest.raises(UsageError, match="is over 4 GiB"):
        read(CLEAN)


def test_a_url_is_kept_as_written_and_named_by_its_path(read):
    url = "https://example.org/a/../caf%C3%A9%201.jpg?name=x/y.png#top"
    (job,) = read(f"input\n{url}\n")
    assert (job.id, job.inputs) == ("café 1.jpg", (Source(url, 0, ""),))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "{url},en\n{url},fr\n"),
        ("m.txt", "utt1 {url}\n"),
        ("m.txt", "{url}\ta caption\n"),
        ("m.jsonl", '{{"id": ["{url}"]}}'),
        ("m.txt", "ftp://127.0.0.1/a?sig=secret"),
    ],
)
def test_no_error_shows_a_query(read, name, text):
    with pytest.raises(UsageError) as caught:
        read(text.format(url="https://example.org/a.jpg?sig=secret"), name)
    assert "secret" not in str(caught.value)


def test_a_dangling_link_is_named_with_its_fix(read, tmp_path):
    (tmp_path / "a.wav").symlink_to(".git/annex/objects/a")
    with pytest.raises(
        UsageError, match=r"line 2: .*a.wav is a link to .git/annex/objects/a.*\n.*git annex get"
    ):
        read("input\na.wav\n")
