"""The size and version of files that are known only by name."""

import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from shardfleet.model import locations
from shardfleet.model.errors import StoreError
from shardfleet.storage import open_store
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map

_HEAD_THREADS = 16
_WORTH_A_LISTING = 50
_LISTED_PER_WANTED = 20  # about what one HEAD request costs
_MOST_HELD = 200_000
_MOST_LISTINGS = 64


class Lookup:
    """In a bucket, a folder that many rows name is listed as far as pays. The rest go by parallel HEADs."""

    def __init__(self) -> None:
        self._listings: dict[str, Iterator[Entry]] = {}
        self._listed: dict[str, Entry] = {}

    def one(self, location: str) -> Entry | None:
        folder, name = locations.split(location)
        try:
            return open_store(folder).stat(name)
        except StoreError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP):
                return None
            raise

    def many(self, wanted: Sequence[str]) -> dict[str, Entry]:
        """The files that exist, by location."""
        by_folder: dict[str, set[str]] = defaultdict(set)
        for location in filter(locations.is_remote, wanted):
            by_folder[locations.split(location)[0]].add(location)
        for folder, members in by_folder.items():
            if len(members) >= _WORTH_A_LISTING:
                self._list_towards(folder, {member for member in members if member not in self._listed})
        found = {location: self._listed.pop(location) for location in wanted if location in self._listed}
        rest = [location for location in wanted if location not in found]
        files = ordered_map(self.one, rest, _HEAD_THREADS if by_folder else 1)
        return found | {location: file for location, file in zip(rest, files, strict=True) if file}

    def _list_towards(self, folder: str, missing: set[str]) -> None:
        if folder not in self._listings:
            if len(self._listings) >= _MOST_LISTINGS:
                del self._listings[next(iter(self._listings))]
            self._listings[folder] = open_store(folder).list(enter=lambda _: False)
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
