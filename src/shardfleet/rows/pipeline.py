"""A row handler as a shard handler. One pipeline serves every shard, so that it never drains between two."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.inputs.discovery import published_commits
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.output.old_results import old_results
from shardfleet.output.records import Records
from shardfleet.output.reuse_maps import ReuseMaps
from shardfleet.output.row_records import RowRecord, RowRecords
from shardfleet.quota.handler_quota import HandlerQuota
from shardfleet.rows import stages
from shardfleet.rows.caller import Caller
from shardfleet.rows.committed_types import CommittedTypes, decide_types
from shardfleet.rows.encoder import Encoder
from shardfleet.rows.faults import FaultDetail
from shardfleet.rows.flow import Flow
from shardfleet.rows.items import ShardRows
from shardfleet.rows.named_files import NamedFiles
from shardfleet.rows.options import FlowOptions
from shardfleet.rows.reuse import ReusableRows
from shardfleet.rows.spool import Spool
from shardfleet.rows.stages import start_thread
from shardfleet.rows.user_code import RowCode
from shardfleet.rows.worker import Worker
from shardfleet.rows.writer import ShardWriter
from shardfleet.spec.errors import CallError, StoreError
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import CallReport
from shardfleet.spec.shard import Shard
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage import open_store
from shardfleet.storage.sources import Sources, readers_for
from shardfleet.tables.base import ColumnError, require_columns
from shardfleet.tables.parts import write_part
from shardfleet.tables.tar_writing import write_tar
from shardfleet.tables.value_types import ValueType
from shardfleet.usercode.handler import Handler, ImportedHandler
from shardfleet.usercode.project import places_of
from shardfleet.usercode.setup import RowSetup
from shardfleet.usercode.torch_threads import keep_threads

if TYPE_CHECKING:
    from shardfleet.usercode.sidecar import SidecarProcess

T = TypeVar("T")


def _fault_detail(setup: RowSetup) -> FaultDetail:
    if setup.debug:
        return "frames"
    return "exception" if setup.stands_alone else "text"


class Pipeline:
    """The stages before the call. They start while the model loads, on the shard that is likely to come first."""

    def __init__(self, found: ImportedHandler, setup: RowSetup) -> None:
        run = setup.run
        rows = run.rows
        self._setup = setup
        self.code = RowCode(found)
        keep_threads()
        self._closing = stack = ExitStack()
        folder = Path(tempfile.mkdtemp(prefix="shardfleet-rows-", dir=setup.scratch))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self.records = Records(open_store(run.output_location))
        commits = None if setup.stands_alone else published_commits(self.records.published_inputs)
        sources = Sources(setup.layout, stack.enter_context(closing(readers_for(run, commits))))
        self._folder = folder
        self._files = NamedFiles(sources, run, folder)
        self._reader = RowReader(sources, run)
        workers = 0
        if self.code.has_prepare:
            workers = rows.workers or setup.cores
        preparers = workers
        if self.code.has_size and not workers:
            preparers = 1  # `size` runs in that stage too
        options = FlowOptions(
            batch_size=rows.batch_size if run.each == "batch" else 1,
            slots=run.concurrency,
            preparers=preparers,
            sorts=self.code.has_size and run.each == "batch",
            retries=0 if run.llm else rows.retries,  # which tries each request again itself
            fault_detail=_fault_detail(setup),
        )
        self.flow = flow = Flow(options, self._files.discard)
        for _ in range(workers or 1):
            prepare = self.code.prepare
            if rows.pool == "processes" and self.code.has_prepare:
                worker = Worker(places_of(run), self.code.prepare_arguments)
                prepare = stack.enter_context(closing(worker)).prepare
            start_thread("prepare", stages.prepare_rows, flow, self.code, prepare)
        reading = start_thread("read", stages.read_shards, flow, self._reader, run, self._reusable_for)
        stack.callback(reading.join, 1)  # Arrow aborts a process that exits in the middle of a read
        stack.callback(flow.close)
        self._lock = threading.Lock()
        # Until the publish has ended, it is not known which commit of a Hub repository is meant.
        is_on_the_hub = any(
            place.startswith("hf://") for place in (*setup.layout.roots, run.table.file or "")
        )
        self._early = self._open(ShardRows(setup.first)) if setup.first and not is_on_the_hub else None

    def _reusable_for(self, shard: ShardSpec) -> ReusableRows | None:
        reuse_map = None if self._setup.stands_alone else ReuseMaps(self.records).of(shard)
        if reuse_map is None:
            return None
        file = self._folder / "old-results"
        try:
            return ReusableRows(reuse_map, old_results(self.records, reuse_map, file))
        finally:
            file.unlink(missing_ok=True)

    def _open(self, shard_rows: ShardRows) -> ShardRows:
        run = self._setup.run
        flow = self.flow

        names_files = run.table.file or not self._reader.reads_tables(
            shard_rows.shard.inputs[0], shard_rows.shard.fields
        )
        if names_files and not flow.options.fetchers:
            is_local = not run.table.file and not self._setup.layout.is_remote
            flow.add_fetchers(1 if is_local else run.fetch.parallel)
            for _ in range(flow.options.fetchers):
                start_thread("fetch", stages.fetch_files, flow, self._files)
        flow.open(shard_rows)
        return shard_rows

    def begin(self, shard: ShardSpec, skip: int) -> ShardRows:
        """Start on a shard after its first `skip` rows, using what was read early if that guess was right."""
        with self._lock:
            shard_rows = self._early
            self._early = None
            if shard_rows is not None:
                is_right_guess = shard_rows.shard == shard and not skip
                if not is_right_guess or shard_rows.error or shard_rows.faults:
                    self.flow.leave(shard_rows)
                    shard_rows = None
            if shard_rows is None:
                shard_rows = self._open(ShardRows(shard, skip))
            self.flow.adopt(shard_rows)
            return shard_rows

    def close(self) -> None:
        self._closing.close()
        self.code.built(None)


class RowHandler(Handler):
    def __init__(
        self,
        found: ImportedHandler,
        sidecar: "SidecarProcess | None",
        setup: RowSetup,
        pipeline: Pipeline,
        quota: HandlerQuota,
    ) -> None:
        self._quota = quota
        quota.on_wait = pipeline.flow.note_held_calls
        self._setup = setup
        self._pipeline = pipeline
        self._encoder = Encoder(setup.run)
        self._committed = None if setup.stands_alone else CommittedTypes(pipeline.records)
        self._types_lock = threading.Lock()
        # Arrow's first use imports much, and would hold up the first calls.
        warming = start_thread("warm", lambda: pc.sum(pa.array([1]).take([0])))
        try:
            with quota.building():
                super().__init__(found, sidecar)
        finally:
            warming.join()
        if setup.needs_model and not quota.is_kept_by_a_client:
            quota.require_counted([CALLS, "rows_in", "rows_out", *setup.run.rows.count])
        pipeline.code.built(self.target)
        # Whatever the user's calls are, a shard is handled by plain blocking code.
        self._calls_are_async = self.is_async
        self.is_async = False
        self.is_cancellable = True

    def while_calling(self, action: Callable[[], T]) -> T:
        """Run `action` on another thread, and serve the handler's calls on this one until it ends."""
        flow = self._pipeline.flow
        outcome = Future[T]()

        def act() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)
            flow.serve(False)

        caller = Caller(flow, self.target, self._setup.run, self.after_call, self._quota)
        try:
            flow.serve(True)
            start_thread("shards", act)
            if self._calls_are_async:
                self.complete(caller.await_until_stopped())
            else:
                caller.call_until_stopped()
        finally:
            flow.close()
        return outcome.result()

    def __call__(self, shard: Shard) -> None:
        rows = self._setup.run.rows
        flow = self._pipeline.flow
        spec = shard._spec
        assert spec is not None
        spool = Spool(shard.scratch / "rows.spool", shard.checkpoint)
        shard_rows = self._pipeline.begin(spec, spool.rows_in)
        try:
            writer = ShardWriter(flow, shard_rows, shard, spool, self._encoder, self._setup, self._quota)
            writer.run()
            if spool.rows_out:
                _require_counted(rows.count, [*spool.results, *shard_rows.columns, *rows.types])
            left_out: Collection[str] = ()
            if self._encoder.as_lines:
                spool.write_lines(shard.output)
            elif self._encoder.as_samples:
                write_tar(shard.output, (segment.table for segment in spool.segments()))
            else:
                left_out = self._write_part(shard, shard_rows, spool, writer)
            if not self._setup.stands_alone:
                self._record_rows(shard._report, shard_rows, spool, left_out)
        except StoreError as error:
            raise CallError("storage", error.cause, error.fix) from None
        finally:
            shard._listener.spent(flow.seconds_spent, at_once=True)
            flow.leave(shard_rows)
            # Code that never returns must keep its shard from ending, so that the process is replaced.
            # A paid call is waited for too, so that the bill has its cost.
            must_wait = shard._listener.cancelled or self._setup.run.is_paid
            while must_wait and shard_rows.in_user_code and flow.serving:
                shard_rows.wake.wait(0.05)
                shard_rows.wake.clear()
            self._quota.settle()
        if spool.failed:
            shard._report["failed_rows"] = spool.failed
        if shard_rows.skipped_lines:
            shard._report["skipped_lines"] = shard_rows.skipped_lines
        if self._setup.run.each == "batch":
            shard._report["batch_size"] = shard_rows.batch_size or flow.options.batch_size

    def _record_rows(
        self, report: CallReport, shard_rows: ShardRows, spool: Spool, left_out: Collection[str]
    ) -> None:
        """Say what the part was made from, so that its rows can be used again."""
        hashes = shard_rows.hashes
        assert hashes is not None
        report["input_hash"] = hashes.input_hash()
        reusable = shard_rows.reusable
        report["model_seconds"] = round(
            shard_rows.model_seconds + (reusable.map.seconds if reusable else 0), 6
        )
        named_files, stamp = hashes.named_files()
        if stamp:
            report["files_stamp"] = stamp
        outputs = spool.outputs(left_out)
        if outputs is not None:
            shadows_input = not shard_rows.columns.keys().isdisjoint(spool.results)
            results = list(spool.results)
            record = RowRecord(
                bytes(hashes.rows), outputs, results, shadows_input, hashes.input_rows, named_files
            )
            report["rows"] = RowRecords(self._pipeline.records).write(record)
        if reusable:
            report["reuse"] = reusable.map.key
            report["rows_reused"] = reusable.taken
            if reusable.map.kept_code:
                report["kept_code"] = reusable.map.kept_code

    def _write_part(
        self, shard: Shard, shard_rows: ShardRows, spool: Spool, writer: ShardWriter
    ) -> Collection[str]:
        """Returns the names of the rows that were left out, since their values fit no column."""
        committed = self._committed
        self._pipeline.flow.await_earlier_parts(shard_rows)
        with self._types_lock:
            types, misfits = committed.decide(spool) if committed else decide_types(spool, {})
            writer.leave_out(misfits)
            if committed:
                committed.will_commit(types)
        self._pipeline.flow.mark_types_decided(shard_rows)
        if not spool.rows_out:
            types = {name: ValueType(arrow) for name, arrow in shard_rows.kept_types.items()}
        for name, arrow in self._encoder.types.items():
            if name not in types or not spool.rows_out:
                types[name] = ValueType(arrow, labels=self._encoder.labels.get(name, ()))
        tables = (segment.without(misfits) for segment in spool.segments())
        written = write_part(shard.output, tables, types)
        if committed:
            shard._report["types"] = committed.note(written)
        return misfits


def _require_counted(counted: Sequence[str], columns: Sequence[str]) -> None:
    try:
        require_columns(dict.fromkeys(counted, "rows.count"), list(dict.fromkeys(columns)), "the output")
    except ColumnError as error:
        raise CallError("recipe", error.cause, error.fix) from None
