"""Images, audio and WebDataset tars as outputs, and where a row came from."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from shardfleet import ShardfleetError
from shardfleet.testing import run_shard

TONE = np.sin(np.arange(1600, dtype=np.float32) / 10)


def encoded(colour, format="JPEG"):
    Image.new("RGB", (32, 32), colour).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def table_of(folder, ids):
    (folder / "in.jsonl").write_text("".join(json.dumps({"id": id}) + "\n" for id in ids))
    return folder / "in.jsonl"


@pytest.fixture
def media(tmp_path):
    canvas = Image.new("RGB", (32, 32))
    path = tmp_path / "again.png"

    def draw(row):
        number = row["id"]
        colour = (10 * number, 0, 0)
        canvas.paste(colour, (0, 0, 32, 32))
        canvas.save(path)
        images = [
            canvas,
            canvas,
            path,
            str(path),
            encoded(colour, "PNG"),
            encoded(colour)[:300],
            "nowhere.png",
            None,
        ]
        stereo = np.stack([TONE, -TONE])
        return {"image": images[number], "audio": (stereo if number else TONE, 16000)}

    rows = {"types": {"image": "image", "audio": "Audio"}, "max_failed_rows": 2}
    return run_shard(draw, table_of(tmp_path, range(8)), each="row", rows=rows)


def test_images_and_audio_are_written_as_given_and_a_corrupt_one_fails_its_row(media):
    *rows, without = pq.read_table(media.output).to_pylist()
    assert [Image.open(io.BytesIO(row["image"]["bytes"])).getpixel((0, 0))[0] for row in rows] == [
        0,
        10,
        20,
        30,
        40,
    ]
    assert without["image"] is None
    mono, stereo = (soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32") for row in rows[:2])
    assert (mono[0] == TONE).all() and (stereo[0][:, 1] == -TONE).all() and mono[1] == 16000
    corrupt, missing = (error for _, error in media.failed_rows)
    assert "`image` is not a whole picture" in corrupt and "nowhere.png, which cannot be read" in missing


def test_they_open_as_those_features_in_datasets(media, tmp_path):
    datasets = pytest.importorskip("datasets")
    opened = datasets.Dataset.from_parquet(str(media.output), cache_dir=str(tmp_path / "cache"))
    assert [type(opened.features[name]) for name in ("image", "audio")] == [datasets.Image, datasets.Audio]
    assert opened.remove_columns("audio")[1]["image"].getpixel((0, 0)) == (10, 0, 0)


def sample(row):
    picture = encoded("red")[:300] if row["id"] == "broken" else Image.new("RGB", (8, 8), "blue")
    return {
        "png": picture,
        "txt": "é",
        "cls": 3,
        "json": {"a": [1]},
        "npy": np.ones((2, 3)),
        "flac": (TONE, 8000),
    }


def test_a_tar_opens_in_webdataset(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    ids = [7, "a.b/cat.jpg", "broken", "../up", "x" * 150]
    result = run_shard(
        sample, table_of(tmp_path, ids), each="row", suffix=".tar", rows={"max_failed_rows": 2}
    )
    samples = list(webdataset.WebDataset(str(result.output), shardshuffle=False).decode("pil"))
    assert [one["__key__"] for one in samples] == ["7", "a.b/cat_jpg", "x" * 150]
    first = samples[0]
    assert (first["png"].getpixel((0, 0)), first["txt"], first["cls"]) == ((0, 0, 255), "é", 3)
    assert (first["json"], first["npy"].shape, first["flac"][:4]) == ({"a": [1]}, (2, 3), b"fLaC")


def test_two_samples_that_a_reader_would_join_are_refused(tmp_path):
    with pytest.raises(ShardfleetError, match="have the id `1`"):
        run_shard(sample, table_of(tmp_path, [1, 1]), each="row", suffix=".tar")


@pytest.mark.every_version
def test_a_tars_rows_are_reused_and_say_where_they_came_from(project):
    project.module("""
        def f(row):
            note("start", shard=row["id"])
            return {"txt": str(sorted(row)), "size": len(row["id"])}
    """)
    rows = {"keep": ["id", "_file", "_row"], "count": ["size"], "per_shard": 4}
    project.configure(input="in/*.csv", each="row", suffix=".tar", rows=rows)

    def run_on(ids, *flags):
        project.write("in/a.csv", "id\n\n" + "".join(f"{id}\n" for id in ids))
        project.cli("run", "run.toml", *flags)
        members = {}
        for path in sorted(project.out.glob("data/*.tar")):
            with tarfile.open(path) as archive:
                members |= {member.name: archive.extractfile(member).read().decode() for member in archive}
        assert [members[f"{id}._row"] for id in ids] == [str(n) for n in range(len(ids))]
        assert {(members[f"{id}._file"], members[f"{id}.txt"]) for id in ids} == {("a.csv", "['id']")}
        assert project.stored_counts()["size"] == sum(map(len, ids))

    ids = [f"r{n}" for n in range(10)]
    run_on(ids)
    run_on(["new", *ids], "--redo-changed")
    assert project.starts() == dict.fromkeys(["new", *ids], 1)


def test_the_origin_of_each_output_row_joins_it_back(tmp_path):
    pq.write_table(pa.table({"n": [2, 0, 1]}), tmp_path / "in.parquet")

    class Repeat:
        def prepare(self, row):
            yield from [row] * row["n"]

        def __call__(self, row):
            return {"seen": list(row)}

    result = run_shard(Repeat, tmp_path / "in.parquet", each="row", rows={"keep": ["_file", "_row"]})
    assert pq.read_table(result.output).to_pylist() == [
        {"_file": "in.parquet", "_row": row, "seen": ["n"]} for row in (0, 0, 2)
    ]
