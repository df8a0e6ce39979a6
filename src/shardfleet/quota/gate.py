"""The thread that lets calls begin: when the window has room, the budget covers them and the rates allow.

It alone touches the state here. Other threads post what has happened, so none of them waits for Redis or the output.
"""

import heapq
import itertools
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from shardfleet.quota.books import CLAIMS_LIFE, Books, CallNews
from shardfleet.quota.budget import Allowance, Spending
from shardfleet.quota.window import Window
from shardfleet.spec.errors import CallError, QuotaError, ShardfleetError, UnreachableError
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import Counts
from shardfleet.text.units import show_amount, show_duration
from shardfleet.usercode.setup import QuotaSetup

_LOOK_AGAIN = 0.1  # seconds
_LONGEST_SLEEP = 1.0
_WAIT_FOR_OTHERS_TO_SAVE = 5.0
_MOST_AT_ONCE = 64


class CostEstimate(NamedTuple):
    likely: Counts  # for the rates
    most: Counts  # for the record
    most_of_its_tab: Counts  # for the caps


@dataclass(eq=False)
class TabState:
    """What the gate knows of one tab."""

    most: Counts = field(default_factory=dict)  # that its calls may still cost
    is_open: bool = False
    not_before: float = -math.inf
    call: "TurnRequest | None" = None  # in flight


@dataclass(eq=False)
class TurnRequest:
    tab: TabState
    estimate: Callable[[], CostEstimate]  # asked when its turn is near, since each answer improves it
    cost: CostEstimate = CostEstimate({}, {}, {})  # noqa: RUF009
    turn: Future[None] = field(default_factory=Future)
    number: int = 0
    began: float = 0


class CallGate:
    """Each of the `savers` is cleared to ask a shard for a checkpoint, and the shard then sets it again."""

    def __init__(self, setup: QuotaSetup, books: Books, window: Window, savers: set[threading.Event]) -> None:
        self.error: CallError | None = None  # once no more calls will be let through
        self._savers = savers
        self._setup = setup
        self._books = books
        self._window = window
        self._budget = Spending()
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._numbers = itertools.count()
        self._first_calls: deque[TurnRequest] = deque()
        self._later_calls: list[tuple[float, int, TurnRequest]] = []  # a heap, by when each may begin
        self._news = CallNews()
        self._at_once = 1
        self._ask_after = -math.inf
        self._stated_at = -math.inf
        self._trouble_since: float | None = None
        self._refused_since: float | None = None
        self._halt: tuple[QuotaError, float] | None = None  # with its time
        self._has_asked_to_save = False
        self._thread = threading.Thread(target=self._work, name="quota", daemon=True)
        self._thread.start()

    # For other threads

    def request(self, request: TurnRequest) -> None:
        self._inbox.put(partial(self._queue, request))

    def sent(self, tab: TabState) -> None:
        self._inbox.put(partial(self._note_sending, tab, time.monotonic()))

    def answered(self, tab: TabState, cost: Counts | None, *, has_succeeded: bool) -> None:
        """With no `cost`, the call is taken to have cost the most that it could."""
        self._inbox.put(partial(self._end_call, tab, cost, has_succeeded, time.monotonic()))

    def refused(self, tab: TabState, seconds: float | None) -> None:
        self._inbox.put(partial(self._note_refusal, tab, seconds, time.monotonic()))

    def pause(self, seconds: float) -> None:
        self._inbox.put(partial(self._window.pause, time.monotonic() + seconds))

    def close_tab(self, tab: TabState) -> None:
        self._inbox.put(partial(self._close_tab, tab))

    def halt(self, error: QuotaError) -> None:
        self._inbox.put(partial(self._note_halt, error))

    def settle(self) -> None:
        """Wait until the record is exact, unless there are more calls to make."""
        settled: Future[None] = Future()
        self._inbox.put(partial(self._settle, settled))
        settled.result()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(_WAIT_FOR_OTHERS_TO_SAVE)

    # What they post

    def _queue(self, request: TurnRequest) -> None:
        request.number = next(self._numbers)
        tab = request.tab
        if tab.is_open or tab.not_before > -math.inf:
            heapq.heappush(self._later_calls, (tab.not_before, request.number, request))
        else:
            self._first_calls.append(request)

    def _note_sending(self, tab: TabState, now: float) -> None:
        if tab.call:
            self._news.sent_at[tab.call.number] = now

    def _end_call(self, tab: TabState, cost: Counts | None, has_succeeded: bool, now: float) -> None:
        call, tab.call = tab.call, None
        if call is None:
            return
        self._window.ended()
        self._budget.calls.remove(call.cost.most)
        tab.most = self._budget.charge(call.cost.most if cost is None else cost, tab.most)
        if cost is not None:
            self._news.measured[call.number] = {CALLS: 1} | cost  # servers count a refused call too
            self._ask_after = min(self._ask_after, now + _LOOK_AGAIN / 10)  # it may have left room
        if has_succeeded:
            self._refused_since = None
            self._window.succeeded(call.began, now)

    def _note_refusal(self, tab: TabState, seconds: float | None, now: float) -> None:
        began = tab.call.began if tab.call else -math.inf
        self._end_call(tab, {}, False, now)
        tab.not_before = self._window.refused(began, now, seconds)
        self._refused_since = self._refused_since or now
        if tab.not_before - self._refused_since > self._setup.patience:
            wait = show_duration(tab.not_before - self._refused_since)
            self._note_halt(
                QuotaError(
                    f"The server takes no call for {wait}, which is longer than `outage_patience`.",
                    "Run again when its limit has been renewed, or raise that key.",
                )
            )

    def _close_tab(self, tab: TabState) -> None:
        self._end_call(tab, None, False, time.monotonic())
        if tab.is_open:
            tab.is_open = False
            self._budget.tabs.remove(tab.most)

    def _note_halt(self, error: QuotaError) -> None:
        self._halt = self._halt or (error, time.monotonic())

    def _settle(self, settled: Future[None]) -> None:
        try:
            with suppress(ShardfleetError):  # what stands is too high, and is lowered at the next chance
                if not (self._budget.tabs.count or self._next_requests(math.inf, 1)):
                    self._rest()
        finally:
            settled.set_result(None)

    # Its own work

    def _work(self) -> None:
        wait = _LONGEST_SLEEP
        while self._read_inbox(wait):
            try:
                wait = self._advance(time.monotonic())
                self._trouble_since = None
            except UnreachableError as error:
                wait = self._wait_out(error)
            except ShardfleetError as error:
                self.error = QuotaError(error.cause, error.fix)
            except Exception as error:  # a fault of our own must not leave the calls waiting for ever
                self.error = CallError("exception", f"The quota could not be kept: {error!r}")
            if self.error:
                self._fail_requests(self.error)
        with suppress(ShardfleetError):
            self._rest()
        self._books.close()

    def _read_inbox(self, wait: float) -> bool:
        """False once it is time to end."""
        with suppress(Empty):
            while action := self._inbox.get(timeout=max(min(wait, _LONGEST_SLEEP), 0)):
                action()
                wait = 0
            return False
        return True

    def _wait_out(self, error: UnreachableError) -> float:
        now = time.monotonic()
        if self._trouble_since is None:
            self._trouble_since = now
            print(f"{error.cause} Calls wait, so that [quota] is kept.", file=sys.stderr)
        if now - self._trouble_since > self._setup.patience:
            self.error = CallError("storage", error.cause, error.fix)
        return 5 * _LOOK_AGAIN

    def _advance(self, now: float) -> float:
        """Let through what may go. Returns how long it is until more may."""
        if self.error:
            return math.inf
        if self._halt:
            error, since = self._halt
            return self._stop_with(error, may_wait=now - since < _WAIT_FOR_OTHERS_TO_SAVE)
        self._keep_claim(now)
        requests = self._next_requests(now, min(self._window.room(now), self._at_once))
        if not requests or now < self._ask_after:
            self._send_news()
            return self._seconds_until_a_turn(now)
        for request in requests:
            request.cost = request.estimate()
        passed = self._cover(requests, now)
        if passed and len(requests) > 1:
            self._at_once = 1
            return 0
        if passed:
            return self._at_a_cap(passed, requests[0], now)
        self._has_asked_to_save = False
        granted, wait = self._books.pace([(one.number, one.cost.likely) for one in requests], self._news)
        self._news = CallNews()
        for request in requests[:granted]:
            self._let_through(request)
        self._at_once = min(max(2 * granted, 1), _MOST_AT_ONCE)
        self._ask_after = time.monotonic() + min(wait, _LONGEST_SLEEP)
        return wait

    def _next_requests(self, now: float, count: int) -> list[TurnRequest]:
        """A row that has begun goes first, since finished rows are saved in their order."""
        while self._later_calls and self._later_calls[0][2].turn.done():
            heapq.heappop(self._later_calls)
        while self._first_calls and self._first_calls[0].turn.done():
            self._first_calls.popleft()
        due = [request for at, _, request in self._later_calls[:1] if at <= now]
        waiting = (request for request in self._first_calls if not request.turn.done())
        return list(itertools.islice(itertools.chain(due, waiting), count))

    def _seconds_until_a_turn(self, now: float) -> float:
        """Unless a call must end first, which is news that wakes this thread."""
        times = [self._window.opens_at, self._ask_after, *(at for at, _, _ in self._later_calls[:1])]
        return min((at - now for at in times if at > now), default=math.inf)

    def _send_news(self) -> None:
        if self._news.measured or self._news.sent_at:
            self._books.pace([], self._news)
            self._news = CallNews()

    def _let_through(self, request: TurnRequest) -> None:
        if not request.turn.set_running_or_notify_cancel():
            return
        tab = request.tab
        if not tab.is_open:
            tab.is_open = True
            tab.most = request.cost.most_of_its_tab
            self._budget.tabs.add(tab.most)
        tab.call = request
        request.began = time.monotonic()
        self._budget.calls.add(request.cost.most)
        self._window.began(request.began)
        request.turn.set_result(None)

    def _fail_requests(self, error: CallError) -> None:
        while requests := self._next_requests(math.inf, _MOST_AT_ONCE):
            for request in requests:
                if request.turn.set_running_or_notify_cancel():
                    request.turn.set_exception(error)

    # The budget

    def _cover(self, requests: list[TurnRequest], now: float) -> str | None:
        """Set aside what these calls need. If a cap does not allow that, return its name."""
        budget = self._budget
        new_tabs = [request.cost.most_of_its_tab for request in requests if not request.tab.is_open]
        needed = budget.needed([request.cost.most for request in requests], new_tabs)
        if budget.allowance.covers(needed):
            return None
        for allowance in (budget.with_room_ahead(needed, requests[0].cost.most, now), needed):
            passed = self._books.ask_for(allowance).passed
            if passed is None:
                budget.allowance = allowance
                self._stated_at = now
                break
            budget.note_refusal()
        return passed

    def _state(self, allowance: Allowance) -> bool:
        """Returns whether other processes are making calls."""
        check = self._books.state(allowance)
        self._budget.allowance = allowance
        self._stated_at = time.monotonic()
        return check.others_go_on

    def _rest(self) -> None:
        if self._budget.allowance != self._budget.at_rest():
            self._state(self._budget.at_rest())

    def _keep_claim(self, now: float) -> None:
        if self._budget.allowance.claim is not None and now - self._stated_at > CLAIMS_LIFE / 4:
            self._state(self._budget.needed())

    def _at_a_cap(self, name: str, request: TurnRequest, now: float) -> float:
        """Calls in flight, here or elsewhere, may yet cost less than was set aside for them."""
        budget = self._budget
        self._ask_after = now + _LOOK_AGAIN
        if budget.calls.count or (budget.tabs.count and not request.tab.is_open):
            if budget.allowance != budget.needed():
                self._state(budget.needed())
            return _LOOK_AGAIN
        error = QuotaError(
            f"The next call could pass the cap of {show_amount(self._setup.quota.caps[name])} {name} in [quota].",
            "All that is finished is kept. Raise the cap to go on.",
        )
        return self._stop_with(error, unless=partial(self._cover, [request], now))

    def _stop_with(
        self, error: QuotaError, *, may_wait: bool = True, unless: Callable[[], object] = lambda: True
    ) -> float:
        """The error ends the run, and every consumer with it. So first all must have saved their finished rows.

        `unless` is a last look, and gives nothing if the calls can go on after all.
        """
        if self._budget.calls.count:
            return math.inf
        if not self._has_asked_to_save:
            self._has_asked_to_save = True
            for saver in list(self._savers):
                saver.clear()
        if all(saver.is_set() for saver in list(self._savers)):
            others_go_on = self._state(self._budget.at_rest())
            if not (others_go_on and may_wait) and unless():
                self.error = error
        return _LOOK_AGAIN
