"""What a consumer's I/O has in common: the run's stores, the way back to the state machine, and a thread a lane."""

import itertools
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from shardfleet.consumer.io.code_gate import CodeGate
from shardfleet.consumer.io.input_files import InputFiles
from shardfleet.consumer.machine.events import Broke, Event, Obstacle, Outdated
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.output.checkpoints import Checkpoints
from shardfleet.output.committed import FileOutputs
from shardfleet.output.records import Records
from shardfleet.planning.stores import RunStores
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.consumer_ledger import ConsumerLedger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.spec.backoff import patiently
from shardfleet.spec.errors import LedgerError, ShardfleetError
from shardfleet.spec.shard_spec import Naming
from shardfleet.storage import open_store
from shardfleet.text.redaction import keep_secret, redact_values, secrets_among

P = ParamSpec("P")
T = TypeVar("T")


class ConsumerContext:
    def __init__(self, spec: ConsumerSpec, post: Callable[[Event], None]) -> None:
        self.spec = spec
        self.run = spec.run
        self.post = post
        keep_secret(
            secrets_among(
                [spec.run.arguments, spec.run.command, spec.run.sidecar and spec.run.sidecar.command]
            )
        )
        self.tuning = redact_values(spec.run.tuning)  # as receipts have it
        self.store = open_store(spec.run.output_location)
        self.records = Records(self.store)
        self.inputs = InputFiles(spec.run, self.records.published_inputs)
        self.code = CodeGate(spec.run, self.records)
        self.checkpoints = Checkpoints(self.store)
        self.stores = RunStores(
            self.records, RunLedger(Ledger(spec.urls), spec.run_id), open_broker(spec.urls)
        )
        self.ledger = ConsumerLedger(self.stores.ledger, spec.id)
        self.staging: Path | None = None  # once it has been made
        self.reconcile_due = threading.Event()
        self.closing = threading.Event()
        self._numbers = itertools.count()
        self._lanes: dict[str, tuple[SimpleQueue[Any], threading.Thread]] = {}
        self._opening = threading.Lock()

    @cached_property
    def naming(self) -> Naming:
        """As the run's record has it. Ask only after `confirm`."""
        return self.records.require_run().naming

    @cached_property
    def committed(self) -> FileOutputs:
        return self.records.committed(self.naming)

    def number(self) -> int:
        return next(self._numbers)

    def new_folder(self) -> str:
        return f"{self.spec.scratch}/in-{self.number()}"

    def do(self, lane: str, action: Callable[P, Event | None], /, *args: P.args, **_: P.kwargs) -> None:
        """Have the lane's thread call `action`, and post the event that it returns."""
        if lane not in self._lanes:
            with self._opening:
                if lane not in self._lanes:
                    queue: SimpleQueue[Any] = SimpleQueue()
                    thread = threading.Thread(target=self._work, args=[queue], name=lane, daemon=True)
                    thread.start()
                    self._lanes[lane] = (queue, thread)
        self._lanes[lane][0].put((action, args))

    def _work(self, queue: SimpleQueue[Any]) -> None:
        for action, arguments in iter(queue.get, None):
            try:
                event = action(*arguments)
                if event is not None:
                    self.post(event)
            except BaseException as error:
                self.post(Broke(error))

    def finish(self, *lanes: str, patience: float) -> None:
        for queue, thread in filter(None, map(self._lanes.get, lanes)):
            queue.put(None)
            thread.join(patience)

    def finish_all(self) -> None:
        self.finish(*list(self._lanes), patience=0)

    def obstruct(self, error: ShardfleetError | None, patience: float | None = None) -> None:
        """Tell the state machine that the calling lane is held up, or with None that it no longer is."""
        self.post(Obstacle(threading.current_thread().name, error, patience or self.run.outage_patience))

    def persist(self, action: Callable[[], T]) -> T:
        """Repeat `action` through an outage. The state machine hears of it, and decides when to give up."""
        waited = False

        def on_wait(error: ShardfleetError) -> None:
            nonlocal waited
            waited = True
            self.obstruct(error)

        result = patiently(action, math.inf, on_wait, self.closing.wait)
        if waited:
            self.obstruct(None)
        return result

    def has_published_code(self, process: int) -> bool:
        """Whether what a handler process has made may be kept. If not, the process is replaced."""
        is_sound = self.code.is_sound(process)
        if not is_sound:
            self.post(Outdated(process))
        return is_sound

    def confirm(self) -> None:
        self.records.confirm(self.spec.run_id)

    def note(self, kind: str, text: str, stat: str | None = None) -> None:
        with suppress(LedgerError):
            self.stores.ledger.record_event(kind, text, self.spec.id, stat)
