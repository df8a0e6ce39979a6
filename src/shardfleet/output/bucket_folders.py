"""Folders as outputs in a bucket, which has no rename.

    staged/<writer>/<token>/   1. The writer uploads its files here, and then its receipt.
    claims/<name>              2. It names that place here, with a conditional write. The first one wins.
                               3. Anyone copies the files from there to the folder.
    whole/<name>               4. Anyone copies the receipt here, and deletes what was staged.

Steps 3 and 4 only copy what is staged, so deleting that stops every writer, even a frozen one. A claim is taken away
only under the run's lock, and last, so two attempts are never in one folder.
"""

import json
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from shardfleet.output.committed import FileOutputs, Shards, UnmendedError
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.receipt import Content, FolderFile, Receipt, files_of
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Staged
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.s3 import S3Store
from shardfleet.text.display import one_line

_STAGED, _CLAIMS, _WHOLE = (f"{PRIVATE}/{part}" for part in ("staged", "claims", "whole"))
_ATTEMPT = "shardfleet-attempt"  # in each file's metadata: a token, and how many files came with it
_ADOPTED = b"adopted"
_THREADS = 8


class BucketFolders(FileOutputs):
    _store: S3Store

    def _listed(self, folder: str) -> list[str]:
        return [entry.name for entry in self._store.list(folder)]

    def _noted_in(self, folder: str) -> set[str]:
        return {name[len(folder) + 1 :] for name in self._listed(folder)}

    def _with_files(self, names: Collection[str]) -> set[str]:
        parents = {posixpath.dirname(name) for name in names}
        found = ordered_map(lambda parent: [*self._store.folders_in(parent)], parents, _THREADS)
        return {name for folders in found for name in folders if name in names}

    def _staged_for(self, name: str) -> str | None:
        """The place that its claim names. Empty if it names none, as an adopted folder's does."""
        claim = self._store.read(f"{_CLAIMS}/{name}")
        if claim is None:
            return None
        place = claim.decode(errors="replace")
        return place if place.startswith(f"{_STAGED}/") else ""

    def names(self, shards: Shards, nested: list[str] | None = None) -> set[str]:
        return self._with_files(self._noted_in(_WHOLE))

    def has(self, name: str) -> bool:
        return bool(self._store.stat(f"{_WHOLE}/{name}") and next(self._store.list(name), None))

    def holds_unlisted(self, name: str) -> bool:
        parent = posixpath.dirname(name)
        if parent not in self._folders:
            self._folders[parent] = set(self._store.folders_in(parent))
        if name not in self._folders[parent] or self._staged_for(name) is not None:
            return False
        return not any(_ATTEMPT in metadata for metadata in map(self._store.metadata, self._listed(name)))

    @cached_property
    def _folders(self) -> dict[str, set[str]]:
        """By parent, as they were when they were first asked for."""
        return {}

    def commit(self, writer: str, batch: Sequence[Staged]) -> Sequence[bool]:
        return [*ordered_map(lambda staged: self._commit(writer, staged), batch, min(len(batch), 2))]

    def _commit(self, writer: str, staged: Staged) -> bool:
        name, files = staged.receipt["output"], staged.receipt["files"]
        receipt = json.dumps(staged.receipt, separators=(",", ":")).encode()
        if self._staged_for(name) is None:
            # New for each try, or a second upload could bring back what a `redo` had deleted.
            token = secrets.token_hex(12)
            place = f"{_STAGED}/{writer}/{token}"
            metadata = {_ATTEMPT: f"{token} {len(files)}"}

            def upload(number: int) -> None:
                self._store.put(
                    f"{place}/{number}", Path(staged.path, files[number]["name"]), writer, metadata
                )

            for _ in ordered_map(upload, range(len(files)), _THREADS):
                pass
            self._store.put(f"{place}/receipt", receipt, writer, {})
            if not self._store.create(f"{_CLAIMS}/{name}", place.encode()):
                self._unstage(place)
        with suppress(UnmendedError):
            return self.finish(name) and self._store.read(f"{_WHOLE}/{name}") == receipt
        return False

    def finish(self, name: str) -> bool:
        place = self._staged_for(name)
        if place is None:
            return False
        data = self._store.read(f"{place}/receipt") if place else None
        if data:
            files = json.loads(data)["files"]

            def copy(number: int) -> bool:
                return self._store.copy(
                    f"{place}/{number}", f"{name}/{files[number]['name']}", files[number]["bytes"]
                )

            if all(ordered_map(copy, range(len(files)), _THREADS)):
                self._store.copy(f"{place}/receipt", f"{_WHOLE}/{name}")
            self._unstage(place)
        if not self.has(name):
            raise UnmendedError(f"The commit of {name} cannot be finished.")
        return True

    def _unstage(self, place: str) -> None:
        self._store.delete([f"{place}/receipt"])  # first, since it stands for all the rest
        self._store.delete(self._listed(place))

    def receipts(self, names: set[str]) -> Iterator[Receipt]:
        def if_sizes_match(receipt: Receipt) -> Receipt | None:
            sizes = {entry.name: entry.size for entry in self._store.list(receipt["output"])}
            return (
                receipt
                if all(sizes.get(file["name"]) == file["bytes"] for file in files_of(receipt))
                else None
            )

        for receipt in filter(None, ordered_map(if_sizes_match, self.past_receipts(names), _THREADS)):
            names.discard(receipt["output"])
            yield receipt

    def past_receipts(self, names: Collection[str]) -> Iterator[Receipt]:
        ordered = sorted(names)
        found = ordered_map(self._store.read, [f"{_WHOLE}/{name}" for name in ordered], 2 * _THREADS)
        for name, data in zip(ordered, found, strict=True):
            with suppress(ValueError, KeyError):
                receipt = json.loads(data or "")
                if receipt["output"] == name:
                    yield receipt

    def is_untouched(self, receipt: Receipt) -> bool:
        """A file that another has written has none of our metadata, and neither has one in a copied output."""

        def is_ours(file: FolderFile) -> bool:
            name = file["name"]
            return _ATTEMPT in self._store.metadata(name) or self._store.digest(name)[1] == file["sha256"]

        return all(ordered_map(is_ours, files_of(receipt), _THREADS))

    def content(self, name: str) -> Content:
        return self._store.folder_content(name)

    def delete(self, names: Collection[str]) -> None:
        for _ in ordered_map(self._retract, names, 4):
            pass

    def _retract(self, name: str) -> None:
        if place := self._staged_for(name):
            self._unstage(place)
        elif place is not None:
            self._store.write(f"{_CLAIMS}/{name}", b"")  # it is adopted no more
        elif not self._store.create(f"{_CLAIMS}/{name}", b""):  # which keeps writers out meanwhile
            return self._retract(name)
        self._store.delete([f"{_WHOLE}/{name}"])
        self._store.delete(self._listed(name))
        self._store.delete([f"{_CLAIMS}/{name}"])
        return None

    def mend(self, shards: Shards) -> None:
        specs = {shard.output_name(self._naming): shard.generation for shard in shards()}
        filled = self._with_files(specs)  # before the claims are listed, since a claim comes before its files
        claimed = self._noted_in(_CLAIMS)
        for name in claimed - (self._noted_in(_WHOLE) & filled):
            if name in filled and self._store.read(f"{_CLAIMS}/{name}") == _ADOPTED:
                self._store.write(f"{_WHOLE}/{name}", b"")  # an adoption that was cut short
            place = self._staged_for(name)
            is_under_way = place and self._store.stat(f"{place}/receipt")
            if (name not in specs or not is_under_way) and not self.has(name):
                self._retract(name)
        for name in filled - claimed:
            self._adopt(name, is_redone=specs[name] > 0)

    def _adopt(self, name: str, *, is_redone: bool) -> None:
        """Files with no claim: another program's, or ours from a run whose records are lost, or a late copy."""
        files = self._listed(name)
        if any(f"/{PRIVATE}/" in file for file in files):
            raise UsageError(
                f"{self._store.location}/{one_line(name)} is another run's output.",
                "Choose another `output`.",
            )
        attempts = [one.get(_ATTEMPT) for one in ordered_map(self._store.metadata, files, _THREADS)]
        ours = [attempt for attempt in attempts if attempt]
        is_one_whole_attempt = len(set(ours)) == 1 and ours[0].endswith(f" {len(ours)}")
        is_whole = not ours or (is_one_whole_attempt and not is_redone)
        if not is_whole:
            self._retract(name)
        elif self._store.create(f"{_CLAIMS}/{name}", _ADOPTED):
            self._store.write(f"{_WHOLE}/{name}", b"")

    def tidy(self, abandoned: Callable[[str], bool]) -> None:
        super().tidy(abandoned)
        with suppress(StoreError):  # leftovers never fail a run
            if places := {posixpath.dirname(name) for name in self._listed(_STAGED)}:
                unfinished = self._noted_in(_CLAIMS) - self._noted_in(_WHOLE)
                for place in places - set(map(self._staged_for, unfinished)):
                    if abandoned(place.split("/")[-2]):
                        self._unstage(place)

    def stop_commits(self) -> None:
        super().stop_commits()
        self._store.delete(self._listed(_STAGED))
        unfinished = self._noted_in(_CLAIMS) - self._noted_in(_WHOLE)
        self.delete([name for name in unfinished if self._store.read(f"{_CLAIMS}/{name}") != _ADOPTED])
