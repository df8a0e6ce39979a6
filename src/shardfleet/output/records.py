"""A run's own files, under `_shardfleet/` in its output."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from shardfleet.output.committed import DiskFolders, FileOutputs
from shardfleet.output.fence import fenced
from shardfleet.spec.errors import StoreError, UsageError, newer_format
from shardfleet.spec.failure import Failure
from shardfleet.spec.key_table import allowed_by
from shardfleet.spec.limits import Limits
from shardfleet.spec.pool import Ticket
from shardfleet.spec.published import PublishedInputs
from shardfleet.spec.receipt import Origins, Receipt
from shardfleet.spec.row_keys import Survey
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import FORMAT, PRIVATE, SUCCESS, Naming, ShardSpec, Source
from shardfleet.spec.status import RunState
from shardfleet.spec.steps import StepPlace
from shardfleet.spec.timeline import Timeline, joined
from shardfleet.storage import open_store
from shardfleet.storage.base import Entry, Store
from shardfleet.text import locations
from shardfleet.text.redaction import redact

_RUN = f"{PRIVATE}/run.json"
_SHARDS = f"{PRIVATE}/shards.jsonl"
_GENERATIONS = f"{PRIVATE}/generations.json"
_INPUTS = f"{PRIVATE}/inputs.json"
_RECEIPTS = f"{PRIVATE}/receipts.jsonl"
_SUMMARY = f"{PRIVATE}/summary.json"
_TIMELINE = f"{PRIVATE}/timeline.json"
_STOP = f"{PRIVATE}/stop.json"
_LIMIT = f"{PRIVATE}/limit.json"
_FAILURES = f"{PRIVATE}/failures"
FLEET_FOLDER = f"{PRIVATE}/fleet"
_AGREED_TYPES = ("schema", "untyped")  # folders that format 2 may have, and that nothing reads
_WORK = ("failures", "checkpoints", "journals", "long-receipts", "whole", "claims", "types", *_AGREED_TYPES)

_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
M = TypeVar("M", bound=BaseModel)


class RunRecord(BaseModel):
    format: int
    run_id: str
    name: str
    stale_after: float = 30
    max_failed: int | str | None = None
    limits: Limits | None = None  # as the last command with the run file had them
    recipe: dict[str, Any]
    survey: Survey | None = None
    home: str | None = None  # where it was last published, which tells a copy of the folder from the run
    reuses_rows: bool = False
    step: StepPlace | None = None
    # Of a step that reads another: that one's state when the shard list was last made to agree with it.
    source_state: RunState | None = None
    # The format that it was begun in, if it has been upgraded. It decides the outputs' names.
    first_format: int | None = None
    ticket: Ticket | None = None  # if its last publish was to a pool

    @property
    def naming(self) -> Naming:
        return Naming.of(self.recipe, self.first_format or self.format)

    @property
    def state_of_source(self) -> RunState:
        """A run that reads no step has all of its input."""
        if self.step is None or self.step.reads is None:
            return RunState.COMPLETE
        return self.source_state or RunState.RUNNING

    def allowed_failures(self, shards: int) -> int | None:
        if isinstance(self.max_failed, str):
            return allowed_by(self.max_failed, shards)
        return self.max_failed

    def as_json(self) -> bytes:
        optional = ("survey", "max_failed", "limits", "first_format", "step", "source_state", "ticket")
        unset = {key for key in optional if getattr(self, key) is None}
        return self.model_dump_json(indent=2, exclude=unset).encode()


StoppedState = Literal[RunState.PAUSED, RunState.CANCELLED, RunState.BLOCKED, RunState.FAILED]


class StopRecord(BaseModel):
    state: StoppedState
    reason: str | None = None


class Summary(BaseModel):
    shards: int
    counts: dict[str, int | float]
    slot_seconds: dict[str, float] = {}
    seats: int = 1  # as in its last status
    origins: Origins | None = None


def key_of(shard_id: str) -> str:
    """A file name for any id."""
    return hashlib.sha256(shard_id.encode()).hexdigest()[:32]


def shard_line(shard: ShardSpec) -> bytes:
    return _compact([shard.id, shard.inputs, shard.fields]).encode() + b"\n"


class Records:
    def __init__(self, store: Store, *, is_step: bool = False) -> None:
        """`is_step` says so of a run that may have no record yet."""
        self._store = store
        self._is_step = is_step
        self._confirmed: tuple[str, Entry] | None = None
        self._generations: tuple[Entry | None, dict[str, int]] = (None, {})
        self._latest: dict[str, tuple[Entry | None, Any]] = {}

    @property
    def store(self) -> Store:
        return fenced(self._store)

    def pipeline(self) -> "Records | None":
        """The records of the pipeline's own folder, if this run is a step."""
        record = None if self._is_step else self.run()
        if not (self._is_step or (record and record.step)):
            return None
        return Records(open_store(locations.split(self._store.location)[0]))

    def beside(self, step: str) -> "Records":
        """The records of another step of the same pipeline."""
        return Records(open_store(f"{locations.split(self._store.location)[0]}/{step}"), is_step=True)

    def _damaged(self, name: str) -> UsageError:
        return UsageError(
            f"{self.store.location}/{name} is damaged.",
            f"Restore it, or delete the {PRIVATE} folder and publish again: finished outputs are kept.",
        )

    def _json(self, name: str) -> Any:
        data = self.store.read(name)
        try:
            return None if data is None else json.loads(data)
        except ValueError:
            raise self._damaged(name) from None

    def _parse(self, name: str, raw: Any, model: type[M]) -> M | None:
        try:
            return None if raw is None else model.model_validate(raw)
        except ValidationError:
            raise self._damaged(name) from None

    def load(self, name: str, model: type[M]) -> M | None:
        return self._parse(name, self._json(name), model)

    def latest(self, name: str, model: type[M]) -> M | None:
        """Like `load`, for a record that is asked for often. It is read again only after a `rewrite`."""
        entry = self.store.stat(name)
        if name not in self._latest or self._latest[name][0] != entry:
            self._latest[name] = (entry, self.load(name, model) if entry else None)
        record: M | None = self._latest[name][1]
        return record

    def _save(self, name: str, record: BaseModel) -> None:
        self.store.write(name, record.model_dump_json(indent=2).encode())

    def save_lines(self, name: str, lines: Iterable[bytes]) -> None:
        with tempfile.NamedTemporaryFile(prefix="shardfleet-") as file:
            try:
                file.writelines(lines)
                file.flush()
            except OSError as error:
                raise StoreError(
                    f"Cannot write {file.name}: {error.strerror}.", "Free some space there, or set TMPDIR."
                ) from None
            self.store.write(name, Path(file.name))

    # Identity

    def run(self) -> RunRecord | None:
        raw = self._json(_RUN)
        if isinstance(raw, dict) and isinstance(raw.get("format"), int) and raw["format"] > FORMAT:
            raise newer_format(self.store.location, raw["format"], FORMAT)
        record = self._parse(_RUN, raw, RunRecord)
        if record is not None and not (record.run_id.isascii() and record.run_id.isalnum()):
            raise self._damaged(_RUN)
        return record

    def require_run(self) -> RunRecord:
        record = self.run()
        if record is None:
            raise UsageError(
                f"No run has been published to {self.store.location}.",
                "Name its run file or its `output` folder, or start one with `shardfleet run` or `publish`.",
            )
        return record

    def create_run(self, record: RunRecord) -> bool:
        return self.store.create(_RUN, record.as_json())

    def update_run(self, record: RunRecord) -> None:
        self.store.write(_RUN, record.as_json())

    def forget_work(self) -> None:
        """Delete all that belongs to the run's recipe, except `run.json`. Generations stay, to expose late writers."""
        files = [entry.name for folder in _WORK for entry in self.store.list(f"{PRIVATE}/{folder}")]
        self.store.delete([_RECEIPTS, _SUMMARY, _TIMELINE, _STOP, _LIMIT, _INPUTS, *files])
        self.store.delete([_SHARDS])

    def confirm(self, run_id: str) -> None:
        """Make sure that this is still the run's folder, and not an empty mount point or a newer run's."""
        entry = self.store.stat(_RUN)
        if entry is not None and self._confirmed == (run_id, entry):
            return
        record = self.run()
        if entry is None or record is None or record.run_id != run_id:
            raise StoreError(
                f"{self.store.location} does not hold this run's {_RUN}.",
                "Check that the disk is mounted. If the folder was deleted, start the run again.",
            )
        self._confirmed = (run_id, entry)

    # Shards

    def shards_version(self) -> Entry | None:
        """None until the first publish has written the list."""
        return self.store.stat(_SHARDS)

    def shards(self) -> Iterator[ShardSpec]:
        """Largest first. Nothing before the first publish has finished listing."""
        generations = self.generations()
        with suppress(FileNotFoundError), self.store.open(_SHARDS) as stream:
            # Many lines to one parse: the call costs more than a short line does.
            while lines := stream.readlines(256 * 1024):
                try:
                    shards = [
                        ShardSpec(
                            shard_id, tuple(map(Source._make, inputs)), fields, generations.get(shard_id, 0)
                        )
                        for shard_id, inputs, fields in json.loads(b"[%s]" % b",".join(lines))
                    ]
                except (ValueError, TypeError):
                    raise self._damaged(_SHARDS) from None
                yield from shards

    def write_shards(self, lines: Iterable[bytes]) -> None:
        self.save_lines(_SHARDS, lines)

    def published_inputs(self) -> PublishedInputs | None:
        return self.latest(_INPUTS, PublishedInputs)

    def kept_changed(self) -> dict[str, int]:
        """The shards whose outputs were kept though their inputs had changed, and have not been redone since."""
        inputs = self.published_inputs()
        kept = inputs.kept_changed if inputs else {}
        generations = self.generations() if kept else {}
        return {
            shard_id: number for shard_id, number in kept.items() if number == generations.get(shard_id, 0)
        }

    def write_inputs(self, inputs: PublishedInputs) -> None:
        self.rewrite(_INPUTS, inputs.model_dump_json().encode())

    def rewrite(self, name: str, content: bytes) -> None:
        """Write it longer than it was. Readers go by size and time, and a coarse clock may not tick in between."""
        previous = self.store.stat(name)
        self.store.write(name, content.ljust(previous.size + 1 if previous else 0))

    def generations(self) -> Mapping[str, int]:
        entry = self.store.stat(_GENERATIONS)
        if entry != self._generations[0]:
            self._generations = (entry, self._json(_GENERATIONS) or {})
        return self._generations[1]

    def raise_generations(self, shard_ids: Iterable[str]) -> None:
        generations = dict(self._json(_GENERATIONS) or {})
        for shard_id in shard_ids:
            generations[shard_id] = generations.get(shard_id, 0) + 1
        self.rewrite(_GENERATIONS, _compact(generations).encode())

    # Outputs

    def committed(self, naming: Naming | None = None) -> FileOutputs:
        if naming is None:
            record = self.run()
            naming = record.naming if record else Naming()
        if not naming.of_folders:
            return FileOutputs(self.store, naming)
        if not self.store.remote:
            return DiskFolders(self.store, naming)
        from shardfleet.output.bucket_folders import BucketFolders  # boto3 is optional

        return BucketFolders(self.store, naming)

    def outputs(self, nested: list[str] | None = None) -> set[str]:
        return self.committed().names(self.shards, nested)

    def has_outputs(self) -> bool:
        naming = self.require_run().naming
        listed = self.outputs()
        return bool(listed) and any(shard.output_name(naming) in listed for shard in self.shards())

    def final_receipts(self) -> Iterator[Receipt]:
        """The receipts as they were when the run was last complete."""
        with suppress(FileNotFoundError), self.store.open(_RECEIPTS) as lines:
            for line in lines:
                with suppress(ValueError):
                    yield json.loads(line)

    def write_receipts(self, receipts: Iterable[Receipt]) -> None:
        self.save_lines(_RECEIPTS, (_compact(receipt).encode() + b"\n" for receipt in receipts))

    def summary(self) -> Summary | None:
        """The totals of a complete run; None for any other."""
        return self.load(_SUMMARY, Summary) if self.store.stat(SUCCESS) else None

    def timeline(self) -> Timeline | None:
        """It is only for show, so a damaged one stops nothing."""
        with suppress(UsageError):
            return self.load(_TIMELINE, Timeline)
        return None

    def extend_timeline(self, timeline: Timeline) -> None:
        self.store.write(_TIMELINE, joined(self.timeline(), timeline).model_dump_json().encode())

    def mark_complete(self, summary: Summary) -> None:
        self._save(_SUMMARY, summary)
        self.store.write(SUCCESS, b"")

    def mark_incomplete(self) -> None:
        if not self.store.stat(SUCCESS):
            return
        pipeline = self.pipeline()
        if pipeline:
            pipeline.mark_incomplete()
        self.store.delete([SUCCESS])
        if pipeline:  # again, in case another step has concluded it in between
            pipeline.mark_incomplete()

    # Failures

    def failure_keys(self) -> set[str]:
        return {Path(entry.name).stem for entry in self.store.list(_FAILURES)}

    def failure(self, key: str) -> Failure | None:
        return self.load(f"{_FAILURES}/{key}.json", Failure)

    def write_failure(self, failure: Failure) -> None:
        self._save(f"{_FAILURES}/{key_of(failure.shard)}.json", failure)

    def clear_failures(self, keys: Iterable[str]) -> None:
        self.store.delete(f"{_FAILURES}/{key}.json" for key in keys)

    # Control

    def stop(self) -> StopRecord | None:
        return self.load(_STOP, StopRecord)

    def set_stop(self, state: StoppedState, reason: str | None = None) -> None:
        self._save(_STOP, StopRecord(state=state, reason=reason and redact(reason)))

    def clear_stop(self) -> None:
        self.store.delete([_STOP])

    def released(self) -> set[str] | None:
        """The only shards that may be queued, after `publish --limit`."""
        shard_ids = self._json(_LIMIT)
        return None if shard_ids is None else set(shard_ids)

    def release_only(self, shard_ids: Iterable[str] | None) -> None:
        if shard_ids is None:
            self.store.delete([_LIMIT])
        else:
            self.store.write(_LIMIT, _compact(list(shard_ids)).encode())


Target = Run | str | os.PathLike[str]  # a run, or its output location


def records_of(target: Target) -> Records:
    if isinstance(target, Run):
        return Records(open_store(target.output_location), is_step=target.step is not None)
    location = locations.resolve(os.path.expanduser(target), os.getcwd())
    return Records(open_store(location.rstrip("/") or "/"))
