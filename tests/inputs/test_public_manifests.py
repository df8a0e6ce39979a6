"""The files in manifests/ give the shards that its README states, and doubt is never settled by a guess."""

import csv
import io
import re
from pathlib import Path

import pytest
import tomli

from shardfleet.spec.errors import UsageError
from tests.inputs.helpers import jobs_in, make_files

SAMPLES = Path(__file__).parent / "manifests"
WEB = "https://example.org"
VOICES = [f"common_voice_en_9000000{n}.mp3" for n in range(1, 6)]
BOOKS = [f"LJ900-000{n}" for n in range(1, 5)]
FLACS = ["901/70/901-70-0000.flac", "901/70/901-70-0001.flac", "902/15/902-15-0000.flac"]
PETS = ["cats/0001.png", "cats/0002.png", "dogs/0001.png"]
CLIPS = ["a.wav", "b.wav", "c.wav", "d.wav"]

# The [table] keys, the ids, the files, and some columns' values.
PUBLIC = {
    "common-voice-validated.tsv": (
        {"file": "clips/{path}", "quoted": False},
        VOICES,
        [f"clips/{name}" for name in VOICES],
        {
            "sentence": [
                "The ferry leaves when the fog lifts.",
                '"Bring the ladder round to the back, she said.',
                "Nobody had watered the café's ferns.",
                'And then the kettle boiled over."',
                '"Is that your bicycle in the hedge?"',
            ],
            "segment": [""] * 5,
        },
    ),
    "nemo-manifest.json": (
        {"file": "{audio_filepath}"},
        ["take-01.wav", "take-02.wav", "take-03.wav"],
        ["/data/corpus/wav/take-01.wav", "/data/corpus/wav/take-02.wav", "wav/take-03.wav"],
        {
            "duration": [3.45, 2.0, 0.82],
            "text": ["the gate was left open again", "two crêpes and a glass of water", ""],
        },
    ),
    "ljspeech-metadata.csv": (
        {"names": ["id", "text", "normalized"], "file": "wavs/{id}.wav", "quoted": False},
        BOOKS,
        [f"wavs/{name}.wav" for name in BOOKS],
        {
            "text": [
                "The mill, which stood idle until 1871, was sold for scrap.",
                '"Shut the sluice," the foreman called, "and be quick."',
                '"We had 3 carts, and not one of them',
                'would bear the load."',
            ]
        },
    ),
    "fairseq-train.tsv": (
        {"names": ["path", "frames"], "file": "/data/corpus/{path}"},
        [Path(name).name for name in FLACS],
        [f"/data/corpus/{name}" for name in FLACS],
        {"frames": ["225360", "48000", "163840"]},
    ),
    "kaldi-wav.scp": (
        {"names": ["id", "path"], "delimiter": " ", "file": "{path}"},
        ["spk1-utt1", "spk1-utt2", "spk2-utt1"],
        ["/data/corpus/spk1/1.wav", "/data/corpus/spk1/2.wav", "/data/corpus/spk2/1.wav"],
        {},
    ),
    "img2dataset.tsv": (
        {"file": "{url}"},
        ["kite.jpg", "shelf.jpg", "pond.png"],
        [f"{WEB}/photos/kite.jpg", f"{WEB}/photos/shelf.jpg", f"{WEB}/2020/06/pond.png"],
        {
            "caption": [
                "a red kite, high over a beach",
                'a 12" shelf with jars on it',
                "ducks on a frozen pond",
            ]
        },
    ),
    "video2dataset.csv": (
        {"file": "{contentUrl}", "id": "{videoid}"},
        ["9000101", "9000102", "9000103"],
        [f"{WEB}/videos/900010{n}/preview.mp4" for n in (1, 2, 3)],
        {
            "name": [
                "Rain on a tin roof, slow motion",
                'A sign that reads "closed" swings in the wind',
                "Sheep cross a stone bridge",
            ],
            "page_dir": ["000001_000050", "000001_000050", "000051_000100"],
        },
    ),
    "openai-batch.jsonl": (
        {"id": "{custom_id}"},
        ["request-1", "request-2", "request-3"],
        [],
        {
            "url": ["/v1/chat/completions"] * 3,
            "body": [
                {"model": "tiny-chat", "messages": [{"role": "user", "content": content}], "max_tokens": 50}
                for content in (
                    "Name three kinds of knot.",
                    'Put "good morning" into French.',
                    "Add these:\n2\n3",
                )
            ],
        },
    ),
    "huggingface-metadata.csv": (
        {"file": "{file_name}", "id": "{file_name}"},
        PETS,
        PETS,
        {"text": ["A grey cat asleep in a fruit bowl", "Two kittens, one box", "A wet dog beside a puddle"]},
    ),
    "no-header.csv": ({"names": ["input", "language"]}, CLIPS, CLIPS, {"language": ["en", "id", "fr", "de"]}),
    "quoted-crlf.csv": (
        {},
        ["1", "2", "3"],
        [],
        {"text": ["one line", "first line\r\nsecond line", 'a comma, and a "quote"']},
    ),
}


@pytest.fixture
def here(tmp_path):
    return lambda text: text.replace("/data/corpus", f"{tmp_path}/corpus")


@pytest.fixture
def public(tmp_path, here):
    def read(name, table):
        (tmp_path / name).write_bytes(here((SAMPLES / name).read_bytes().decode()).encode())
        make_files(tmp_path, *(here(path) for path in PUBLIC[name][2] if not path.startswith(WEB)))
        table = table | ({"file": here(table["file"])} if "file" in table else {})
        return jobs_in(tmp_path, manifest=name, table=table)

    return read


@pytest.fixture
def fields(tmp_path):
    def read(text, name="m.csv", **table):
        (tmp_path / name).write_bytes(text.encode())
        return [job.fields for job in jobs_in(tmp_path, manifest=name, table=table)]

    return read


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_manifest_works_unedited(public, here, name):
    table, ids, files, columns = PUBLIC[name]
    jobs = public(name, table)
    assert [job.id for job in jobs] == ids
    assert [source.path for job in jobs for source in job.inputs] == [here(path) for path in files]
    assert {column: [job.fields[column] for job in jobs] for column in columns} == columns


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("common-voice-validated.tsv", "quoted"),
        ("ljspeech-metadata.csv", "quoted"),
        ("ljspeech-metadata.csv", "names"),
        ("no-header.csv", "names"),
        ("fairseq-train.tsv", "names"),
        ("kaldi-wav.scp", "names"),
        ("kaldi-wav.scp", "delimiter"),
    ],
)
def test_a_deciding_key_that_is_left_out_is_named(public, name, key):
    with pytest.raises(UsageError, match=f"{key} = "):
        public(name, {other: value for other, value in PUBLIC[name][0].items() if other != key})


@pytest.mark.parametrize(
    ("name", "given", "seen", "advised"),
    [
        ("common-voice-validated.tsv", {}, "client_id, path, sentence_id", {"file": "{path}"}),
        ("nemo-manifest.json", {}, "audio_filepath, duration, text", {"file": "{audio_filepath}"}),
        ("nemo-manifest.json", {"file": "{path}"}, "audio_filepath, duration", {"file": "{audio_filepath}"}),
        ("ljspeech-metadata.csv", {}, "The mill", {"names": ["id", "column2", "column3"], "delimiter": "|"}),
        (
            "fairseq-train.tsv", {}, "0000.flac, 225360",
            {"names": ["path", "column2"], "delimiter": "\t", "file": "/data/corpus/{path}"},
        ),
        ("fairseq-train.tsv", {"names": ["path", "frames"]}, "path, frames", {"file": "{path}"}),
        ("kaldi-wav.scp", {}, "spk1-utt1, /", {"names": ["id", "path"], "delimiter": " ", "file": "{path}"}),
        ("kaldi-wav.scp", {"file": "{wav}"}, "spk1-utt1, /", {"names": ["id", "wav"], "delimiter": " "}),
        ("img2dataset.tsv", {}, "url, caption", {"file": "{url}"}),
        ("video2dataset.csv", {}, "videoid, contentUrl", {"file": "{contentUrl}", "id": "{videoid}"}),
        ("openai-batch.jsonl", {}, "custom_id, method, url, body", {"id": "{custom_id}"}),
        ("huggingface-metadata.csv", {}, "file_name, text", {"file": "{file_name}", "id": "{file_name}"}),
        ("no-header.csv", {}, "a.wav, en", {"names": ["path", "column2"], "file": "{path}"}),
    ],
)  # fmt: skip
def test_the_error_lists_the_columns_and_shows_lines_to_paste(public, here, name, given, seen, advised):
    with pytest.raises(UsageError, match=re.escape(seen)) as caught:
        public(name, given)
    lines = caught.value.fix[caught.value.fix.index("\n[table]\n") :]
    assert tomli.loads(lines)["table"] == advised | (
        {"file": here(advised["file"])} if "file" in advised else {}
    )


PLAIN = "".join(f"{n}\tA plain sentence.\n" for n in range(300))


@pytest.mark.parametrize(
    "sentences",
    [
        ['"It opens', "goes on", 'and closes."'],
        ['"It never closes', "at all"],
        ['"Is that your bicycle?"'],
        ['"Yes"', 'A 12" shelf'],
        ['"Well, is it?"', "No, it is not."],
        ['"Stop," she said.'],
    ],
)
def test_quotes_far_down_that_may_be_text_need_the_key(fields, sentences):
    text = "id\tsentence\n" + PLAIN + "".join(f"x{n}\t{one}\n" for n, one in enumerate(sentences))
    with pytest.raises(UsageError, match=r"line 302: .*\n.*quoted = false"):
        fields(text, "m.tsv")
    assert [row["sentence"] for row in fields(text, "m.tsv", quoted=False)[300:]] == sentences


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize(
    "value", ['say "hi" now', '"all of it"', "one, two", "a\tb|c;d", "two\nlines, or so"]
)
def test_what_a_csv_writer_quotes_needs_no_key(fields, delimiter, quoting, value):
    rows = [["id", "text"], [1, "plain words"], [2, value]]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    assert fields(text.getvalue()) == [{"id": "1", "text": "plain words"}, {"id": "2", "text": value}]


def test_quotes_as_excel_and_people_add_them_need_no_key(fields):
    assert [row["text"] for row in fields('id\ttext\n1\t"a, b"\n2\tc d\n')] == ["a, b", "c d"]
    assert [row["text"] for row in fields('id,text\n1,"a b"\n2,c d\n')] == ["a b", "c d"]


@pytest.mark.parametrize(
    "text",
    [
        "b.wav,id\nc.wav,fr\n",
        "a.wav,en\nb.wav,id\n",
        "a.wav,en\nb.wav,id\nc.wav,pt-BR\n",
        "a.wav,en\n\nb.wav,ID\n\nc.wav,FR\n",
        "good day,en\nselamat,id\nbonjour,fr\n",
        "7,input\n8,output\n",
        "7,output\n8,input\n9,output\n",
        "id,7\nfr,8\n",
        "Word,Language\nselamat,id\nbonjour,fr\n",
    ],
)
def test_a_row_that_holds_id_or_input_is_no_header(fields, text):
    with pytest.raises(UsageError, match="names = "):
        fields(text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Exported by,Ann\nid,text\n1,hi\n", {"id": "1", "text": "hi"}),
        ("Clips, March\nid,text\nann,hi\n", {"id": "ann", "text": "hi"}),
        ("My clips\nid\nann\n", {"id": "ann"}),
        ("id,2023\nann,5\n", {"id": "ann", "2023": "5"}),
        ("id,file.name\nann,a.wav\n", {"id": "ann", "file.name": "a.wav"}),
        (",,id,text,more\n0,0,ann,hi\n1,1\n", {"id": "ann", "text": "hi", "more": ""}),
    ],
)
def test_an_odd_header_is_still_a_header(fields, text, wanted):
    assert fields(text) == [wanted]


def test_two_delimiters_that_fit_the_names_need_the_key(fields):
    text, names = "a|one, two\nb|three, four\n", ["id", "text"]
    with pytest.raises(UsageError, match=r'delimiter = "\|"'):
        fields(text, names=names)
    assert fields(text, names=names, delimiter="|")[1] == {"id": "b", "text": "three, four"}


def test_a_title_above_a_single_row(fields):
    assert fields("/root\na\t5\n", "m.tsv", names=["id", "n"]) == [{"id": "a", "n": "5"}]
