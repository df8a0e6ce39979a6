"""The size and version of files that are known only by name."""

import errno
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from shardfleet.spec.errors import DeadUrlError, StoreError
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at
from shardfleet.text import locations

_HEAD_THREADS = 16
_WORTH_A_LISTING = 50
_LISTED_PER_WANTED = 20  # about what one HEAD request costs
_MOST_HELD = 200_000
_MOST_LISTINGS = 64
_MOST_SILENCES = 16  # in a row, before a host is asked no more


class Lookup:
    """In a bucket, a folder that many rows name is listed as far as pays. The rest go by parallel HEADs.

    A fault of a disk or a bucket is raised. That of any other URL is kept in `faults`.
    """

    def __init__(self, readers: Readers) -> None:
        self.faults: dict[str, StoreError] = {}
        self._readers = readers
        self._silences = Counter[str]()
        self._last_fault: dict[str, StoreError] = {}
        self._listings: dict[str, Iterator[Entry]] = {}
        self._listed: dict[str, Entry] = {}

    def one(self, location: str) -> Entry | None:
        reader, name = self._readers.find(location)
        origin = reader.remote and locations.origin_of(location)
        if origin and self._silences[origin] >= _MOST_SILENCES:
            self.faults[location] = self._last_fault[origin]
            return None
        try:
            found = reader.stat(name)
        except StoreError as error:
            if origin and locations.is_foreign(location):
                self.faults[location] = self._last_fault[origin] = error
                if not isinstance(error, DeadUrlError):
                    self._silences[origin] += 1
            elif getattr(error.__cause__, "errno", None) not in (errno.ENAMETOOLONG, errno.ELOOP):
                raise
            return None
        if origin:
            self._silences[origin] = 0
        return found

    def many(self, wanted: Sequence[str]) -> dict[str, Entry]:
        """The files that exist, by location."""
        by_folder: dict[str, set[str]] = defaultdict(set)
        for location in filter(locations.is_remote, wanted):
            by_folder[locations.split(location)[0]].add(location)
        for folder, members in by_folder.items():
            if len(members) >= _WORTH_A_LISTING and not locations.is_web(folder):
                self._list_towards(folder, {member for member in members if member not in self._listed})
        found = {location: self._listed.pop(location) for location in wanted if location in self._listed}
        rest = [location for location in wanted if location not in found]
        files = ordered_map(self.one, rest, _HEAD_THREADS if by_folder else 1)
        return found | {location: file for location, file in zip(rest, files, strict=True) if file}

    def _list_towards(self, folder: str, missing: set[str]) -> None:
        if folder not in self._listings:
            if len(self._listings) >= _MOST_LISTINGS:
                del self._listings[next(iter(self._listings))]
            self._listings[folder] = folder_at(folder, self._readers).list(enter=lambda _: False)
        budget = min(_LISTED_PER_WANTED * len(missing), _MOST_HELD - len(self._listed))
        try:
            for file in islice(self._listings[folder], budget):
                location = f"{folder}/{file.name}"
                self._listed[location] = file
                missing.discard(location)
                if not missing:
                    return
        except StoreError:
            return  # a key may be allowed to read but not to list, and HEAD reports any other fault
