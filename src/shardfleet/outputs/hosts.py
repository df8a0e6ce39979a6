"""The host records in a run's output. Each has a number that only one host can create, and the highest counts."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

from shardfleet.model.hosting import HostRecord
from shardfleet.model.job import PRIVATE
from shardfleet.storage.base import Store

FOLDER = f"{PRIVATE}/hosts"
_NAME = re.compile(rf"{FOLDER}/(0|[1-9][0-9]{{0,30}})\.json")
_LARGEST = 64 * 1024


class HostRecords:
    def __init__(self, store: Store) -> None:
        self._store = store

    def _numbers(self) -> list[int]:
        names = (_NAME.fullmatch(entry.name) for entry in self._store.list(FOLDER))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest_first(self) -> Iterator[tuple[int, HostRecord | None]]:
        """None stands for a file that is no record."""
        for number in self._numbers():
            try:
                with self._store.open(_name(number)) as file:
                    record = HostRecord.model_validate_json(file.read(_LARGEST))
            except FileNotFoundError:
                continue
            except ValidationError:
                record = None
            yield number, record

    def newest(self) -> HostRecord | None:
        return next((record for _, record in self.newest_first() if record), None)

    def create(self, number: int, record: HostRecord) -> bool:
        return self._store.create(_name(number), _json(record))

    def rewrite(self, number: int, record: HostRecord) -> None:
        self._store.write(_name(number), _json(record))

    def delete_up_to(self, last: int) -> None:
        self._store.delete([_name(number) for number in reversed(self._numbers()) if number <= last])


def _name(number: int) -> str:
    return f"{FOLDER}/{number}.json"


def _json(record: HostRecord) -> bytes:
    return record.model_dump_json(indent=2).encode()
