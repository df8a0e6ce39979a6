"""The one thread that owns a consumer's state: take an event, step, and hand each instruction to its I/O."""

import logging
import os
import shutil
import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from shardfleet.consumer.io import commits, settlement, upkeep
from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.io.diagnosis import Diagnoser
from shardfleet.consumer.io.fetcher import Fetcher
from shardfleet.consumer.io.gpu_claims import GpuClaimer
from shardfleet.consumer.io.handler_process import HandlerProcess
from shardfleet.consumer.io.handler_start import StartedHandler, start_handler
from shardfleet.consumer.io.leases import Leaser
from shardfleet.consumer.io.log_tail import LogTail
from shardfleet.consumer.machine import instructions as do
from shardfleet.consumer.machine import presence
from shardfleet.consumer.machine.attempt import Attempt
from shardfleet.consumer.machine.events import Event, Tick, Unloaded
from shardfleet.consumer.machine.state import State
from shardfleet.consumer.machine.step import COMMIT_PATIENCE, step
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.output.reuse_maps import ReuseMaps
from shardfleet.queue import message
from shardfleet.queue.opening import subscribe
from shardfleet.spec.code import Code
from shardfleet.spec.errors import ShardfleetError, StoreError
from shardfleet.spec.status import RunState
from shardfleet.text.display import one_line
from shardfleet.usercode.setup import RowSetup, setup_of

log = logging.getLogger(__name__)


class Consumer:
    def __init__(
        self, spec: ConsumerSpec, tail: LogTail, first_handler: StartedHandler | None = None
    ) -> None:
        self._first_handler = first_handler
        self._events: SimpleQueue[Event] = SimpleQueue()
        self.post = self._events.put  # from any thread, or a signal's handler
        self._state = State(spec, os.getpid(), time.monotonic())
        self._tail = tail
        self._context = context = ConsumerContext(spec, self.post)
        self._claimer = GpuClaimer(context)
        self._leaser = Leaser(context)
        self._fetcher = Fetcher(context, self._leaser)
        self._diagnoser = Diagnoser(context, self._claimer, self._fetcher)
        self._settler = settlement.Settler(context)
        self._heartbeats = upkeep.Heartbeats(context, tail)
        self._process: HandlerProcess | None = None
        # The broker drops a silent link after up to three of its heartbeats, which returns a frozen consumer's
        # deliveries at about the time that its leases lapse.
        link_heartbeat = max(int(spec.run.stale_after / 3), 1)
        self._feed = subscribe(spec.urls, context.stores.queues, link_heartbeat, self._fetcher.receive)
        self._state.pace.downloads = context.store.remote or self._fetcher.inputs.copied
        if shard := spec.first:
            self._state.first = Attempt(
                shard, message.encode(spec.run_id, shard), None, context.new_folder(), "spare"
            )

    def run(self) -> RunState | None:
        """Work until the run ends or a Stop is posted, and return the run's state. Raises what else ended it."""
        self._context.spec.scratch.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._context.do("upkeep", upkeep.keep_up, self._context, self._feed)
        ticked = 0.0
        try:
            while True:
                now = time.monotonic()
                wait = presence.next_tick(self._state, ticked) - now
                if wait <= 0:
                    ticked = now
                    self._tick(now)
                try:
                    event = self._events.get(timeout=max(wait, 0))
                except Empty:
                    continue
                for instruction in step(self._state, event, time.monotonic()):
                    if not isinstance(instruction, do.Exit):
                        self._carry_out(instruction)
                    elif instruction.error:
                        raise instruction.error
                    else:
                        return self._state.run_state
        finally:
            self._close()

    def _tick(self, now: float) -> None:
        """It joins the queue behind all that the handler process had said by then."""
        heard_until = self._process.heard_until if self._process else now
        self.post(Tick(heard_until, self._claimer.cards(), self._feed.holding, self._feed.error))

    def _carry_out(self, instruction: do.Instruction) -> None:
        """Nothing here waits. Work in one lane is done in order, and no lane holds up another."""
        context, lane = self._context, self._context.do
        match instruction:
            case do.Fetch():
                lane("fetch", self._fetcher.fetch, instruction)
            case do.Begin():
                lane("lease", self._leaser.begin, instruction)
            case do.Send() if self._process:
                self._process.send(instruction.order)
            case do.Commit():
                lane("commit", commits.commit, context, instruction)
            case do.Settle():
                self._settler.take(instruction.settlements)
            case do.SendBeat():
                lane("ledger", self._heartbeats.beat, instruction.beat)
            case do.Subscribe():
                self._feed.set_window(instruction.window)
            case do.LookForWork():
                lane("look", self._leaser.look_for_work, instruction)
            case do.Inspect():
                lane("disk", upkeep.inspect, context, instruction)
            case do.KeepCheckpoint():
                lane("checkpoint", commits.keep_checkpoint, context, instruction)
            case do.Diagnose():
                lane("judge", self._diagnoser.diagnose, instruction)
            case do.Review():
                lane("judge", self._diagnoser.review, instruction)
            case do.Discard():
                lane("discard", settlement.discard, *instruction)
            case do.ClaimSeat():
                lane("seat", self._claimer.claim)
            case do.Load():
                lane("process", self._load, instruction)
            case do.DumpStack() if self._process:
                lane("process", self._process.dump_stack, *instruction)
            case do.Unload():
                lane("process", self._unload, instruction.patience)
            case do.Say():
                log.warning("%s", instruction.text)
                if instruction.kind:
                    lane("look", context.note, instruction.kind, instruction.text)

    def _load(self, load: do.Load) -> None:
        spec = self._context.spec
        on_code = partial(self._hear_of_code, load.process)
        started_ahead, self._first_handler = self._first_handler, None
        started = started_ahead or start_handler(
            spec.id, load.variables, one_line(spec.run.name), environment=spec.environment
        )
        self._process = HandlerProcess(
            spec.run, spec.id, started, self._tail.add, self.post, load.process, on_code
        )
        rows = RowSetup(spec.run, self._fetcher.inputs.sources.layout, spec.cores, str(spec.scratch))
        if load.process == 1 and spec.run.by_rows:
            rows = rows._replace(first=spec.first, needs_model=self._needs_model())
        setup = setup_of(
            spec.run,
            rows=rows,
            has_card=spec.gpus_each > 0,
            thread_variables=spec.variables,
            scratch=str(spec.scratch),
        )
        setup = setup._replace(quota=setup.quota._replace(run_id=spec.run_id, urls=spec.urls))
        self._process.send(setup._replace(variables=list(load.variables.items())) if started_ahead else setup)

    def _needs_model(self) -> bool:
        with suppress(ShardfleetError):
            self._context.confirm()
            return ReuseMaps(self._context.records).index().needs_model
        return True

    def _hear_of_code(self, process: int, code: Code) -> None:
        self._context.code.hear(process, code)
        if code.written:  # other consumers must not take that for an edit
            self._context.do("look", self._note_code, process)

    def _note_code(self, process: int) -> None:
        with suppress(StoreError):
            self._context.code.is_sound(process)

    def _unload(self, patience: float) -> Unloaded:
        if self._process:
            self._process.close(patience)
            self._process = None
        return Unloaded(self._claimer.cards(fresh=True))

    def _close(self) -> None:
        context, state = self._context, self._state
        if self._process:  # only after a fault of our own
            self._process.close(0)
        finish = partial(context.finish, patience=2)
        finish("judge", "return", "courier")
        context.closing.set()
        context.reconcile_due.set()
        finish("upkeep", patience=COMMIT_PATIENCE)
        if "ledger" not in state.obstacles:
            context.do("ledger", self._heartbeats.leave, presence.beat(state))
        finish("ledger")
        context.finish_all()
        with suppress(ShardfleetError):
            self._feed.close()
            self._settler.close()
            context.stores.broker.close()
        self._claimer.close()
        for folder in filter(None, (context.staging, context.spec.scratch)):
            shutil.rmtree(folder, ignore_errors=True)
