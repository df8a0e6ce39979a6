"""The output as the holder of a run's lock sees it: once the lock has passed on, its changes fail.

A check of the lock is not enough, since a process can freeze just after it. So each change goes by way of the
holder's own folder, which is made before the check, and a new holder starts by taking all other such folders away.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardfleet.spec.errors import LedgerError
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Store

STAGING = f"{PRIVATE}/tmp"
HOLDER = "@"  # begins the name of a holder's folder, and of no consumer's


class LockLostError(LedgerError):
    def __init__(self) -> None:
        super().__init__(
            "This process lost the run's lock: it was suspended or cut off, or Redis lost its data.",
            "Repeat the command.",
        )


class Fence(Store):
    """`require_lock` raises LockLostError unless the lock is still held."""

    def __init__(self, location: str, token: str, require_lock: Callable[[], None]) -> None:
        super().__init__(location)  # type: ignore[call-arg]  # of the store that this is mixed into
        self._folder = f"{STAGING}/{HOLDER}{token}"
        self._require_lock = require_lock

    @abstractmethod
    def evict(self) -> None:
        """Make whatever earlier holders were about to do fail."""


_held: ContextVar[Fence | None] = ContextVar("fence", default=None)


@contextmanager
def fenced_by(fence: Fence) -> Iterator[None]:
    """Inside, this thread's changes to the run's records need the lock. Other threads' do not."""
    fence.evict()
    outer = _held.set(fence)
    try:
        yield
    finally:
        _held.reset(outer)


def fenced(store: Store) -> Store:
    """`store`, behind its fence if this thread holds its run's lock."""
    fence = _held.get()
    return fence if fence is not None and fence.location == store.location else store
