"""What a plan has found, and what carrying it out takes. Shards are listed by their ids."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardfleet.planning.staleness import Staleness
from shardfleet.spec.shard_spec import ShardSpec


@dataclass
class StaleOutputs:
    """The outputs that have one cause to be out of date."""

    outputs: int = 0
    names: dict[str, None] = field(default_factory=dict)  # of the files that are concerned

    def add(self, names: Iterable[str]) -> None:
        self.outputs += 1
        self.names.update(dict.fromkeys(names))


@dataclass
class Work:
    """The shards that consumers are to make."""

    by_rows: bool
    shards: int = 0
    of_rows: list[ShardSpec] = field(default_factory=list)  # a shard handler may have millions

    def add(self, shard: ShardSpec) -> None:
        self.shards += 1
        if self.by_rows:
            self.of_rows.append(shard)


@dataclass
class Tasks:
    to_make: Work
    findings: dict[Staleness, StaleOutputs] = field(default_factory=lambda: defaultdict(StaleOutputs))
    unanswered: frozenset[Staleness] = frozenset()
    stale_versions: set[str] = field(default_factory=set)  # of the code, by key
    thinned_groups: int = 0  # that are in question because they have lost files

    # Shards with an output that stays
    kept: int = 0
    kept_rows: int = 0
    relisted: int = 0  # only their stamps are new
    kept_inputs: dict[str, str | None] = field(default_factory=dict)  # with the hash of today's inputs
    kept_versions: set[str] = field(default_factory=set)
    orphans: list[str] = field(default_factory=list)
    adopted: list[str] = field(default_factory=list)
    disowned: list[str] = field(default_factory=list)  # among the adopted: damaged, so their receipts lapse

    # Shards with an output that goes
    remade: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)  # among those two: some or all of their inputs are gone
    replaced: int = 0  # with their whole run
    irreplaceable: list[str] = field(default_factory=list)  # the names of those that shardfleet did not make

    # Shards with no output
    added: int = 0
    outdated: list[str] = field(default_factory=list)  # any work on them so far is of other inputs or code
    resigned: list[str] = field(default_factory=list)  # the same inputs, under URLs with a new signature
    dropped: list[str] = field(default_factory=list)  # their inputs are gone
    awaited: list[str] = field(default_factory=list)  # the step before has yet to make their inputs
    failed: set[str] = field(default_factory=set)  # and not to be tried again

    restored: list[str] = field(default_factory=list)  # an earlier output is right again
    released: set[str] = field(default_factory=set)  # under --head, the only ones that may be queued
