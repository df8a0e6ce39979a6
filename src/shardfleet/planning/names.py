"""The names that a run's outputs would take, and whatever stands in their way."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress

from shardfleet.output.records import Records
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.shard_spec import Naming, ShardSpec, name_problem
from shardfleet.storage import open_store
from shardfleet.storage.base import Store
from shardfleet.text import locations
from shardfleet.text.display import one_line


def _folded(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


class OutputNames:
    """Only hashes are kept, so that millions fit. `jobs` streams those added so far, to name the two in a clash."""

    def __init__(
        self, naming: Naming, shards: Callable[[], Iterable[ShardSpec]], *, from_manifest: bool
    ) -> None:
        self._naming = naming
        self._shards = shards
        self._from_manifest = from_manifest
        self._exact: set[int] = set()
        self._of_mixed_case: set[int] = set()
        self._folders: set[str] = set()
        self.case_twins: tuple[str, str] | None = None

    def add(self, shard: ShardSpec) -> str:
        name = shard.output_name(self._naming)
        if flaw := name_problem(shard.id) or (name != shard.id and name_problem(name)):
            raise UsageError(
                f"The shard id `{one_line(shard.id[:200])}` {flaw}.",
                "Rename the input, or give it another `id` in a manifest.",
            )
        if hash(name) in self._exact:
            self._refuse_twin(shard, name)
        if self.case_twins is None:
            self._look_for_case_twin(name)
        self._exact.add(hash(name))
        self._folders.add(name.rpartition("/")[0])
        return name

    def _all(self) -> Iterator[str]:
        return (shard.output_name(self._naming) for shard in self._shards())

    def _look_for_case_twin(self, name: str) -> None:
        folded = _folded(name)
        key = hash(folded)
        if key in self._of_mixed_case or (folded != name and key in self._exact):
            self.case_twins = next(((other, name) for other in self._all() if _folded(other) == folded), None)
        if folded != name:
            self._of_mixed_case.add(key)

    def _refuse_twin(self, shard: ShardSpec, name: str) -> None:
        for twin in self._shards():
            if twin.output_name(self._naming) == name:
                first, second = (
                    one_line(each.inputs[0].shown if twin.id == shard.id and each.inputs else each.id)
                    for each in (twin, shard)
                )
                raise UsageError(
                    f"Two shards, `{first}` and `{second}`, would both write `{one_line(name)}`.",
                    _own_ids(twin, shard)
                    if self._from_manifest
                    else "Rename one, narrow the glob, or use a manifest.",
                )

    def require_room(self, store: Store, outputs: Callable[[], Set[str]], going: Set[str]) -> None:
        """Check that each name's folder can be made and written to. `going` are files that will have been deleted."""
        folders = {
            folder.rsplit("/", up)[0]
            for folder in self._folders - {""}
            for up in range(folder.count("/") + 1)
        }
        for folder in folders:
            if hash(folder) in self._exact or (
                not store.remote and folder not in going and store.stat(folder)
            ):
                raise UsageError(
                    f"The output `{one_line(folder)}` would hold another shard's."
                    if self._naming.of_folders and hash(folder) in self._exact
                    else f"`{one_line(folder)}` would be both a file and a folder in the output.",
                    "Change one of the ids, or set a `suffix`.",
                )
        closed = {one for one in folders if not store.remote and _is_closed(f"{store.location}/{one}")}
        if not closed:
            return
        for name in self._all():
            folder = os.path.dirname(name)
            while folder and not os.path.isdir(f"{store.location}/{folder}"):
                folder = os.path.dirname(folder)
            if folder in closed and name not in outputs():
                raise UsageError(
                    f"Cannot write {one_line(name)}: {one_line(f'{store.location}/{folder}')} is not writable.",
                    "Let this user write to that folder.",
                )

    def refuse_other_runs(self, location: str, nested: Iterable[str]) -> None:
        """One output folder may lie inside another, as long as no file is claimed by both."""
        for other in (*(f"{location}/{folder}" for folder in nested), *folders_above(location)):
            with suppress(StoreError):  # what lies above may be closed to us
                records = Records(open_store(other))
                record = records.run()
                if record is None:
                    continue
                naming = record.naming
                for shard in records.shards():
                    path = f"{other}/{shard.output_name(naming)}"
                    if path.startswith(f"{location}/") and hash(path[len(location) + 1 :]) in self._exact:
                        raise UsageError(
                            f"{one_line(path)} is an output of another run, which writes to {one_line(other)}.",
                            "Choose an `output` that neither holds that folder nor lies inside it.",
                        )


def _is_closed(folder: str) -> bool:
    return not os.access(folder, os.W_OK | os.X_OK) and os.path.isdir(folder)


def folders_above(location: str) -> Iterator[str]:
    folder = locations.split(location)[0]
    while folder not in ("/", "s3:/"):
        yield folder
        folder = locations.split(folder)[0]


def _own_ids(first: ShardSpec, second: ShardSpec) -> str:
    differing = [
        name
        for name, value in first.fields.items()
        if type(value) in (str, int) and second.fields.get(name) != value
    ]
    if not differing:
        return "Remove one of the two rows, or give each its own id."
    column = min(differing, key=lambda name: (not name.lower().endswith("id"), len(str(first.fields[name]))))
    return (
        f"Give each row its own id. The columns are {one_line(', '.join(first.fields)[:1000])}; for example, add:\n"
        f'  [table]\n  id = "{{{one_line(column)}}}"'
    )
