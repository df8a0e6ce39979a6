"""`[llm]` in this process, as under `try`."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardfleet import Run, ShardfleetError
from shardfleet.api.trial import try_shard
from tests.llm.job import Labelling
from tests.llm.stand_in import KEY


@pytest.fixture
def job(project_on, server, monkeypatch):
    project = project_on(None)
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # which a trial sets
    return Labelling(project, server, 30)


def tried(job, llm=None, **keys):
    return try_shard(Run.load(job.project.file, llm=llm or {}, **keys), None, None, head=30)


@pytest.mark.parametrize(
    ("llm", "says"),
    [
        ({"key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY is not set"),
        ({"key_env": "OLD_KEY"}, r"Incorrect API key provided: \*\*\*.\nCheck the key in OLD_KEY"),
        ({"model": "smal-1"}, "`smal-1` does not exist"),
        ({"body": {"temprature": 0}}, "Unknown parameter: 'temprature'"),
    ],
)
@pytest.mark.every_version
def test_what_no_row_can_pass_stops_it_at_the_first_call(job, monkeypatch, llm, says):
    monkeypatch.setenv("OLD_KEY", "sk-revoked-0123456789")
    with pytest.raises(ShardfleetError, match=says) as raised:
        tried(job, llm)
    assert (raised.value.exit_status, len(job.server.requests)) == (5, 1)


def test_a_wrong_url_is_named(job):
    with pytest.raises(ShardfleetError, match="mostly ends in /v1"):
        tried(job, {"url": job.server.url.removesuffix("/v1")})
    with pytest.raises(ShardfleetError, match=r"No answer from http://127.0.0.1:1/v1"):
        tried(job, {"url": "http://127.0.0.1:1/v1"}, rows={"retries": 0})


def test_a_misspelt_column_is_named_before_any_call(job):
    with pytest.raises(
        ShardfleetError, match=r"(?s)`llm.prompt` names the column `txet`.*Did you mean `text`"
    ):
        tried(job, {"prompt": "{{ txet }}"})
    assert not job.server.requests


@pytest.mark.every_version
def test_pictures_are_sent_and_a_corrupt_one_fails_its_row_unpaid(job):
    def picture(format):
        Image.new("RGB", (40, 40), "red").save(buffer := io.BytesIO(), format)
        return buffer.getvalue()

    photos = [picture("JPEG"), picture("BMP"), picture("PNG")[:60], None]
    pq.write_table(pa.table({"Photo name": list("abcd"), "photo": photos}), "photos.parquet")
    llm = {
        "prompt": "Describe {{ row['Photo name'] }}",
        "system": "Be brief.",
        "images": ["photo"],
        "schema": None,
    }
    result = tried(job, llm, input="photos.parquet", rows={"max_failed_rows": 1}, concurrency=1)
    assert pq.read_table(result.output)["answer"].to_pylist() == [f"About: Describe {name}" for name in "abd"]
    assert "is not a whole picture" in result.failed_rows[0][1]
    contents = [request["messages"][1]["content"] for request in job.server.requests]
    assert [content[0]["image_url"]["url"][:15] for content in contents[:2]] == [
        "data:image/jpeg",
        "data:image/png;",
    ]
    assert contents[2:] == ["Describe d"]
