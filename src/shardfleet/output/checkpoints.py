"""Checkpoints in the store. The newest complete one of each shard is kept."""

import secrets
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, ValidationError

from shardfleet.output.records import key_of
from shardfleet.spec.shard_spec import PRIVATE, ShardSpec
from shardfleet.storage.base import Store

_FOLDER = f"{PRIVATE}/checkpoints"
_MOST_LISTED = 200


class Checkpoint(BaseModel):
    """Written after its data, so that it never points at half a file."""

    data: str
    filename: str
    counts: dict[str, int | float]
    generation: int
    code_hash: str


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store

    def among(self, shard_ids: Iterable[str]) -> set[str]:
        """Those that have one. A short listing settles it for most runs, and a long one would cost more than asking."""
        listed = {entry.name for entry in islice(self._store.list(_FOLDER), _MOST_LISTED)}
        if not listed:
            return set()
        names = {shard_id: f"{_FOLDER}/{key_of(shard_id)}.json" for shard_id in shard_ids}
        if len(listed) < _MOST_LISTED:
            return {shard_id for shard_id, name in names.items() if name in listed}
        return {shard_id for shard_id, name in names.items() if self._store.stat(name)}

    def _latest(self, shard_id: str) -> Checkpoint | None:
        try:
            return Checkpoint.model_validate_json(
                self._store.read(f"{_FOLDER}/{key_of(shard_id)}.json") or b""
            )
        except ValidationError:
            return None

    def save(self, shard: ShardSpec, code_hash: str, file: Path, counts: Mapping[str, float]) -> None:
        previous = self._latest(shard.id)
        checkpoint = Checkpoint(
            data=f"{key_of(shard.id)}.{secrets.token_hex(8)}.data",
            filename=file.name,
            counts=dict(counts),
            generation=shard.generation,
            code_hash=code_hash,
        )
        self._store.write(f"{_FOLDER}/{checkpoint.data}", file)
        self._store.write(f"{_FOLDER}/{key_of(shard.id)}.json", checkpoint.model_dump_json().encode())
        if previous is not None:
            self._store.delete([f"{_FOLDER}/{Path(previous.data).name}"])

    def load(self, shard: ShardSpec, code_hash: str, folder: Path) -> tuple[Path, dict[str, float]] | None:
        """Copy the checkpoint into `folder`, unless other code or an earlier generation made it."""
        checkpoint = self._latest(shard.id)
        if checkpoint is None or (checkpoint.generation, checkpoint.code_hash) != (
            shard.generation,
            code_hash,
        ):
            return None
        target = folder / Path(checkpoint.filename).name
        try:
            self._store.download(f"{_FOLDER}/{Path(checkpoint.data).name}", target)
        except FileNotFoundError:
            return None
        return target, checkpoint.counts

    def drop(self, shard_ids: Iterable[str]) -> None:
        for shard_id in self.among(shard_ids):
            checkpoint = self._latest(shard_id)
            self._store.delete([f"{_FOLDER}/{key_of(shard_id)}.json"])
            if checkpoint is not None:
                self._store.delete([f"{_FOLDER}/{Path(checkpoint.data).name}"])

    def drop_all(self) -> None:
        self._store.delete([entry.name for entry in self._store.list(_FOLDER)])
