"""What a publish learns of URLs. It asks about a few thousand at most, and a silence is never taken for a change."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from shardfleet.inputs.listing import ListingWarnings
from shardfleet.inputs.lookup import Lookup
from shardfleet.spec.errors import NeedsUserError, StoreError, UsageError
from shardfleet.spec.iterables import spread
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Entry
from shardfleet.storage.sources import Sources
from shardfleet.text import locations
from shardfleet.text.display import one_line

MOST_PROBES = 2000


class EarlierInputs:
    """The inputs as the last publish stored them."""

    def __init__(self, known: Callable[[], Iterable[ShardSpec]]) -> None:
        self._known = known

    @cached_property
    def sources(self) -> dict[str, Source]:
        return {one.path: one for shard in self._known() for one in shard.inputs if one.start is None}

    def settled(self, source: Source) -> Source:
        """The source as it is now, or as it was if its version is unknown either now or then."""
        before = self.sources.get(source.path, source)
        return source if source.version and before.version else before


def probed(
    files: Iterable[Entry],
    sources: Sources,
    earlier: EarlierInputs,
    warnings: ListingWarnings,
    needs_size: Callable[[str], bool],
) -> Iterator[Entry]:
    """The files, with the size and version of those on the web where these can be had."""
    files = list(files)
    lookup = Lookup(sources.readers)
    urls = {file.name: sources.layout.location(file.name) for file in files if not file.version}
    asked = [url for name, url in urls.items() if len(urls) <= MOST_PROBES or needs_size(name)]
    tried = asked or spread(urls.values())
    found = lookup.many(tried)
    if tried and not found and not earlier.sources:
        raise _none_answers(tried[0], lookup.faults.get(tried[0]))
    absent = set(asked) - found.keys() - lookup.faults.keys()
    for file in files:
        if url := urls.get(file.name):
            _, size, version = found.get(url, file) if asked else file
            file = Entry(*earlier.settled(Source(file.name, size, version))[:3])
            if url in absent:
                warnings.dead_urls.add(file.name)
        yield file


def _none_answers(url: str, fault: StoreError | None) -> Exception:
    if fault is None:
        return UsageError(
            f"{one_line(locations.shown(url))} answers 404, and no URL of `input` was found.", "Correct it."
        )
    return UsageError(fault.cause, fault.fix) if isinstance(fault, NeedsUserError) else fault
