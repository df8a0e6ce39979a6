"""Rows as the samples of a WebDataset tar: `id` names the sample, and each other column is a member."""

import io
import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardfleet.spec.errors import CallError
from shardfleet.tables import media
from shardfleet.tables.to_python import as_json
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line

ID = "id"
SAMPLE = "sample"  # the column that holds a sample's part of the tar, until that is written

_MEDIA_BY_SUFFIX = {
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"], "image"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg"], "audio"),
}


def _suffix(column: str) -> str:
    return column.rpartition(".")[2].lower()


def is_named_like_media(column: str) -> bool:
    return _suffix(column) in _MEDIA_BY_SUFFIX


def key_of_sample(row_id: object) -> str:
    """Readers cut a member's name at its first dot, so the dots of an id's last part become underscores."""
    if isinstance(row_id, bool) or not isinstance(row_id, str | int):
        raise MisfitError(f"Its `id` is {row_id!r:.40}, and a sample is named by text or a whole number.")
    folder, name = posixpath.split(str(row_id))
    parts = [*folder.split("/"), name] if "/" in str(row_id) else [name]
    is_hidden = any(not part or part.startswith(".") for part in parts) or parts[0].startswith("__")
    if is_hidden or not str(row_id).isprintable():
        raise MisfitError(f"Its `id`, {row_id!r:.80}, cannot name a file inside a tar.")
    return posixpath.join(folder, name.replace(".", "_"))


def member_of(column: str, value: Any, declared_media: str | None) -> bytes:
    """Bytes stay as they are. Other values are encoded by the column's suffix, as `webdataset` decodes them."""
    suffix = _suffix(column)
    kind = declared_media or _MEDIA_BY_SUFFIX.get(suffix) or ("image" if hasattr(value, "getbands") else None)
    if kind:
        return bytes(media.as_a_file(value, kind, suffix)["bytes"])
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and value["bytes"]:
        return bytes(value["bytes"])
    if suffix == "npy":
        import numpy as np

        buffer = io.BytesIO()
        np.save(buffer, np.asarray(value), allow_pickle=False)
        return buffer.getvalue()
    if isinstance(value, str) and suffix != "json":
        return value.encode()
    return json.dumps(value, ensure_ascii=False, default=as_json, allow_nan=False).encode()


def sample_of(key: str, members: Mapping[str, bytes]) -> bytes:
    """It has no times or owners, so the same rows give the same bytes."""
    if not members:
        raise MisfitError("It has no value beside its `id`, and a sample needs a member.")
    pieces = []
    for column, data in members.items():
        if "/" in column or not column.isprintable() or not column:
            raise CallError("recipe", f"The column {column!r:.80} cannot name a tar's member.", "Rename it.")
        header = tarfile.TarInfo(f"{key}.{column}")
        header.size = len(data)
        pieces += [header.tobuf(tarfile.PAX_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(pieces)


def write_tar(path: Path, tables: Iterable[pa.RecordBatch]) -> None:
    """Each table has the columns ID and SAMPLE."""
    last_key = None
    with path.open("wb") as file:
        for table in (table for table in tables if table.num_rows):
            for key, sample in zip(table[ID].to_pylist(), table[SAMPLE], strict=True):
                if key == last_key:
                    raise CallError(
                        "recipe",
                        f"Two rows after one another have the id `{one_line(key)[:200]}`, and would be one sample.",
                        "Return an `id` of its own for each row.",
                    )
                last_key = key
                file.write(sample.as_buffer())
        file.write(bytes(2 * tarfile.BLOCKSIZE))
        file.write(bytes(-file.tell() % tarfile.RECORDSIZE))


def samples_in(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a tar that was written here, with each member as its bytes."""

    def split(member: tarfile.TarInfo) -> tuple[str, str]:
        folder, name = posixpath.split(member.name)
        stem, _, column = name.partition(".")
        return posixpath.join(folder, stem), column

    with tarfile.open(path, "r:") as archive:
        for key, members in groupby(archive, lambda member: split(member)[0]):
            files = ((split(member)[1], archive.extractfile(member)) for member in members)
            yield {ID: key} | {column: file.read() for column, file in files if file}
