"""The job message: versioned msgpack that names a shard and never names code or a place to write."""

from typing import Annotated, Any

import msgpack
from pydantic import Field, StrictInt, StrictStr, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from shardfleet.spec.shard_spec import ShardSpec, Source, name_problem

VERSION = 1
MAX_MESSAGE_BYTES = 4 * 1024 * 1024

_Natural = Annotated[StrictInt, Field(ge=0, le=2**53)]


class _Message(TypedDict):
    v: StrictInt
    run: StrictStr
    id: StrictStr
    inputs: list[tuple[StrictStr, _Natural, StrictStr, _Natural | None]]
    fields: dict[StrictStr, Any]
    generation: _Natural


_validate = TypeAdapter(_Message).validate_python


class InvalidMessageError(Exception):
    pass


def encode(run_id: str, shard: ShardSpec) -> bytes:
    message = {
        "v": VERSION,
        "run": run_id,
        "id": shard.id,
        "inputs": shard.inputs,
        "fields": shard.fields,
        "generation": shard.generation,
    }
    body: bytes = msgpack.packb(message)
    return body


def decode(run_id: str, body: bytes) -> ShardSpec:
    if len(body) > MAX_MESSAGE_BYTES:
        raise InvalidMessageError(f"oversized: {len(body):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}")
    try:
        raw = msgpack.unpackb(body)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise InvalidMessageError("malformed: not msgpack") from None
    version = raw.get("v") if isinstance(raw, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InvalidMessageError(f"newer format: version {version}, and this consumer reads up to {VERSION}")
    try:
        message = _validate(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))[:80] or "message"
        raise InvalidMessageError(f"malformed: {where}: {problem['msg']}") from None
    if message["run"] != run_id:
        raise InvalidMessageError("foreign: it belongs to another run")
    if flaw := name_problem(message["id"]):
        raise InvalidMessageError(f"malformed: the id {flaw}")
    inputs = tuple(map(Source._make, message["inputs"]))
    if any("\0" in source.path for source in inputs):
        raise InvalidMessageError("malformed: an input path holds a NUL character")
    return ShardSpec(message["id"], inputs, message["fields"], message["generation"])
