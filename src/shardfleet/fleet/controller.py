"""The loop that compares the fleet that is wanted with the one that exists."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from shardfleet.fleet import labels, ramp, spend
from shardfleet.fleet.machines import Clock, Machines, Teardown
from shardfleet.fleet.notes import ExitReport
from shardfleet.fleet.observation import forget_silence, note_exit_reports, note_run
from shardfleet.fleet.providers.base import Launch, Provider, ProviderError, RejectedError
from shardfleet.fleet.renter import Renter
from shardfleet.fleet.repairs import plan_repairs
from shardfleet.fleet.report import report
from shardfleet.fleet.state import FleetState, Rental, Verdict
from shardfleet.fleet.view import Rules, RunView
from shardfleet.spec.errors import (
    ExitStatus,
    LedgerScriptError,
    RefusedError,
    ShardfleetError,
    StoreError,
    UnreachableError,
)
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.status import RunState

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    status: int
    reason: str
    blocks_run: bool = False  # the run is unfinished, and needs the user before it is worth going on


class Surroundings(Protocol):
    """The run's servers and store. Each call may raise UnreachableError."""

    def view(self) -> RunView: ...

    def exit_reports(self, labels: list[str]) -> dict[str, ExitReport]: ...

    def save(self, state: FleetState, funded_until: float | None) -> None:
        """Raises SupersededError if this process is no longer the controller."""

    def announce(self, report: FleetReport) -> None: ...


class Controller:
    def __init__(
        self,
        state: FleetState,
        rules: Rules,
        provider: Provider,
        launch: Callable[[str], Launch],
        surroundings: Surroundings,
        clock: Clock,
    ) -> None:
        self._state = state
        self._rules = rules
        self._provider = provider
        self._surroundings = surroundings
        self._clock = clock
        self._machines = Machines(provider, state, lambda m: labels.run_of(m.label) == state.run_id, clock)
        self._renter = Renter(state, rules, self._machines, launch, self._save, clock)
        self._pass_seconds = 0.0
        self._last_note: str | None = None
        self._run: RunView | None = None
        self._listed = False
        self._hurry = False
        self._listening_since = clock.now()
        self._last_worked = dict.fromkeys(("servers", "listing", "store"), clock.now())
        self._problems: dict[str, ShardfleetError] = {}

    def run(self) -> Ending:
        """Make passes until the fleet should end. The caller must then call `tear_down`, whatever happened."""
        while True:
            started = self._clock.now()
            if ending := self.run_pass():
                return ending
            self._pass_seconds = self._clock.now() - started
            if not self._hurry:
                self._clock.sleep(self._rules.interval)

    def run_pass(self) -> Ending | None:
        self._hurry = False
        # Only a save that works shows that the store is back.
        self._problems = {part: error for part, error in self._problems.items() if part == "store"}
        self._observe()
        if ending := self._ending():
            return ending
        restarts = self._decide(self._run) if self._run else []
        if self._run:
            ending = self._pass_gate(self._run)
            if ending:
                return ending
        if self._save():
            self._restart(restarts)
        doomed = self._machines.doomed()
        errors = self._machines.destroy(doomed[: self._provider.pace.batch])
        self._hurry = len(doomed) >= self._provider.pace.batch and not errors
        for error in errors:
            log.warning("Could not destroy a machine. %s", error.cause)
        # Rent only while the provider, the servers and the store all answer.
        if self._run and not self._problems:
            ending = self._rent(self._run)
            if ending:
                return ending
        self._announce(self._note())
        return None

    def tear_down(self) -> Teardown:
        def save_and_announce() -> None:
            with suppress(StoreError):
                # Funding that has run out makes the machines leave, even those that our calls cannot reach.
                self._surroundings.save(self._state, 0.0)
            if self._run:
                self._announce("Destroying the fleet." if self._state.open else None)

        save_and_announce()
        teardown = self._machines.tear_down(save_and_announce)
        self._listed = teardown.problem is None
        with suppress(UnreachableError, RefusedError):
            self._run = self._surroundings.view()
            note_run(self._state, self._run, self._clock.now())
        save_and_announce()
        return teardown

    def report(self, note: str | None) -> FleetReport:
        return report(self._state, self._rules, self._run, self._clock.now(), note, self._listed)

    def _observe(self) -> None:
        listing = None
        was_serving = self._state.serving
        try:
            listing = self._machines.listing()
        except ProviderError as error:
            self._problems["listing"] = error
        try:
            # Read after the listing, so that a machine that has just left is not taken for preempted.
            awaited = [rental.label for rental in self._state.open if rental.left_at is None]
            note_exit_reports(self._state, self._surroundings.exit_reports(awaited))
        except StoreError as error:
            self._problems["store"] = error
        self._listed = listing is not None
        if listing is not None:
            self._machines.note(listing)
        for rental in was_serving:
            if rental.verdict not in (None, Verdict.RELEASED, Verdict.LEFT):
                first_line = rental.detail.partition("\n")[0]
                log.warning("Lost machine %s (%s). %s", rental.id or rental.label, rental.verdict, first_line)
        try:
            self._run = self._surroundings.view()
            note_run(self._state, self._run, self._clock.now())
        except (UnreachableError, RefusedError, LedgerScriptError) as error:
            self._run = None
            self._problems["servers"] = error
            forget_silence(self._state)
        now = self._clock.now()
        if self._run is None or self._run.state == RunState.PAUSED:
            self._listening_since = now
        self._last_worked |= {part: now for part in ("servers", "listing") if part not in self._problems}

    def _ending(self) -> Ending | None:
        run = self._run
        rules = self._rules
        now = self._clock.now()
        if run and run.state == RunState.BLOCKED and self._state.step == 0:
            # Shards that fail fast stop the run between two passes.
            gate = ramp.gate(self._state, rules)
            if not gate.proven:
                return Ending(ExitStatus.FAILED, f"Ramp step 1 failed its gate: {run.reason}")
        if run and run.exit_status is not None:
            reason = "The run has failed." if run.state == RunState.FAILED else f"The run is {run.state}."
            if run.reason:
                reason += f" {run.reason}"
            elif run.last_error and run.exit_status == ExitStatus.FAILED:
                reason += f" {run.last_error}"
            return Ending(run.exit_status, reason)
        if spend.must_stop(self._state, self._budget(), now):
            return self._out_of_budget()
        for part, error in self._problems.items():
            patience = rules.outage_patience
            if part != "listing":
                # Machines with no contact leave by orphan_timeout, so there is no fleet to wait for after it.
                patience = min(patience, rules.orphan_timeout)
            hopeless = isinstance(error, RejectedError | RefusedError) and not self._state.open
            if hopeless or now - self._last_worked[part] >= patience:
                return Ending(ExitStatus.UNREACHABLE, str(error))
        return None

    def _budget(self) -> spend.Budget:
        lookahead = self._rules.interval + self._pass_seconds
        gap = self._provider.pace.destroy_gap * 1.2  # a teardown also stops for listings
        return spend.Budget(self._rules.max_spend, gap, lookahead)

    def _out_of_budget(self) -> Ending:
        reason = f"The fleet has reached max_spend (${self._rules.max_spend:,.2f}). Raise it to go on."
        return Ending(ExitStatus.STOPPED, reason, blocks_run=True)

    def _decide(self, run: RunView) -> list[Rental]:
        """Give up faulty and surplus machines, and return those to restart."""
        now = self._clock.now()
        plan = plan_repairs(self._state, self._rules, run, now, self._listening_since)
        for rental, verdict, detail in plan.give_up:
            rental.give_up(verdict, detail)
            log.warning("Giving up machine %s (%s). %s", rental.id, verdict, rental.detail)
        # No more than this pass will destroy, since a machine that waits its turn may take a shard meanwhile.
        room = max(0, self._provider.pace.batch - len(self._machines.doomed()))
        for rental in ramp.surplus(self._state, self._rules, run, now)[:room]:
            rental.give_up(Verdict.RELEASED)
        return [rental for rental in plan.restart if rental.serving][: self._provider.pace.batch]

    def _pass_gate(self, run: RunView) -> Ending | None:
        gate = ramp.gate(self._state, self._rules)
        if gate.failure:
            reason = f"Ramp step {self._state.step + 1} failed its gate: {gate.failure}"
            if run.last_error and run.last_error not in reason:
                reason += f"\n{run.last_error}"
            return Ending(ExitStatus.FAILED, reason, blocks_run=True)
        if gate.passed and self._state.step + 1 < len(self._rules.ramp):
            self._state.step += 1
            self._state.step_started_at = self._clock.now()
            size = ramp.step_size(self._state, self._rules)
            log.info("The gate is passed. Step %d allows %d machines.", self._state.step + 1, size)
        return None

    def _save(self) -> bool:
        now = self._clock.now()
        try:
            self._surroundings.save(self._state, spend.funded_until(self._state, self._rules.max_spend, now))
        except StoreError as error:
            self._problems["store"] = error
            return False
        self._last_worked["store"] = now
        self._problems.pop("store", None)
        return True

    def _restart(self, rentals: list[Rental]) -> None:
        for rental in rentals:
            rental.restarted_at = self._clock.now()  # a restart that fails is a restart that did not help
            try:
                self._provider.restart(rental.id or rental.label)
                log.warning("Restarted machine %s, which was silent.", rental.id)
            except ProviderError as error:
                log.warning("Could not restart machine %s. %s", rental.id, error.cause)

    def _rent(self, run: RunView) -> Ending | None:
        growth = self._renter.grow(run, self._budget())
        self._hurry = self._hurry or growth.more_to_come
        if growth.out_of_budget:
            return self._out_of_budget()
        return Ending(ExitStatus.STOPPED, growth.dead_end) if growth.dead_end else None

    def _note(self) -> str | None:
        if self._problems:
            return f"Not renting: {next(iter(self._problems.values())).cause}"
        if self._renter.shortage:
            return f"Short of machines: {self._renter.shortage}"
        gate = ramp.gate(self._state, self._rules)
        if self._state.step + 1 < len(self._rules.ramp):
            return f"The next step waits for shards from new machines: {gate.proven} of {gate.needed}"
        return None

    def _announce(self, note: str | None) -> None:
        if note and note != self._last_note:
            log.info("%s", note)
        self._last_note = note
        with suppress(UnreachableError, RefusedError):
            self._surroundings.announce(self.report(note))
