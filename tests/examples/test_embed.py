import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer

from consumers import embed
from shardfleet import PermanentError, Shard
from shardfleet.spec.shard import ShardListener
from shardfleet.testing import run_shard

TEXTS = ["A long sentence about copying files from one folder to another.", "Café", "", "Sort a list."]


@pytest.fixture(scope="module")
def model():
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip("the model is not cached and cannot be downloaded")


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"id": n, "text": text}) + "\r\n\n" for n, text in enumerate(TEXTS)))
    return path


def called_directly(model, text):
    """The tokenizer as published, which pads to 128, and one text at a time."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = np.array([(tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode(text).ids])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}
    session = onnxruntime.InferenceSession(model / "onnx/model.onnx", providers=[embed.CPU])
    mean = session.run(None, inputs)[0][ids > 0].mean(axis=0)
    return mean / np.linalg.norm(mean), int((ids > 0).sum())


def test_vectors_equal_those_of_the_model_called_directly(model, texts):
    result = run_shard(embed.Embed, texts, params={"model": str(model), "batch_size": 3})
    table = pq.read_table(result.output).to_pydict()
    vectors, lengths = zip(*(called_directly(model, text) for text in TEXTS), strict=True)
    assert (table["line"], table["id"], table["text"]) == ([1, 3, 5, 7], list("0123"), TEXTS)
    np.testing.assert_allclose(table["vector"], vectors, atol=1e-5)
    assert result.counts == {"rows": 4, "tokens": sum(lengths)}


def test_batches_halve_with_each_out_of_memory(model, texts, tmp_path):
    done = []
    listener = ShardListener()
    listener.progressed = lambda rows, total: done.append(rows)
    embed.Embed(str(model), batch_size=8)(
        Shard(
            id="s",
            inputs=[texts],
            output=tmp_path / "o",
            scratch="",
            fields={},
            listener=listener,
            oom_count=2,
        )
    )
    assert done == [2, 4]


def test_a_bad_line_is_named(model, texts):
    texts.write_text('{"text": "a"}\n{"body": "b"}\n')
    with pytest.raises(PermanentError, match="Line 2 has no text under `text`"):
        run_shard(embed.Embed, texts, params={"model": str(model)})


def test_a_cuda_provider_that_does_not_start_is_an_error(model, monkeypatch):
    real = onnxruntime.InferenceSession
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [embed.CUDA, embed.CPU])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *given, **_: real(*given, providers=[embed.CPU])
    )
    with pytest.raises(RuntimeError, match="did not start"):
        embed.Embed(str(model))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert embed.Embed(str(model)).session.get_session_options().intra_op_num_threads == 1


def test_the_demos_shards_are_repeatable_and_existing_ones_stay(tmp_path):
    script = Path(__file__).parents[2] / "demo/make_shards.py"
    command = [sys.executable, script, "--folder", tmp_path, "--shards", "2", "--rows", "5"]
    subprocess.run(command, check=True)
    first, second = sorted(tmp_path.iterdir())
    before = first.stat().st_mtime_ns, second.read_text()
    second.unlink()
    subprocess.run(command, check=True)
    assert (first.stat().st_mtime_ns, second.read_text()) == before
    assert before[1].count("\n") == 5
