"""Images and audio as `datasets` stores them: a file's bytes, and its name if it had one."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import pyarrow as pa

from shardfleet.spec.errors import CallError
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line

MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
FEATURES = {"image": {"_type": "Image"}, "audio": {"_type": "Audio"}}

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_EXACT_IN_A_WAV = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}


class UnreadFile:
    """Takes the place of a path that could not be read."""

    def __init__(self, path: str, error: Exception) -> None:
        self.reason = (
            f"names {one_line(path)[:200]}, which cannot be read: {getattr(error, 'strerror', error)}"
        )


def with_files_read(column: Any) -> Any:
    """A column of results, with each path replaced by its file."""
    if type(column) is not list and not pa.types.is_string(column.type):
        return column
    return [_read_if_a_path(value) for value in (column if type(column) is list else column.to_pylist())]


def _read_if_a_path(value: Any) -> Any:
    path = value.get("path") if isinstance(value, dict) and value.get("bytes") is None else value
    if not isinstance(path, str | os.PathLike):
        return value
    try:
        with open(path, "rb") as file:
            return {"bytes": file.read(), "path": os.path.basename(path)}
    except (OSError, ValueError) as error:
        return UnreadFile(os.fspath(path), error)


def as_a_file(value: Any, kind: str, suffix: str | None = None) -> dict[str, Any]:
    """`kind` is "image" or "audio". Pixels and samples get the format of `suffix`, or else one that loses nothing.

    Raises MisfitError.
    """
    value = _read_if_a_path(value)
    if isinstance(value, UnreadFile):
        raise MisfitError(value.reason)
    if isinstance(value, bytes):
        value = {"bytes": value}
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        if kind == "image":
            decoded_image(value["bytes"])
        return {"bytes": value["bytes"], "path": value.get("path")}
    data = _encoded_image(value, suffix) if kind == "image" else _encoded_audio(value, suffix)
    return {"bytes": data, "path": None}


def _library(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise CallError(
            "recipe", f"Images and audio need the package `{package}`.", f"pip install {package}"
        ) from None


@contextmanager
def _blaming_the_value(what: str) -> Iterator[None]:
    """Decoders raise errors of every kind."""
    try:
        yield
    except Exception as error:
        why = "it is in no known format" if "cannot identify" in str(error) else one_line(str(error))[:200]
        raise MisfitError(f"{what}: {why.rstrip('.')}") from None


def decoded_image(data: bytes) -> Any:
    """A Pillow image. Raises MisfitError unless the whole picture is there."""
    pillow = _library("PIL.Image", "pillow")
    with _blaming_the_value("is not a whole picture"):
        image = pillow.open(io.BytesIO(data))
        image.load()
    return image


def _encoded_image(value: Any, suffix: str | None) -> bytes:
    pillow = _library("PIL.Image", "pillow")
    if not (hasattr(value, "getbands") or getattr(value, "ndim", 0) in (2, 3)):
        raise MisfitError(f"is a {type(value).__name__}; an image is bytes, a path or a PIL image")
    buffer = io.BytesIO()
    with _blaming_the_value("cannot be written as an image"):
        image = value if hasattr(value, "getbands") else pillow.fromarray(value)
        lossless = "PNG" if image.mode in _PNG_MODES else "TIFF"
        format = pillow.registered_extensions().get(f".{suffix}", lossless)
        image.save(buffer, format, **{"quality": 95} if format in ("JPEG", "WEBP") else {})
    return buffer.getvalue()


def _encoded_audio(value: Any, suffix: str | None) -> bytes:
    if isinstance(value, dict) and {"array", "sampling_rate"} <= value.keys():
        value = (value["array"], value["sampling_rate"])
    if not (isinstance(value, tuple | list) and len(value) == 2 and hasattr(value[0], "__len__")):
        raise MisfitError(f"is a {type(value).__name__}; audio is bytes, a path or (samples, rate)")
    soundfile = _library("soundfile", "soundfile")
    import numpy as np  # which soundfile needs too

    buffer = io.BytesIO()
    with _blaming_the_value("cannot be written as audio"):
        samples, rate = np.asarray(value[0]), value[1]
        if rate != int(rate):
            raise ValueError(f"its rate, {rate}, is not a whole number")
        if samples.dtype == np.float16:
            samples = samples.astype(np.float32)
        if samples.ndim == 2 and len(samples) < samples.shape[1]:  # torch has the channels first
            samples = samples.T
        format = suffix.upper() if suffix and suffix.upper() in soundfile.available_formats() else "WAV"
        subtype = _EXACT_IN_A_WAV.get(samples.dtype.name) if format == "WAV" else None
        soundfile.write(buffer, samples, int(rate), subtype, format=format)
    return buffer.getvalue()
