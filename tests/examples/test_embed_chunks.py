import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from consumers.embed import Embed
from consumers.embed_chunks import EmbedChunks
from shardfleet import PermanentError

ROOT = Path(__file__).parents[2]
LONG = (
    "Copy a file from one folder to another, and keep its permissions. " * 3 + "Bake the bread for an hour."
)


@pytest.fixture(scope="module")
def handler(need_model):
    need_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return EmbedChunks(max_tokens=16)


@pytest.mark.parametrize("text", [LONG, "日本語の文章" * 20, "한국어" * 30, "a,b;" * 50, "x" * 500, "Café"])
def test_chunks_fit_the_model_and_lose_nothing(handler, text):
    chunks = list(handler.prepare({"text": text}))
    assert "".join(chunk for _, chunk, _ in chunks) == text
    assert all(text.startswith(chunk, start) for start, chunk, _ in chunks)
    assert max(map(handler.size, chunks)) <= 16


def test_a_file_is_cut_between_words(handler, tmp_path):
    (tmp_path / "a.txt").write_text(LONG, encoding="utf-8-sig")
    chunks = handler.prepare({"id": "a.txt", "file": tmp_path / "a.txt"})
    assert [word for _, chunk, _ in chunks for word in chunk.split()] == LONG.split()


def test_a_null_text_fails_its_row(handler):
    with pytest.raises(PermanentError, match="`text` holds NoneType"):
        list(handler.prepare({"id": 1, "text": None}))


def test_the_demo_embeds_each_chunk_and_finds_it(handler, project):
    documents = {"long": LONG, "blank": " \n", "short": "Sort a list."}
    project.write(
        "in.jsonl", "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in documents.items())
    )
    run = ROOT / "producers/embed_chunks.toml"
    project.cli("run", run, "--input", "in.jsonl", "--output", "out", "--param", "max_tokens=16")

    table = pq.read_table(project.out / "data")
    chunks = [chunk for _, chunk, _ in handler.prepare({"text": LONG})]
    assert table["id"].to_pylist() == ["long"] * len(chunks) + ["short"]
    assert table["text"].to_pylist() == [*chunks, "Sort a list."]
    assert table["vector"].type == pa.list_(pa.float32(), 384)
    plain = Embed()
    alone = [plain.embed_batch(plain.tokenize([text]))[0] for text in table["text"].to_pylist()]
    np.testing.assert_allclose(table["vector"].to_pylist(), alone, atol=1e-5)

    search = [sys.executable, ROOT / "demo/search.py", "--folder", project.out, "put items in order"]
    lines = subprocess.run(search, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[3].endswith("short: Sort a list.")
