"""Transcribe speech with Whisper: a folder, tars or Parquet in, a row for each 30 s or less out.

pip install shardfleet soundfile soxr torch transformers
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from shardfleet import PermanentError

COLUMNS = ("audio", "file", "flac", "wav", "mp3", "ogg", "opus")
RATE, WINDOW = 16_000, 30  # Whisper drops whatever follows the 30th second
Window = tuple[float, float, torch.Tensor]  # start, end, features


class Transcribe:
    """The clip is in `column`, or else in the first of COLUMNS, in either case, that is not text."""

    def __init__(
        self, model: str = "openai/whisper-tiny", column: str | None = None, language: str | None = None
    ) -> None:
        self.column, self.language = column, language
        device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
        self.model = WhisperForConditionalGeneration.from_pretrained(model).to(device, dtype)
        self.processor = WhisperProcessor.from_pretrained(model)

    def prepare(self, row: dict[str, Any]) -> Iterator[Window]:
        names = {name.lower(): name for name, value in row.items() if not isinstance(value, str)}
        column = self.column or next((names[name] for name in COLUMNS if name in names), "audio")
        source = row[column]
        if isinstance(source, dict):  # as Hugging Face stores a clip
            source = source.get("bytes")
        if not isinstance(source, bytes | Path):
            raise PermanentError(f"`{column}` holds no audio. For paths or URLs, set `file` in [table].")
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
        samples, start = soxr.resample(channels.mean(axis=1), rate, RATE), 0
        if not len(samples):
            raise PermanentError("The clip is empty.")
        while start < len(samples):
            end = min(start + WINDOW * RATE, len(samples))
            if end < len(samples):  # back to the quietest tenth of the last 5 s, so as not to cut a word
                loudness = np.square(samples[end - 5 * RATE : end]).reshape(50, -1).sum(axis=1)
                end -= round((49.5 - loudness.argmin()) * RATE / 10)
            features = self.processor(samples[start:end], sampling_rate=RATE, return_tensors="pt")
            yield start / RATE, end / RATE, features.input_features
            start = end

    def __call__(self, batch: list[Window]) -> dict[str, Any]:
        starts, ends, features = zip(*batch, strict=True)
        stacked = torch.cat(features).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(stacked, language=self.language)
        texts = [text.strip() for text in self.processor.batch_decode(tokens, skip_special_tokens=True)]
        return {"start": list(starts), "end": list(ends), "transcript": texts}
