"""A run's outputs, whether each is a file or a folder."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from shardfleet.spec.errors import StoreError
from shardfleet.spec.receipt import Content, Receipt
from shardfleet.spec.shard_spec import PRIVATE, RESERVED_NAMES, SUCCESS, Naming, ShardSpec
from shardfleet.storage.base import Staged, Store
from shardfleet.storage.disk import DiskStore

Shards = Callable[[], Iterable[ShardSpec]]


class UnmendedError(StoreError):
    """A commit was begun that nobody can finish. Only a reconcile clears it away."""


class FileOutputs:
    def __init__(self, store: Store, naming: Naming) -> None:
        self._store, self._naming = store, naming

    def names(self, shards: Shards, nested: list[str] | None = None) -> set[str]:
        """Of all the outputs that exist, and perhaps of more. `nested` is given folders that are other runs'."""

        def enter(folder: str) -> bool:
            above, _, name = folder.rpartition("/")
            if nested is not None and above and name == PRIVATE:
                nested.append(above)
            return name not in RESERVED_NAMES

        return {entry.name for entry in self._store.list(enter=enter) if entry.name != SUCCESS}

    def has(self, name: str) -> bool:
        return self._store.stat(name) is not None

    def holds_unlisted(self, name: str) -> bool:
        """Whether an output that `names` does not give has this name: a folder that shardfleet did not make."""
        return False

    def finish(self, name: str) -> bool:
        """Like `has`, once any commit that another has left half done is finished. May raise UnmendedError."""
        return self.has(name)

    def commit(self, writer: str, batch: Sequence[Staged]) -> Sequence[bool]:
        return self._store.commit(writer, batch)

    def receipts(self, names: set[str]) -> Iterator[Receipt]:
        return self._store.receipts(names)

    def past_receipts(self, names: Collection[str]) -> Iterator[Receipt]:
        return self._store.past_receipts(names)

    def is_untouched(self, receipt: Receipt) -> bool:
        """A closer look at one of `receipts`, before it is deleted."""
        return True

    def content(self, name: str) -> Content:
        """As it is now. Raises FileNotFoundError."""
        size, sha256 = self._store.digest(name)
        return Content(bytes=size, sha256=sha256)

    def delete(self, names: Collection[str]) -> None:
        self._store.delete(names)
        self._store.prune(names)

    def mend(self, shards: Shards) -> None:
        """Under the run's lock, see to whatever is neither an output nor on its way to being one."""

    def tidy(self, abandoned: Callable[[str], bool]) -> None:
        self._store.tidy(abandoned)

    def stop_commits(self) -> None:
        """Make those under way fail, even if they have passed their checks."""
        self._store.tidy(lambda writer: True)


class DiskFolders(FileOutputs):
    """A rename makes each appear whole."""

    _store: DiskStore

    def names(self, shards: Shards, nested: list[str] | None = None) -> set[str]:
        return set(filter(self.has, (shard.output_name(self._naming) for shard in shards())))

    def has(self, name: str) -> bool:
        return self._store.has_folder(name)

    def holds_unlisted(self, name: str) -> bool:
        return self.has(name)

    def content(self, name: str) -> Content:
        return self._store.folder_content(name)

    def delete(self, names: Collection[str]) -> None:
        self._store.delete_folders(names)
        self._store.prune(names)
