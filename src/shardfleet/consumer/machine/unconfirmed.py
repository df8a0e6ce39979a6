"""Whether a failure is the shard's, or only shows that the handler process is broken."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field

from shardfleet.spec.blame_rule import is_confirmed
from shardfleet.spec.failure import Fault
from shardfleet.spec.shard_spec import ShardSpec

FIRST_LIMIT = 3  # shards that fail in a row before the process is replaced
_GROWTH = 8
_CONVINCING = 2  # shards on which a kind of error has been proven


def kind_of(fault: Fault, shard: ShardSpec) -> str:
    """The error without what varies from one shard to the next."""
    text = re.sub(r"\S*/\S*", "", fault.summary)
    for name in (shard.id, *(source.path for source in shard.inputs[:1])):
        text = text.replace(posixpath.basename(name), "")
    return re.sub(r"0x[0-9a-f]+|\d+", "", text)


@dataclass
class UnconfirmedFailures:
    """What one consumer has learnt. A failure is proven by a fresh process, or by a later success beside it."""

    limit: int = FIRST_LIMIT
    familiar_limit: int = FIRST_LIMIT * _GROWTH  # for an error that bad inputs are known to give
    unproven: dict[str, tuple[str, float]] = field(default_factory=dict)  # in this process: kind and time
    against: set[str] = field(default_factory=set)  # those of them that have failed nowhere else
    earlier: set[str] = field(default_factory=set)  # shards that failed in processes now gone
    proven: dict[str, str] = field(default_factory=dict)
    proofs: Counter[str] = field(default_factory=Counter)  # by kind
    misleading: set[str] = field(default_factory=set)  # kinds that a broken process has given healthy shards

    def failed(self, shard: str, kind: str, at: float, *, elsewhere: bool) -> None:
        """In the present process, which has run something else before."""
        self.unproven[shard] = (kind, at)
        known = self.proven.get(shard) == kind or elsewhere or shard in self.earlier
        if not known or kind in self.misleading:
            self.against.add(shard)

    def prove(self, shard: str, kind: str) -> None:
        self.proofs[kind] += self.proven.get(shard) != kind
        self.proven[shard] = kind

    def succeeded(self, shard: str, started: float) -> None:
        """The process was sound at `started`."""
        self.limit = max(self.limit, 2 * len(self.against) + 1)  # bad inputs can run that long
        self.forget(shard)
        for other, (kind, at) in list(self.unproven.items()):
            if is_confirmed(at, started):
                self.prove(other, kind)
                del self.unproven[other]
                self.against.discard(other)

    def mended(self, kind: str) -> None:
        """A shard that failed in this way has succeeded in a fresh process."""
        self.misleading.add(kind)
        self.limit = FIRST_LIMIT if self.proofs[kind] < _CONVINCING else self.limit

    def process_ended(self) -> None:
        self.earlier.update(self.unproven)
        self.unproven, self.against = {}, set()

    def forget(self, shard: str) -> None:
        self.unproven.pop(shard, None)
        self.proven.pop(shard, None)
        self.earlier.discard(shard)
        self.against.discard(shard)

    def is_bad_input(self, shard: str, kind: str | None, *, elsewhere: bool) -> bool:
        """With no `kind`, whether any failure of this shard could be believed."""
        if shard in self.proven and kind in (None, self.proven[shard]):
            return True
        return (elsewhere or shard in self.earlier) and any(
            self.proofs[one] >= _CONVINCING and one not in self.misleading
            for one in (self.proofs if kind is None else [kind])
        )

    def wants_fresh_process(self, kind: str) -> bool:
        """Each time that it says so, it takes far more failures to say so again."""
        if self.proofs[kind] and kind not in self.misleading:
            wanted = len(self.against) >= self.familiar_limit
            self.familiar_limit *= _GROWTH if wanted else 1
        else:
            wanted = len(self.against) >= self.limit
            self.limit *= _GROWTH if wanted else 1
        return wanted
