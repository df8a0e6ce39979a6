"""The consumer process. Its supervisor writes a spec to stdin, and reads any error from stdout."""

import gc
import json
import logging
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from shardfleet.consumer.io.handler_start import StartedHandler, start_handler
from shardfleet.consumer.io.log_tail import LogTail
from shardfleet.consumer.starter import AT_A_CHECKPOINT, STANDBY, Standby
from shardfleet.spec.errors import ExitStatus, ShardfleetError


class _ToTail(logging.Handler):
    def __init__(self, tail: LogTail, consumer: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s {consumer}: %(message)s", "%H:%M:%S"))
        self._tail = tail

    def emit(self, record: logging.LogRecord) -> None:
        self._tail.add(self.format(record) + "\n")


def _echo(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _obey_signals_and_parent(stop: Callable[[float, bool], None], grace: float) -> None:
    """SIGTERM or SIGUSR1 starts the grace period. The supervisor closing our stdin, or dying, ends it.

    A line from the supervisor asks us to leave after the shards in hand, however long they take, or at their next
    checkpoints.
    """

    def await_parent() -> None:
        for line in sys.stdin:
            stop(math.inf, line.strip() == AT_A_CHECKPOINT)
        stop(0, False)

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: stop(grace, False))
    threading.Thread(target=await_parent, name="parent", daemon=True).start()


def _start_handler_ahead() -> StartedHandler | None:
    line = sys.stdin.readline()
    if not line:
        return None
    standby = Standby(*json.loads(line))
    return start_handler(
        standby.id, standby.variables, sys.argv[1], for_rows=standby.for_rows, environment=standby.environment
    )


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the supervisor
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    first_handler = _start_handler_ahead() if STANDBY in sys.argv[2:] else None
    gc.disable()  # importing makes no garbage, and searching for it would take a fifth of the start
    from shardfleet.consumer.loop import Consumer
    from shardfleet.consumer.machine.events import Stop
    from shardfleet.consumer.spec import STOPPED, ConsumerSpec
    from shardfleet.handler.wire import Paused
    from shardfleet.spec.status import ENDED
    from shardfleet.storage import pauses

    line = sys.stdin.readline()
    if not line:
        return STOPPED
    spec = ConsumerSpec.from_line(line)
    tail = LogTail(_echo)
    logger = logging.getLogger("shardfleet")
    logger.addHandler(_ToTail(tail, spec.id))
    logger.setLevel(logging.INFO)
    try:
        consumer = Consumer(spec, tail, first_handler)
        pauses.tell(lambda reason, seconds: consumer.post(Paused(reason, seconds)))
        _obey_signals_and_parent(lambda grace, early: consumer.post(Stop(grace, early)), spec.run.grace)
        gc.freeze()
        gc.enable()
        run_state = consumer.run()
    except ShardfleetError as error:
        with suppress(OSError):
            print(json.dumps([error.cause[-8000:], error.fix]), flush=True)
        return error.exit_status
    except Exception:
        _echo(traceback.format_exc())
        return ExitStatus.UNEXPECTED
    return ExitStatus.OK if run_state in ENDED else STOPPED


if __name__ == "__main__":
    os._exit(main())  # a download in progress must not hold up the exit
