"""Where this host finds the inputs that a run's shards name."""

from collections.abc import Mapping
from typing import NamedTuple

from shardfleet.text import locations


class InputLayout(NamedTuple):
    root: str = ""  # what names are relative to, unless the inputs lie in several stores
    mounts: Mapping[str, str] = {}  # then: the folder that each first part of a name stands for
    urls: Mapping[str, str] = {}  # whole URLs by name, where the name is not enough, as for a signed one
    is_open: bool = False  # a name may be any path or URL, as in a manifest

    @property
    def roots(self) -> list[str]:
        return [*self.mounts.values()] or [self.root]

    @property
    def is_remote(self) -> bool:
        return any(map(locations.is_remote, self.roots))

    def allows(self, name: str) -> bool:
        """Whether a shard may name this input. Unless the layout is open, it must lie inside one of the roots."""
        if self.is_open:
            return True
        parts = name.split("/")
        if not parts[0] or ".." in parts or locations.is_remote(name):
            return False
        return not self.mounts or parts[0] in self.mounts

    def location(self, name: str) -> str:
        if self.is_open:
            return locations.resolve(name, self.root)
        if name in self.urls:
            return self.urls[name]
        label, _, below = name.partition("/")
        return locations.join(self.mounts[label], below) if self.mounts else locations.join(self.root, name)
