"""What a fleet's machine runs: fetch the code, consume, and destroy itself once it is of no more use."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import tomli_w

from shardfleet.fleet import labels
from shardfleet.fleet.notes import ExitReport, Notes
from shardfleet.fleet.orphan import OrphanWatch
from shardfleet.fleet.providers.runpod import destroy_this_pod
from shardfleet.fleet.providers.vast import destroy_this_instance
from shardfleet.host.processes import end_tree
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.snapshot import archive
from shardfleet.spec.backoff import patiently
from shardfleet.spec.compat import module_command
from shardfleet.spec.errors import ExitStatus, ShardfleetError
from shardfleet.spec.fleet_keys import PROVIDER_KEYS
from shardfleet.spec.grace import exit_patience
from shardfleet.spec.run import Run
from shardfleet.storage import open_store
from shardfleet.text.display import printable
from shardfleet.text.redaction import redact

_SELF_DESTRUCTS = {"vast": destroy_this_instance, "runpod": destroy_this_pod}
_STORE_PATIENCE = 120.0
_EXIT_PATIENCE = 5.0  # past the time that the supervisor gives its consumers


class Agent:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._label = env[labels.INSTANCE]
        self._orphan_timeout = float(env[labels.ORPHAN_TIMEOUT])
        self._urls = ServerUrls(env["SHARDFLEET_AMQP_URL"], env["SHARDFLEET_REDIS_URL"])
        self._last_lines: deque[str] = deque(maxlen=60)
        self._consume_ended = threading.Event()

    def run(self) -> ExitReport:
        """Consume until this machine should leave, and return the reason."""
        try:
            with tempfile.TemporaryDirectory(prefix="shardfleet-code-", ignore_cleanup_errors=True) as folder:
                return self._work(Path(folder))
        except ShardfleetError as error:
            return ExitReport(at=time.time(), kind="broken", reason=str(error))
        except Exception:
            return ExitReport(at=time.time(), kind="broken", reason=traceback.format_exc())

    def _work(self, folder: Path) -> ExitReport:
        store = open_store(self._env[labels.OUTPUT])
        notes = Notes(store)
        patience = min(self._orphan_timeout, _STORE_PATIENCE)
        # RunPod starts a container again when its command ends.
        earlier = patiently(lambda: notes.exit_reports([self._label]), patience)
        if self._label in earlier:
            return earlier[self._label]
        [run], _, ca_pem = patiently(
            lambda: archive.unpack(store, self._env[labels.SNAPSHOT], folder), patience
        )
        self._urls = replace(self._urls, ca_pem=ca_pem)
        run_file = write_run_file(run)
        # The machine's own key can destroy it, and the handler has no use for that.
        env = {
            name: value
            for name, value in self._env.items()
            if name not in (*PROVIDER_KEYS, "CONTAINER_API_KEY")
        }
        if ca_pem:
            env["SHARDFLEET_CA"] = ca_pem
        process = subprocess.Popen(
            [*module_command("shardfleet"), "consume", str(run_file), "--no-exit-status"],
            env=env,
            cwd=run.base_dir,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        try:
            relay = threading.Thread(target=self._relay, args=[process.stderr], daemon=True)
            relay.start()
            threading.Thread(target=self._await, args=[process], daemon=True).start()
            if exit_report := self._watch(notes):
                return exit_report
            relay.join(2)
        finally:
            if process.returncode is None:
                end_tree(process.pid, patience=exit_patience(run) + _EXIT_PATIENCE)
        if process.returncode == ExitStatus.OK:
            return ExitReport(at=time.time(), kind="unneeded", reason="The run has ended.")
        reason = "".join(self._last_lines).strip() or f"`consume` ended with status {process.returncode}."
        cannot_load = process.returncode == ExitStatus.USAGE
        return ExitReport(at=time.time(), kind="cannot_load" if cannot_load else "broken", reason=reason)

    def _await(self, process: "subprocess.Popen[str]") -> None:
        process.wait()
        self._consume_ended.set()

    def _relay(self, stream: IO[str]) -> None:
        while line := stream.readline(65536):
            if line.startswith("Error: "):  # what came before is no part of the reason
                self._last_lines.clear()
            self._last_lines.append(line.removeprefix("Error: "))
            sys.stderr.write(line)

    def _watch(self, notes: Notes) -> ExitReport | None:
        """Wait until the machine counts as an orphan. Returns None if `consume` ends first."""
        watch = OrphanWatch(
            self._label, self._orphan_timeout, float(self._env[labels.BOOT_TIMEOUT]), time.time()
        )
        funded_until = None
        with Ledger(self._urls) as ledger:
            while True:
                with suppress(ShardfleetError):
                    funded_until = notes.funded_until()
                with suppress(ShardfleetError):
                    if status := self._run_ledger(ledger).status(failures=0, events=1):
                        watch.note(status, time.time())
                if exit_report := watch.exit_report(time.time(), funded_until):
                    return exit_report
                funded_for = float("inf") if funded_until is None else funded_until - time.time()
                if self._consume_ended.wait(min(self._orphan_timeout / 10, funded_for)):
                    return None

    def _run_ledger(self, ledger: Ledger) -> RunLedger:
        return RunLedger(ledger, labels.run_of(self._label) or "")

    def save_exit_report(self, exit_report: ExitReport) -> None:
        """Save the report in the store, or else in Redis, since the machine's log is destroyed with it."""
        exit_report.reason = printable(redact(exit_report.reason))[-4000:]
        print(f"Leaving. {exit_report.reason}", file=sys.stderr, flush=True)
        try:
            Notes(open_store(self._env[labels.OUTPUT])).write_exit_report(self._label, exit_report)
        except ShardfleetError:
            with suppress(ShardfleetError), Ledger(self._urls) as ledger:
                self._run_ledger(ledger).record_event("consumer_failed", exit_report.reason)


def write_run_file(run: Run) -> Path:
    """Write the run as TOML into its `base_dir`, for `consume` to load."""
    path = Path(run.base_dir) / ".run.toml"
    keys = run.model_dump(exclude={"base_dir"}, exclude_unset=True, exclude_none=True)
    path.write_bytes(tomli_w.dumps(keys).encode())
    return path


def main() -> int:
    # A stop or a restart comes from the provider, and is no reason to destroy the machine.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    agent = Agent(os.environ)
    exit_report = agent.run()
    try:
        agent.save_exit_report(exit_report)
    finally:
        if destroy := _SELF_DESTRUCTS.get(os.environ[labels.PROVIDER]):
            patience = float(os.environ[labels.ORPHAN_TIMEOUT])
            try:
                patiently(destroy, patience, wait=lambda seconds: time.sleep(10 * seconds))
            except ShardfleetError as error:
                print(f"This machine could not destroy itself. {error}", file=sys.stderr)
    return ExitStatus.OK if exit_report.kind == "unneeded" else ExitStatus.UNEXPECTED


if __name__ == "__main__":
    sys.exit(main())
