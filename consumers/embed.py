"""Embed text with a sentence-transformers model through ONNX Runtime: JSON Lines in, Parquet out.

pip install 'shardfleet[embed]', and on a GPU machine onnxruntime-gpu in place of onnxruntime.
"""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from shardfleet import PermanentError, Shard

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
ROWS_AT_ONCE = 4096


class Record(NamedTuple):
    line: int
    id: str | None
    text: str


class Embed:
    """`model` is a Hugging Face name or a folder, with onnx/model.onnx and tokenizer.json in it."""

    def __init__(
        self,
        model: str = "Xenova/all-MiniLM-L6-v2",
        text_field: str = "text",
        max_tokens: int = 256,
        batch_size: int = 32,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size should be at least 1, not {batch_size}.")
        self.text_field = text_field
        self.batch_size = batch_size
        self.session = start_session(model_file(model, "onnx/model.onnx"))
        self.tokenizer = load_tokenizer(model_file(model, "tokenizer.json"), max_tokens)
        self.width = self.embed_batch(self.tokenize(["warm up"])).shape[1]

    def __call__(self, shard: Shard) -> None:
        batch_size = max(1, self.batch_size >> shard.oom_count)
        columns = {"line": pa.int64(), "id": pa.string(), "text": pa.string()}
        schema = pa.schema(columns | {"vector": pa.list_(pa.float32(), self.width)})
        with shard.input.open("rb") as file, pq.ParquetWriter(shard.output, schema) as writer:
            total, done = sum(1 for line in file if line.strip()), 0
            file.seek(0)
            shard.count(rows=0, tokens=0)
            records = read_records(file, self.text_field)
            while chunk := list(islice(records, ROWS_AT_ONCE)):
                tokens = self.tokenize([record.text for record in chunk])
                vectors = np.empty((len(chunk), self.width), np.float32)
                # Texts of like length go together, so that little of a batch is padding.
                order = sorted(range(len(chunk)), key=lambda row: len(tokens[row]))
                for start in range(0, len(order), batch_size):
                    rows = order[start : start + batch_size]
                    vectors[rows] = self.embed_batch([tokens[row] for row in rows])
                    done += len(rows)
                    shard.count(rows=len(rows), tokens=sum(len(tokens[row]) for row in rows))
                    shard.progress(done, total)
                packed = pa.FixedSizeListArray.from_arrays(vectors.ravel(), self.width)
                writer.write_table(pa.table([*map(list, zip(*chunk, strict=True)), packed], schema=schema))

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(list(texts))]

    def embed_batch(self, tokens: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """The mean of each text's token vectors, scaled to length 1."""
        ids = np.zeros((len(tokens), max(map(len, tokens))), np.int64)
        mask = np.zeros_like(ids)
        for row, text in enumerate(tokens):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self.session.run(
            None, {each.name: offered[each.name] for each in self.session.get_inputs()}
        )[0]
        sums = (states * mask[:, :, None].astype(np.float32)).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)


def model_file(model: str, name: str) -> str:
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load_tokenizer(path: str, max_tokens: int) -> Any:
    """Set up through its JSON, which works both before and after tokenizers 1.0 changed the methods."""
    truncation = {"direction": "Right", "max_length": max_tokens, "strategy": "LongestFirst", "stride": 0}
    settings = json.loads(Path(path).read_bytes()) | {"padding": None, "truncation": truncation}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def start_session(path: str) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # shardfleet divides the cores among consumers through this variable, which ONNX Runtime does not read.
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0

    cards_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if CUDA not in onnxruntime.get_available_providers() or cards_hidden:
        return onnxruntime.InferenceSession(path, options, providers=[CPU])
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
    session = onnxruntime.InferenceSession(path, options, providers=[CUDA, CPU])
    if CUDA not in session.get_providers():
        raise RuntimeError(
            "ONNX Runtime has a CUDA provider, but it did not start; its warning above says why. "
            "Install the CUDA and cuDNN versions that it needs, or set `gpus = 0` under [requires]."
        )
    session.disable_fallback()  # or an error in mid-run would move it to the CPU for good
    return session


def read_records(file: IO[bytes], text_field: str) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.decode("utf-8-sig"))
        except ValueError as error:
            raise PermanentError(f"Line {number} is not JSON in UTF-8: {error}.") from None
        if not isinstance(row, dict) or not isinstance(row.get(text_field), str):
            raise PermanentError(
                f"Line {number} has no text under `{text_field}`. "
                "Write one object a line, and set `text_field` under [params] to the key of its text."
            )
        # Scraped text can hold half of a surrogate pair, which neither the tokenizer nor Parquet takes.
        text = row[text_field].encode(errors="replace").decode()
        yield Record(number, None if row.get("id") is None else str(row["id"]), text)
