"""Cut documents into chunks and embed them through ONNX Runtime: a row for each chunk comes out.

pip install 'shardfleet[embed]', and on a GPU machine onnxruntime-gpu in place of onnxruntime.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from shardfleet import PermanentError

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
Chunk = tuple[int, str, list[int]]  # its start in the document, its text, its tokens


class EmbedChunks:
    """The document is the row's file, or else the text in `column`. `model` should use mean pooling."""

    def __init__(
        self, model: str = "Xenova/all-MiniLM-L6-v2", column: str = "text", max_tokens: int = 256
    ) -> None:
        if max_tokens < 16:
            raise ValueError(f"max_tokens should be at least 16, not {max_tokens}.")
        self.column, self.max_tokens = column, max_tokens
        # Through its JSON, which works both before and after tokenizers 1.0 changed the methods.
        settings = json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_bytes())
        tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
        self.tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.session = start_session(hf_hub_download(model, "onnx/model.onnx"))

    def prepare(self, row: dict[str, Any]) -> Iterator[Chunk]:
        text = row["file"] if isinstance(row.get("file"), Path) else row[self.column]
        text = text.read_bytes().decode("utf-8-sig") if isinstance(text, Path) else text
        if not isinstance(text, str):
            raise PermanentError(f"`{self.column}` holds {type(text).__name__}, not text.")
        start, width = 0, 6 * self.max_tokens  # characters: a generous guess, narrowed until the tokens fit
        while chunk := text[start : start + width]:
            if start + width < len(text):
                chunk = chunk[: max(chunk.rfind(" "), chunk.rfind("\n")) + 1] or chunk
            tokens = self.tokenizer.encode(chunk).ids
            if len(tokens) > self.max_tokens:
                width = max(1, len(chunk) * self.max_tokens // len(tokens))
                continue
            if not chunk.isspace():
                yield start, chunk, tokens
            start, width = start + len(chunk), 6 * self.max_tokens

    def size(self, chunk: Chunk) -> int:
        return len(chunk[2])

    def __call__(self, batch: list[Chunk]) -> dict[str, Any]:
        starts, texts, tokens = zip(*batch, strict=True)
        ids, mask, types = np.zeros((3, len(batch), max(map(len, tokens))), np.int64)
        for row, each in enumerate(tokens):
            ids[row, : len(each)], mask[row, : len(each)] = each, 1
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        states = self.session.run(None, {each.name: offered[each.name] for each in self.session.get_inputs()})
        sums = (states[0] * mask[:, :, None].astype(np.float32)).sum(axis=1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return {"start": list(starts), "text": list(texts), "vector": vectors}


def start_session(path: str) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # shardfleet divides the cores among consumers through this variable, which ONNX Runtime does not read.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0)
    if CUDA not in onnxruntime.get_available_providers() or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return onnxruntime.InferenceSession(path, options, providers=[CPU])
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
    session = onnxruntime.InferenceSession(path, options, providers=[CUDA, CPU])
    if CUDA not in session.get_providers():
        raise RuntimeError("ONNX Runtime's CUDA provider did not start; its warning above says why.")
    session.disable_fallback()  # or an error in mid-run would move it to the CPU for good
    return session
