"""Choosing the reader for a path or a URL."""

import threading
from typing import TYPE_CHECKING

from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage import open_store
from shardfleet.storage.base import Reader
from shardfleet.storage.commits import Commits
from shardfleet.storage.disk import DiskStore
from shardfleet.text import locations

if TYPE_CHECKING:
    from shardfleet.storage.web import Web

_DEFAULTS = FetchKeys()


class Readers:
    """One reader for each origin. `own_bucket` gets the output's credentials, and other buckets those for inputs."""

    def __init__(
        self, settings: FetchKeys = _DEFAULTS, own_bucket: str = "", commits: Commits | None = None
    ) -> None:
        self._commits = commits or Commits()
        self._settings = settings
        self._own_bucket = own_bucket
        self._by_origin: dict[str, Reader] = {"": DiskStore("")}
        self._web: Web | None = None
        self._lock = threading.Lock()

    def find(self, location: str) -> tuple[Reader, str]:
        """Return the reader for a location, and the name that the file or folder has there."""
        if location.startswith("/"):
            return self._by_origin[""], location[1:]
        origin = locations.origin_of(location)
        with self._lock:
            if locations.is_web(location):
                from shardfleet.storage.web import Web

                if self._web is None:
                    self._web = Web(self._settings)

                return self._web, location
            if origin not in self._by_origin:
                self._by_origin[origin] = self._open(origin)
        return self._by_origin[origin], location[len(origin) + 1 :]

    def _open(self, origin: str) -> Reader:
        if locations.is_s3(origin):
            return open_store(origin, is_input=origin != self._own_bucket)
        from shardfleet.storage.drivers import Driver
        from shardfleet.storage.hub import Hub

        if locations.scheme_of(origin) == "hf" and origin != "hf://buckets":
            return Hub(origin, self._settings, self._commits)
        return Driver(origin, self._settings)

    def close(self) -> None:
        if self._web:
            self._web.close()
