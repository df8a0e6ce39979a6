"""Turn speech into codec tokens: a tar of audio files in, Parquet out, with a row for each clip.

pip install shardfleet soundfile soxr neucodec "torch==2.11.*" torchaudio==2.11.0 torchao==0.17.0

The pins are needed: neucodec imports a module that torchao 0.18 no longer has.
"""

import io
import pkgutil
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr
from numpy.typing import NDArray

from shardfleet import PermanentError, Shard

Samples = NDArray[np.float32]
Tokens = NDArray[np.integer[Any]]
Encoder = Callable[[Samples], Tokens]  # mono audio at 16 kHz in, tokens out

SAMPLE_RATE = 16_000
SHORTEST_SECONDS = 0.1
# Some of these are beyond libsndfile. They are here so that they are listed as unreadable, not passed over.
AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph", ".m4a", ".aac", ".webm"}
SCHEMA = pa.schema(
    {"clip": pa.string(), "seconds": pa.float64(), "tokens": pa.list_(pa.int32()), "error": pa.string()}
)


class NeuCodec:
    def __init__(self, model: str = "neuphonic/neucodec") -> None:
        import neucodec
        import torch

        kind = neucodec.DistillNeuCodec if "distill" in model else neucodec.NeuCodec
        self.model = kind.from_pretrained(model).eval().to("cuda" if torch.cuda.is_available() else "cpu")

    def __call__(self, samples: Samples) -> Tokens:
        import torch

        with torch.inference_mode():
            return np.asarray(self.model.encode_code(torch.from_numpy(samples)[None, None])[0, 0].cpu())


class Wav2Vec2:
    """The likeliest letter of each frame. It is no codec, but it is small and has NeuCodec's rates."""

    def __init__(self, model: str = "facebook/wav2vec2-base-960h") -> None:
        import torch
        from transformers import AutoFeatureExtractor, AutoModelForCTC

        self.features = AutoFeatureExtractor.from_pretrained(model)
        self.model = AutoModelForCTC.from_pretrained(model).to("cuda" if torch.cuda.is_available() else "cpu")

    def __call__(self, samples: Samples) -> Tokens:
        import torch

        values = self.features(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
        with torch.inference_mode():
            return np.asarray(self.model(values.to(self.model.device)).logits[0].argmax(-1).cpu())


ENCODERS: dict[str, Callable[..., Encoder]] = {"neucodec": NeuCodec, "wav2vec2": Wav2Vec2}


class EncodeAudio:
    """`encoder` is "neucodec", "wav2vec2", or your own "module:Class". `model` is passed on to it."""

    def __init__(
        self,
        encoder: str = "neucodec",
        model: str | None = None,
        resample: bool = True,
        window_seconds: float = 30,
        checkpoint_seconds: float = 60,
    ) -> None:
        if encoder not in ENCODERS and ":" not in encoder:
            raise ValueError(f'encoder should be {", ".join(ENCODERS)} or "module:Class", not {encoder!r}.')
        if window_seconds < 1:
            raise ValueError(f"window_seconds should be at least 1, not {window_seconds}.")
        build = ENCODERS.get(encoder) or pkgutil.resolve_name(encoder)
        self.encode: Encoder = build() if model is None else build(model)
        self.resample = resample
        self.window = round(window_seconds * SAMPLE_RATE)
        self.checkpoint_seconds = checkpoint_seconds

    def __call__(self, shard: Shard) -> None:
        # A checkpoint is the output so far. Its counts come back with it.
        rows = read_rows(shard)
        saved_at = time.monotonic()
        shard.count(clips=0, unreadable=0, audio_seconds=0, tokens=0)
        size = shard.input.stat().st_size
        with shard.input.open("rb") as file:
            for name, data in islice(clips_in(file), len(rows), None):
                rows.append(self.row_of(name, data, shard))
                shard.progress(file.tell(), size)
                if time.monotonic() - saved_at >= self.checkpoint_seconds:
                    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), shard.scratch / "so_far.parquet")
                    shard.save_checkpoint(shard.scratch / "so_far.parquet")
                    saved_at = time.monotonic()
        if not rows:
            raise PermanentError(f"{shard.id} holds no audio file ({', '.join(sorted(AUDIO_SUFFIXES))}).")
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), shard.output, compression="zstd")

    def row_of(self, name: str, data: bytes, shard: Shard) -> dict[str, Any]:
        try:
            samples, rate = decode(data)
        except ValueError as error:
            print(f"Skipped {name!r}: {error}")
            shard.count(unreadable=1)
            return {"clip": name, "error": str(error)}
        # From the file's own rate, so that the run's check notices audio that reached the encoder at another.
        seconds = len(samples) / rate
        if self.resample and rate != SAMPLE_RATE:
            samples = soxr.resample(samples, rate, SAMPLE_RATE)
        tokens = np.concatenate([self.encode(window) for window in windows_of(samples, self.window)])
        shard.count(clips=1, audio_seconds=seconds, tokens=len(tokens))
        return {"clip": name, "seconds": seconds, "tokens": tokens.astype(np.int32)}


def read_rows(shard: Shard) -> list[dict[str, Any]]:
    if shard.checkpoint is None:
        return []
    table = pq.read_table(shard.checkpoint)
    # Tokens stay arrays: as Python lists, a day of audio would take ten times the memory.
    tokens = table["tokens"].to_numpy()
    return [
        row | {"tokens": each} for row, each in zip(table.drop(["tokens"]).to_pylist(), tokens, strict=True)
    ]


def windows_of(samples: Samples, most: int) -> list[Samples]:
    """Equal parts, since a model's memory grows with its input and a very short tail would fail in it."""
    return np.array_split(samples, -(-len(samples) // most))


def decode(data: bytes) -> tuple[Samples, int]:
    """Mono samples and their rate. Raises ValueError with the reason that a clip cannot be used."""
    try:
        channels, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None
    if len(channels) < SHORTEST_SECONDS * rate:
        raise ValueError(f"Shorter than {SHORTEST_SECONDS} s.")
    if not np.isfinite(channels).all():
        raise ValueError("Holds samples that are not numbers.")
    return channels.mean(axis=1), rate


def clips_in(file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(fileobj=file, errors="backslashreplace") as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                is_audio = path.suffix.lower() in AUDIO_SUFFIXES and not path.name.startswith("._")
                if is_audio and (member.isfile() or member.islnk()) and (clip := archive.extractfile(member)):
                    yield member.name, clip.read()
            # tarfile takes a missing or damaged header for the end, which would drop clips silently.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise PermanentError(
            f"The input is not a whole tar archive ({reason}). Make or copy it again."
        ) from None
