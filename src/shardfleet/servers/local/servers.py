"""A command's side of the local servers: joining, waiting for and leaving them."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from shardfleet.host.processes import wait_until
from shardfleet.servers.addresses import local_address
from shardfleet.servers.local.folder import CERTIFICATES, HostFolder, ProcessFolder
from shardfleet.servers.local.installer import (
    OWN_SERVERS,
    Say,
    ensure_redis_installed,
    ensure_servers_installed,
)
from shardfleet.servers.local.process import log_tail
from shardfleet.servers.local.state import Public, ServerState
from shardfleet.servers.local.supervision import BOOT_DEADLINE
from shardfleet.spec.compat import module_command
from shardfleet.spec.errors import UnreachableError, UsageError

_CONTROL_DEADLINE = 120.0
_READY_DEADLINE = 3 * BOOT_DEADLINE + 30  # the keeper reports a failure after three boots
_KEEPER_PATIENCE = 60.0
_KEEPER_VARIABLES = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PATH", "PYTHONHOME", "PYTHONUSERBASE")


class LocalServers:
    """The RabbitMQ and Redis that all commands with one home share on this host."""

    def __init__(self, home: Path, folder: HostFolder | None = None) -> None:
        self.folder = folder or HostFolder.in_home(home)

    def identity(self) -> str:
        self._make_folder()
        with self._control():
            return self.folder.identity()

    def _make_folder(self) -> None:
        with self._explaining_os_errors():
            self.folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def start_afresh(self, prepare: Callable[[Path], ServerState]) -> Iterator[ServerState]:
        """Start servers in a folder that nobody else uses. `prepare` is given the folder for certificates."""
        self._make_folder()
        with ExitStack() as stack:
            with self._control():
                state = self._start_keeper(prepare(self.folder.path / CERTIFICATES))
                stack.enter_context(self._membership())
            yield state

    @contextmanager
    def use(
        self, say: Say, public_host: str | None = None, *, needs_rabbit: bool = True
    ) -> Iterator[ServerState]:
        """Join the servers, starting them if need be. They may still be booting."""
        self._make_folder()
        prefix = ensure_servers_installed(say) if needs_rabbit else ensure_redis_installed(say)
        with ExitStack() as stack:
            with self._control():
                state = self._ensure_started(prefix, public_host, say, needs_rabbit)
                stack.enter_context(self._membership())
            yield state

    @contextmanager
    def use_if_running(self) -> Iterator[ServerState | None]:
        with ExitStack() as stack:
            state = None
            if self.folder.anything_runs():
                with self._control():
                    if state := self.running_state():
                        stack.enter_context(self._membership())
            yield state

    def running_state(self) -> ServerState | None:
        return self.folder.read_state() if self.folder.anything_runs() else None

    def wait_for_redis(self, state: ServerState, seconds: float = _READY_DEADLINE) -> None:
        self._wait_for(state.redis_answers, seconds, self.folder.redis, self.folder.tls_proxy)

    def wait_for_rabbit(
        self,
        state: ServerState,
        seconds: float = _READY_DEADLINE,
        *,
        unless: Callable[[], bool] = lambda: False,
    ) -> None:
        self._wait_for(
            lambda: not state.has_rabbit or unless() or state.rabbit_answers(),
            seconds,
            self.folder.rabbit,
            self.folder.epmd,
        )

    def pin(self) -> None:
        with self._control():
            if state := self.folder.read_state():
                self.folder.write_state(replace(state, pinned=True))

    def stop(self, force: bool = False) -> bool:
        """Stop the servers. Returns False if none was running."""
        if not self.folder.anything_runs():
            return False
        with self._control():
            if not force and self.folder.has_users():
                raise UsageError(
                    "Other shardfleet commands are still using the local servers.",
                    "End them first, or stop the servers anyway with `shardfleet services down --force`.",
                )
            if state := self.folder.read_state():
                self.folder.write_state(replace(state, pinned=False, public=None))
            self._stop_processes()
        return True

    def _ensure_started(
        self, prefix: Path, public_host: str | None, say: Say, needs_rabbit: bool
    ) -> ServerState:
        folder = self.folder
        state = folder.read_state()
        has_users = folder.has_users()
        runs = folder.anything_runs()
        present_host = state.public.host if state and state.public else None
        is_other_host = public_host not in (None, present_host)
        if is_other_host and runs and has_users:
            raise UsageError(
                "The local servers must restart to take a new public host, but commands are using them.",
                "End those commands, then run this one again.",
            )
        if state and not is_other_host:
            is_relied_on = has_users or (runs and state.pinned)
            if needs_rabbit and not state.has_rabbit and (is_relied_on or folder.keeper.running()):
                return self._add_rabbit(replace(state, prefix=str(prefix)), say)
            if folder.keeper.running():
                if state.has_rabbit and not (state.redis_answers() and state.rabbit_answers()):
                    say("Waiting for the local RabbitMQ and Redis to answer")
                return state
            if is_relied_on:  # on these ports, so adopt what is left
                say("Restarting the keeper of the local servers")
                return self._start_keeper(replace(state, prefix=str(prefix)))
        if needs_rabbit:  # Redis alone is up before anyone could read it
            say("Starting the local RabbitMQ and Redis")
        self._stop_processes()
        public = self._certify(public_host) if public_host else None
        state = replace(state or ServerState(), prefix=str(prefix), pinned=False, public=public)
        return self._start_keeper(replace(state, has_rabbit=needs_rabbit).on_free_ports())

    def _add_rabbit(self, state: ServerState, say: Say) -> ServerState:
        """A new keeper starts it, and adopts the Redis that is in use."""
        say("Starting the local RabbitMQ")
        if keeper := self.folder.keeper.running():
            self.wait_for_redis(state)  # so that it is not killed between starting Redis and recording that
            keeper.kill_alone()
        return self._start_keeper(replace(state, has_rabbit=True).on_free_ports(ours=["redis"]))

    def _certify(self, host: str) -> Public:
        from shardfleet.servers.certificates import issue_certificates  # cryptography is slow to import

        return Public(host, issue_certificates(self.folder.path / CERTIFICATES, [host, local_address(host)]))

    def _start_keeper(self, state: ServerState) -> ServerState:
        self.folder.write_state(state)
        self.folder.sweep_neighbours()
        for process_folder in (self.folder.keeper, *self.folder.servers):
            process_folder.path.mkdir(mode=0o700, exist_ok=True)
            process_folder.failure.unlink(missing_ok=True)
        with self.folder.keeper.log.open("ab") as log:
            started = subprocess.run(
                [*module_command("shardfleet.servers.local.keeper"), str(self.folder.path)],
                env=_keeper_env(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C and hang-up
            )
        if started.returncode:
            raise _start_failure(self.folder.keeper, "it exited while starting")
        return state

    @contextmanager
    def _membership(self) -> Iterator[None]:
        """Count this command as a user of the servers. Enter under the control lock, and leave without it."""
        users = self.folder.users_lock()
        keeper = self.folder.keeper.running()
        try:
            users.acquire(shared=True)
            yield
        finally:
            home_is_gone = users.was_deleted()
            users.close()
            if not home_is_gone:
                self._stop_if_unused()
            elif keeper:
                keeper.stop(patience=_KEEPER_PATIENCE)

    def _stop_if_unused(self) -> None:
        # A failure here must not hide the command's own outcome, and the keeper stops unused servers anyway.
        with suppress(UnreachableError, UsageError), self._control():
            if not (self.folder.is_pinned() or self.folder.has_users()):
                self._stop_processes()

    def _stop_processes(self) -> None:
        if keeper := self.folder.keeper.running():
            keeper.stop(patience=_KEEPER_PATIENCE)
        state = self.folder.read_state()
        rabbit = self.folder.rabbit.running()
        if rabbit and not (state and state.rabbit_answers()):
            rabbit.stop(signal.SIGKILL)  # RabbitMQ ignores SIGTERM early in its boot
        for process_folder in self.folder.servers:
            if orphan := process_folder.running():
                orphan.stop()

    def _wait_for(
        self, answers: Callable[[], bool], seconds: float, server: ProcessFolder, companion: ProcessFolder
    ) -> None:
        def is_ready() -> bool:
            if answers():
                return True
            for process_folder in (server, companion):
                with suppress(FileNotFoundError):
                    raise _start_failure(process_folder, process_folder.failure.read_text())
            if not (self.folder.keeper.running() or server.running()):
                raise _start_failure(server, f"it was stopped (see {self.folder.keeper.log})")
            return False

        if not wait_until(is_ready, seconds):
            raise _start_failure(server, f"it did not answer within {seconds:.0f} s")

    @contextmanager
    def _control(self) -> Iterator[None]:
        with self._explaining_os_errors(), self.folder.control_lock() as lock:
            if not wait_until(lock.try_acquire, _CONTROL_DEADLINE):
                raise UnreachableError(
                    f"Another shardfleet command has held {lock.path} for {_CONTROL_DEADLINE:.0f} s.",
                    "If it is suspended, resume or end it.",
                )
            yield

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"The local servers cannot keep state in {self.folder.path}: {error.strerror or error}.",
                f"Set SHARDFLEET_HOME to a writable folder that supports file locks, or {OWN_SERVERS}.",
            ) from error


def _start_failure(process_folder: ProcessFolder, reason: str) -> UnreachableError:
    return UnreachableError(
        f"The local {process_folder.title} is not running: {reason}.\n{log_tail(process_folder.log)}",
        f"Run `shardfleet services down --force` and try again, or {OWN_SERVERS}.",
    )


def _keeper_env() -> dict[str, str]:
    """Return enough variables to import this same shardfleet, and none of the command's secrets."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    inherited = {name: os.environ[name] for name in _KEEPER_VARIABLES if name in os.environ}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *paths])}
