"""What a publish would change: today's inputs against the stored shard list. Planning writes nothing to the output."""

import json
import tempfile
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Self

from shardfleet.inputs.discovery import cutter_for, discover, input_root
from shardfleet.model import locations
from shardfleet.model.errors import StoppedError, UsageError
from shardfleet.model.job import MAX_SHARDS, Job, Source, name_problem
from shardfleet.model.run import Run
from shardfleet.model.text import one_line, some_of
from shardfleet.model.units import plural
from shardfleet.outputs.records import Records, shard_line
from shardfleet.producer.recipe import require_same_recipe
from shardfleet.storage import open_store

MAX_SHARD_BYTES = 3 * 1024 * 1024  # of one shard's description, so that it fits in a message
_OFFSET_BITS = 48
_SEEN = -1  # never the value of hash()


def _fingerprint(job: Job) -> int:
    return hash((job.inputs, json.dumps(job.fields, sort_keys=True) if job.fields else ""))


def _job_from(line: bytes) -> Job:
    shard_id, inputs, fields = json.loads(line)
    return Job(shard_id, tuple(map(Source._make, inputs)), fields)


def require_earlier_stages(run: Run) -> None:
    for path in run.after:
        stage = Run.load(run.locate(path))
        if Records(open_store(stage.output_location)).summary() is None:
            raise StoppedError(
                f"{one_line(run.name)} comes after {path}, and {stage.output_location} has no _SUCCESS.",
                "Finish that stage first; `shardfleet run` takes several run files, in order.",
            )


class Plan:
    """Shards are spooled to a temporary file, so that millions of them fit in little memory."""

    def __init__(self, run: Run, records: Records) -> None:
        self.run = run
        self.records = records
        self.record = records.run()
        if self.record is not None:
            require_same_recipe(run, self.record)
        require_earlier_stages(run)
        self.based_on = records.shards_version()
        self.cutter = cutter_for(run, self.record.survey if self.record else None)
        self.total = 0
        self.added = 0
        self.changed_done: list[str] = []  # their outputs were made from an older input
        self.changed_open: list[str] = []
        self.dropped: list[str] = []  # their inputs went before they had outputs
        self._spool = tempfile.TemporaryFile(prefix="shardfleet-")  # noqa: SIM115
        self._spooled = 0
        self._order: list[int] = []  # size and offset in one number, which sorts largest first
        self._names: set[int] = set()
        self._folders: set[str] = set()
        try:
            self._compare()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._spool.close()
        self._order = []

    @property
    def differs(self) -> bool:
        return bool(self.added or self.changed_done or self.changed_open or self.dropped)

    def lines(self) -> Iterator[bytes]:
        """The new shard list, largest first."""
        self._order.sort()
        for key in self._order:
            self._spool.seek(key & ((1 << _OFFSET_BITS) - 1))
            yield self._spool.readline()

    def first_to_do(self, count: int) -> list[Job]:
        """The shards that consumers will probably begin with."""
        naming, outputs, generations = self.run.naming, self.records.outputs(), self.records.generations()
        jobs = (_job_from(line) for line in self.lines())
        left = islice((job for job in jobs if job.output_name(naming) not in outputs), count)
        return [job._replace(generation=generations.get(job.id, 0)) for job in left]

    def refuse_changed_inputs(self) -> None:
        if self.changed_done:
            raise UsageError(
                f"The input or manifest row of {plural(len(self.changed_done), 'finished shard')} has changed: "
                f"{some_of(self.changed_done)}.",
                "Remake them with `shardfleet redo RUN --changed`, or keep their outputs with --keep-changed.",
            )

    @cached_property
    def _outputs(self) -> set[str]:
        return self.records.outputs()

    def _compare(self) -> None:
        run, records = self.run, self.records
        known = {job.id: _fingerprint(job) for job in records.shards()}
        unseen = len(known)
        for job in discover(run, records.shards, self.cutter):
            before = known.get(job.id)
            name = self._add(job)
            if before == _SEEN:
                raise UsageError(f"Two shards have the id `{one_line(job.id)}`.", "Give each row its own id.")
            known[job.id] = _SEEN
            if before is None:
                self.added += 1
                if self.cutter and self.record is None:
                    self._refuse_adoption(name)
                continue
            unseen -= 1
            if before != _fingerprint(job):
                (self.changed_done if name in self._outputs else self.changed_open).append(job.id)
        for job in records.shards() if unseen else ():
            if known.get(job.id, _SEEN) == _SEEN:
                continue
            if job.output_name(run.naming) in self._outputs:
                self._add(job)
            else:
                self.dropped.append(job.id)
        self._check_folders()
        self._names = set()
        self.__dict__.pop("_outputs", None)

    def _add(self, job: Job) -> str:
        name = job.output_name(self.run.naming)
        if flaw := name_problem(job.id) or (name != job.id and name_problem(name)):
            raise UsageError(
                f"The shard id `{one_line(job.id[:200])}` {flaw}.",
                "Rename the input, or give it another `id` in a manifest.",
            )
        if hash(name) in self._names:
            self._refuse_twin(job, name)
        if self.run.manifest:
            self._refuse_own_input(job, name)
        self.total += 1
        if self.total > MAX_SHARDS:
            raise UsageError(
                f"The run has more than {MAX_SHARDS:,} shards.", "Group small files with `files_per_shard`."
            )
        line = shard_line(job)
        if len(line) > MAX_SHARD_BYTES:
            raise UsageError(
                f"The file names of `{one_line(job.id)}` take more than 3 MiB.", "Lower `files_per_shard`."
            )
        self._names.add(hash(name))
        self._folders.add(name.rpartition("/")[0])
        # Rows go in their order, in which a large row group is decoded only once.
        self._order.append(((0 if self.cutter else -job.size) << _OFFSET_BITS) | self._spooled)
        self._spooled += self._spool.write(line)
        return name

    def _refuse_adoption(self, name: str) -> None:
        """A number says nothing of the rows that a file was made from."""
        if name in self._outputs:
            raise UsageError(
                f"{one_line(self.run.output_location)} already holds {one_line(name)}, and no record of its rows.",
                "Choose a new output, or remove those files.",
            )

    def _refuse_twin(self, job: Job, name: str) -> None:
        self._spool.seek(0)
        for line in self._spool:
            twin = _job_from(line)
            if twin.output_name(self.run.naming) == name:
                first, second = (
                    one_line(each.inputs[0].path if twin.id == job.id and each.inputs else each.id)
                    for each in (twin, job)
                )
                raise UsageError(
                    f"Two shards, `{first}` and `{second}`, would both write `{one_line(name)}`.",
                    "Rename one, narrow the glob, or give each its own `id` in a manifest.",
                )

    @cached_property
    def _places(self) -> tuple[str, str]:
        return input_root(self.run), self.run.output_location

    def _refuse_own_input(self, job: Job, name: str) -> None:
        root, output = self._places
        if any(locations.resolve(source.path, root) == f"{output}/{name}" for source in job.inputs):
            raise UsageError(
                f"The output of `{one_line(job.id)}` would be its own input.", "Choose another output folder."
            )

    def _check_folders(self) -> None:
        store = self.records.store
        folders = {
            folder.rsplit("/", up)[0]
            for folder in self._folders - {""}
            for up in range(folder.count("/") + 1)
        }
        for folder in folders:
            if hash(folder) in self._names or (not store.remote and store.stat(folder)):
                raise UsageError(
                    f"`{one_line(folder)}` would be both a file and a folder in the output.",
                    "Change one of the ids, or set a `suffix`.",
                )
