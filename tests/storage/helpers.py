import hashlib
import uuid
from pathlib import Path

from shardfleet.spec.receipt import adopted
from shardfleet.storage.base import Staged, Store

PART = 5 * 1024 * 1024  # the smallest that S3 allows


def stage(store: Store, scratch: Path, writer: str, name: str, data: bytes, **counts: float) -> Staged:
    path = store.staging(writer, scratch) / uuid.uuid4().hex
    path.write_bytes(data)
    receipt = adopted(name, name, {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()})
    receipt.update(counts=counts, consumer=writer, attempt=1, generation=0)
    return Staged(str(path), receipt)
