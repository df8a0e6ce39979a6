"""Compare-and-swap on a store: each version of a record is a new numbered file, and only one writer gets a number."""

import re
from contextlib import suppress

from shardfleet.spec.errors import StoreError
from shardfleet.storage.base import Store


class NumberedFiles:
    """`digits` is the width to which numbers are padded in the files' names."""

    def __init__(self, store: Store, folder: str, digits: int = 1) -> None:
        self._store = store
        self._folder = folder
        self._digits = digits

    def name(self, number: int) -> str:
        return f"{self._folder}/{number:0{self._digits}}.json"

    def numbers(self) -> list[int]:
        """The highest first."""
        numbers = []
        for entry in self._store.list(self._folder):
            match = re.search(r"/([0-9]{1,30})\.json$", entry.name)
            if match and entry.name == self.name(int(match[1])):
                numbers.append(int(match[1]))
        return sorted(numbers, reverse=True)

    def append(self, number: int, content: bytes, *, keep: int) -> bool:
        """Make `number` the newest version, and keep that many. False if another writer has got that far."""
        if not self._store.create(self.name(number), content):
            return False
        # Old files are deleted, so a free name alone does not prove that nobody has gone past it.
        numbers = self.numbers()
        if numbers and numbers[0] > number:
            return False
        with suppress(StoreError):
            self.delete([old for old in numbers if old <= number - keep])
        return True

    def delete(self, numbers: list[int]) -> None:
        """The lowest first, so that an old version never passes for the newest."""
        self._store.delete([self.name(number) for number in sorted(numbers)])
