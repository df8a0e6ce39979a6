"""The fleet's state in the store, which is also what keeps two controllers apart.

Each save creates the next numbered file, and the store lets one writer win each name. A rental is saved
before it is made, so a controller that has been replaced cannot rent, whatever has happened to Redis.
"""

import json
import os
import secrets
import socket
import time
from contextlib import suppress

import psutil

from shardfleet.fleet.providers.local import living_process
from shardfleet.fleet.report import last_report
from shardfleet.fleet.state import FORMAT, FleetState, Holder
from shardfleet.output.numbered_files import NumberedFiles
from shardfleet.output.records import FLEET_FOLDER
from shardfleet.spec.errors import StoppedError, StoreError, UsageError, newer_format
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.storage.base import Store
from shardfleet.text.display import one_line

_STATES = f"{FLEET_FOLDER}/state"
_KEPT = 3
_TRIES = 20


class SupersededError(StoppedError):
    def __init__(self) -> None:
        super().__init__("Another `fleet up` or `fleet down` has taken over this fleet, so this one stops.")


class StateFile:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._files = NumberedFiles(store, _STATES, digits=12)
        self._number = 0
        self._me = Holder(
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            pid=os.getpid(),
            born=psutil.Process().create_time(),
        )

    def read(self) -> FleetState | None:
        return self._latest()[1]

    def claim(self, blank: FleetState, lease: float) -> FleetState:
        """Become the controller. A silent holder is waited out; a live one is a UsageError."""
        first_number, state = self._latest()
        deadline = time.monotonic() + lease  # in case the holder's clock is ahead of ours
        number = first_number
        while state and state.holder and is_held(state, lease) and time.monotonic() < deadline:
            if number != first_number:
                raise _already_running(state.holder)
            time.sleep(min(1.0, lease / 24))
            number, state = self._latest()
        if not self._take(number, state or blank):
            winner = self.read()
            raise _already_running(winner.holder if winner else None)
        return state or blank

    def seize(self, blank: FleetState) -> FleetState:
        """Take over at once, from a live controller too."""
        for _ in range(_TRIES):
            number, state = self._latest()
            if self._take(number, state or blank):
                return state or blank
        raise StoreError(f"The fleet's state in {self._store.location} keeps changing.", "Try again.")

    def save(self, state: FleetState) -> None:
        """Raises SupersededError if another process has taken over."""
        if self._append(state):
            return
        # The name may be taken by an earlier save of ours, whose answer was lost.
        self._number, latest = self._latest()
        if latest is None:
            raise StoreError(f"The fleet's state has gone from {self._store.location}.")
        if latest.holder != self._me or not self._append(state):
            self._number = 0
            raise SupersededError

    def release(self, state: FleetState) -> None:
        state.holder = None
        with suppress(StoreError, SupersededError):  # the lease runs out by itself
            self.save(state)

    def _take(self, number: int, state: FleetState) -> bool:
        self._number = number
        state.holder = self._me
        return self._append(state)

    def _append(self, state: FleetState) -> bool:
        state.saved_at = time.time()
        content = state.model_dump_json(exclude_none=True).encode()
        if not self._files.append(self._number + 1, content, keep=_KEPT):
            return False
        self._number += 1
        return True

    def _latest(self) -> tuple[int, FleetState | None]:
        for _ in range(_TRIES):
            numbers = self._files.numbers()
            if not numbers:
                return 0, None
            name = self._files.name(numbers[0])
            content = self._store.read(name)
            if content is not None:
                return numbers[0], _parse(content, f"{self._store.location}/{name}")
        raise StoreError(f"The fleet's state in {self._store.location} keeps changing.", "Try again.")


def stored_report(store: Store) -> FleetReport | None:
    state = StateFile(store).read()
    return last_report(state) if state else None


def is_held(state: FleetState, lease: float) -> bool:
    """Whether a controller may still be alive."""
    holder = state.holder
    if holder is None or time.time() - state.saved_at > lease:
        return False
    return holder.host != socket.gethostname() or living_process(holder.pid, holder.born) is not None


def _parse(content: bytes, where: str) -> FleetState:
    try:
        keys = json.loads(content)
        if keys["format"] <= FORMAT:
            return FleetState.model_validate(keys)
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{where} is damaged.",
            "Delete it to go back one save, or destroy the machines with `fleet gc --all`.",
        ) from None
    raise newer_format(where, keys["format"], FORMAT)


def _already_running(holder: Holder | None) -> UsageError:
    who = f" (pid {holder.pid} on {one_line(holder.host)})" if holder else ""
    return UsageError(
        f"This run's fleet already has a controller{who}.",
        "Watch it with `shardfleet status`, or end it with `shardfleet fleet down`.",
    )
