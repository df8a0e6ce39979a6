"""The detached process that owns the local servers, and stops them once nobody uses them."""

import logging
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path, PurePath
from queue import Empty, SimpleQueue

from shardfleet.host.ports import LOOPBACK
from shardfleet.servers import probes
from shardfleet.servers.addresses import bind_address
from shardfleet.servers.config import OWNER, PlainListener, TlsListener
from shardfleet.servers.local import commands
from shardfleet.servers.local.folder import CERTIFICATES, HostFolder
from shardfleet.servers.local.process import ProcessId
from shardfleet.servers.local.state import ServerState
from shardfleet.servers.local.supervision import Supervised

_TICK_WHILE_BOOTING = 0.05
_TICK = 0.25

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, folder: HostFolder, state: ServerState) -> None:
        self._folder = folder
        self._control = folder.control_lock()
        self._told_to_stop = False
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a signal handler
        self._is_shared = state.client_pem is not None
        prefix = Path(state.prefix)
        ports = state.ports
        rabbit = _rabbit_spec(folder, state)
        rabbit_ports = [rabbit.port, rabbit.node_port]
        if rabbit.tls:
            rabbit_ports.append(rabbit.tls.port)
        redis = PlainListener(LOOPBACK, ports["redis"])
        self._epmd = Supervised(
            folder.epmd,
            lambda: commands.prepare_epmd(prefix, folder.epmd.path, ports["epmd"]),
            lambda: probes.epmd_answers(ports["epmd"]),
            [ports["epmd"]],
        )
        self._rabbit = Supervised(
            folder.rabbit,
            lambda: commands.prepare_rabbit(prefix, rabbit),
            state.rabbit_answers,
            rabbit_ports,
        )
        self._redis = Supervised(
            folder.redis,
            lambda: commands.prepare_redis(prefix, folder.redis.path, redis, state.redis),
            lambda: probes.redis_answers(redis.port, state.redis.owner),
            [redis.port],
        )
        self._tls_proxy = None
        if tls := _tls_listener(state, "redis_tls"):
            self._tls_proxy = Supervised(
                folder.tls_proxy,
                lambda: commands.prepare_tls_proxy(folder.tls_proxy.path, tls, redis),
                state.tls_proxy_answers,
                [tls.port],
            )
        self._has_rabbit = state.has_rabbit
        servers = (
            [self._rabbit, self._tls_proxy, self._redis, self._epmd] if state.has_rabbit else [self._redis]
        )
        self._servers = [server for server in servers if server]

    def ask_to_stop(self, *_: object) -> None:
        self._told_to_stop = True
        self._wake_ups.put(None)

    def run(self) -> None:
        try:
            while not (self._told_to_stop or self._control.was_deleted()):
                try:
                    if self._is_abandoned():
                        break
                    self._tend()
                except OSError as error:  # a full disk or a file server's hiccup may pass
                    log.warning("%s", error)
                    time.sleep(1)
                all_ready = all(server.is_ready for server in self._servers)
                with suppress(Empty):
                    self._wake_ups.get(timeout=_TICK if all_ready else _TICK_WHILE_BOOTING)
        finally:
            self._stop_servers()

    def _tend(self) -> None:
        if self._has_rabbit:
            self._epmd.tend()
        self._redis.tend()
        if self._tls_proxy:
            self._tls_proxy.tend()
        if self._epmd.is_ready:
            self._rabbit.tend()

    def _is_abandoned(self) -> bool:
        """Whether nobody uses the servers. If so, the control lock stays held, so that nobody joins as they stop."""
        if not self._control.try_acquire():
            return False
        abandoned = False
        try:
            abandoned = not (self._folder.is_pinned() or self._folder.has_users())
        finally:
            if not abandoned:
                self._control.release()
        return abandoned

    def _stop_servers(self) -> None:
        log.info("Stopping the servers")
        for server in self._servers:
            # After a deletion, a clean stop would write into a folder that may belong to new servers by now.
            if self._is_shared or self._control.was_deleted():
                server.kill()
            else:
                server.stop()
        if self._is_shared:  # the next ones are filled from the run's output
            shutil.rmtree(self._folder.path, ignore_errors=True)


def _tls_listener(state: ServerState, port_name: str) -> TlsListener | None:
    if state.public is None:
        return None
    # Each server runs in a folder beside the certificates, and a relative path needs no quoting.
    certificates = PurePath("..", CERTIFICATES)
    address = bind_address(state.public.host)
    return TlsListener(address, state.ports[port_name], certificates, mutual=state.client_pem is not None)


def _rabbit_spec(folder: HostFolder, state: ServerState) -> commands.RabbitSpec:
    return commands.RabbitSpec(
        folder=folder.rabbit.path,
        port=state.ports["amqp"],
        node_port=state.ports["node"],
        epmd_port=state.ports["epmd"],
        passwords=state.rabbit,
        cookie=state.cookie,
        tls=_tls_listener(state, "amqp_tls"),
        extra_config="" if state.client_pem else f"loopback_users.{OWNER} = true",
    )


def main(path: Path) -> None:
    """Fork the keeper, so that it is no command's child, and exit once its pid is recorded."""
    os.umask(0o077)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    folder = HostFolder(path)
    state = folder.read_state()
    if state is None:
        sys.exit(f"{path} holds no state for the servers")
    keeper = Keeper(folder, state)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, keeper.ask_to_stop)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # a scheduler's warning; the job still needs its servers
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the command may have had signals blocked
    if pid := os.fork():
        folder.keeper.record(ProcessId.of(pid))
    else:
        keeper.run()
    os._exit(0)  # a command waits for both, and Python's own clean-up is slow


if __name__ == "__main__":
    main(Path(sys.argv[1]))
