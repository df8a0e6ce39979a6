"""The handler process: load the user's code once, then run the shards that the consumer sends."""

import faulthandler
import gc
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress

from shardfleet.handler import loader, wire
from shardfleet.handler.link import Link
from shardfleet.handler.server import CallServer
from shardfleet.host.gpu.fallback import FallbackError
from shardfleet.spec.errors import UsageError
from shardfleet.usercode.imports import LoadError
from shardfleet.usercode.setup import HandlerSetup
from shardfleet.usercode.watcher import Watcher


def _outlast_sigterm(tell: int) -> None:
    """Schedulers signal every process at once, and the consumer decides how long ours has.

    It hears of the signal through `tell`, even if the user's code traps it. Children keep the default.
    """

    def carry_on(*_: object) -> None:
        pass

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is carry_on:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        unblock()

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    os.set_inheritable(tell, False)
    signal.signal(signal.SIGTERM, carry_on)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(tell, warn_on_full_buffer=False)
    # Blocked across a fork, or a worker that is terminated at once would never hear of it.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=in_child,
    )


def _choose_arrows_allocator() -> None:
    """Its own keeps tens of megabytes for each thread that has used it."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _import_for_rows() -> None:
    _choose_arrows_allocator()
    gc.disable()  # importing makes no garbage, and searching for it would take a fifth of the time
    import pyarrow as pa
    import pyarrow.compute as pc

    import shardfleet.rows.pipeline  # noqa: F401

    pc.sum(pa.array([1]).take([0]))  # its first use imports more
    gc.freeze()
    gc.enable()


def _work(link: Link, setup: HandlerSetup) -> None:
    os.chdir(setup.base_dir)
    for name, value in setup.variables:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if setup.rows:
        from shardfleet.storage import pauses

        pauses.tell(lambda reason, seconds: link.send(wire.Paused(reason, seconds)))
        _choose_arrows_allocator()
    started = time.monotonic()
    with ExitStack() as stack:
        try:
            if setup.import_only:
                loader.check(setup)
                link.send(wire.Loaded(cancellable=False))
                return
            watcher = Watcher(setup.places, lambda code: link.send(wire.Used(code)))
            handler = stack.enter_context(loader.opened(setup))
            watcher.imported()
        except FallbackError as error:
            link.send(wire.LoadFailed(error.cause, error.fix, True, is_hosts_fault=error.kind == "host"))
            return
        except UsageError as error:
            link.send(wire.LoadFailed(error.cause, error.fix, not isinstance(error, LoadError)))
            return
        if setup.rows:
            gc.freeze()  # rows bring on many collections, and searching the model's objects would stop the calls
        link.send(wire.Loaded(handler.is_cancellable, handler.is_async, time.monotonic() - started))
        if handler.sidecar:
            handler.sidecar.watch(lambda reason: link.send(wire.SidecarDied(reason)))
        CallServer(link, handler, setup, watcher).serve()


def main() -> None:
    link = Link(int(sys.argv[1]))
    _outlast_sigterm(int(sys.argv[2]))
    if sys.argv[4:] == ["rows"]:
        _import_for_rows()
    del sys.argv[1:]  # some libraries parse it when they are imported
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with suppress(EOFError, ConnectionError):
        orders = link.receive()
        while not orders:
            orders = link.receive()
        assert isinstance(orders[0], HandlerSetup)
        _work(link, orders[0])


if __name__ == "__main__":
    main()
