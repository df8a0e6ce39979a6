"""One handler process's quota. With no `[quota]`, it costs nothing until a call raises RetryLater."""

import math
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from shardfleet.spec.errors import CallError, RetryLater, UsageError
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import Counts
from shardfleet.text.display import one_line
from shardfleet.usercode.setup import QuotaSetup

if TYPE_CHECKING:
    from shardfleet.quota.gate import CallGate, CostEstimate
    from shardfleet.quota.tab import Tab

T = TypeVar("T")

_being_built: ContextVar["HandlerQuota"] = ContextVar("being_built")


def quota_of_the_handler() -> "HandlerQuota":
    """For a client that is made while the handler is built. One that is made elsewhere has no limits."""
    return _being_built.get(None) or HandlerQuota(QuotaSetup())


class HandlerQuota:
    def __init__(self, setup: QuotaSetup) -> None:
        self.limits = setup.quota
        self.slots = setup.slots
        self._names = setup.quota.names
        self.on_wait: Callable[[int], None] = lambda change: None  # as a tab's
        self.is_kept_by_a_client = False  # so that a handler's call is not itself what is counted
        self._setup = setup
        self._starts_slowly = bool(setup.quota.names)  # the first call shows what one costs
        self._too_slow = math.inf
        self._gate: CallGate | None = None
        self._savers: set[threading.Event] = set()
        self._opening = threading.Lock()
        self._most_for_an_item: Counts = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _being_built.set(self)
        try:
            yield
        finally:
            _being_built.reset(token)

    def hand_to_a_client(self, *, starts_slowly: bool, too_slow: float) -> None:
        """The client opens a tab for each row, and takes a turn for each request."""
        self.is_kept_by_a_client = True
        self._starts_slowly = starts_slowly
        self._too_slow = too_slow

    def require_counted(self, names: Collection[str]) -> None:
        for name in self._names:
            if name not in names:
                raise UsageError(
                    f"[quota] has `{one_line(name)}`, and the handler counts only {', '.join(names)}.",
                    "Correct the name, or add a column of that name to `count` in [rows].",
                )

    @property
    def gate(self) -> "CallGate":
        with self._opening:
            if self._gate is None:
                self._gate = self._open_gate()
            return self._gate

    def _open_gate(self) -> "CallGate":
        from shardfleet.quota.books import Books, SharedBooks
        from shardfleet.quota.gate import CallGate
        from shardfleet.quota.window import Window

        setup = self._setup
        is_shared = setup.urls and (self._names or self.is_kept_by_a_client)
        window = Window(setup.slots, starts_slowly=self._starts_slowly, too_slow=self._too_slow)
        return CallGate(setup, SharedBooks(setup) if is_shared else Books(self.limits), window, self._savers)

    def tab(self, on_wait: Callable[[int], None] | None = None) -> "Tab":
        from shardfleet.quota.tab import Tab

        return Tab(self.gate, on_wait or self.on_wait)

    @property
    def is_in_use(self) -> bool:
        return self._gate is not None

    @property
    def error(self) -> CallError | None:
        """Why no more calls are made, once that is so."""
        return self._gate.error if self._gate else None

    @contextmanager
    def saver(self, is_saved: threading.Event) -> Iterator[None]:
        """For a shard of rows. When the event is cleared, it is to save a checkpoint and set it again."""
        is_saved.set()
        self._savers.add(is_saved)
        try:
            yield
        finally:
            self._savers.discard(is_saved)

    def settle(self) -> None:
        """Call it before a shard ends, since that may end the run."""
        if self._gate:
            self._gate.settle()

    def close(self) -> None:
        if self._gate:
            self._gate.close()

    # A handler's own calls

    @property
    def _lets_calls_straight_through(self) -> bool:
        return self.is_kept_by_a_client or not (self._gate or self._names)

    def _estimate(self, items: int) -> "CostEstimate":
        """The most that so many items have cost so far."""
        from shardfleet.quota.gate import CostEstimate

        most = {CALLS: 1.0} | {name: items * amount for name, amount in self._most_for_an_item.items()}
        return CostEstimate(most, most, most)

    def _learn(self, cost: Counts, items: int) -> Counts:
        cost = {name: max(amount, 0) for name, amount in cost.items() if name in self._names}
        seen = self._most_for_an_item
        self._most_for_an_item = seen | {name: max(cost[name] / items, seen.get(name, 0)) for name in cost}
        return {CALLS: 1} | cost

    def call(
        self,
        action: Callable[[], T],
        cost_of: Callable[[T], Counts],
        items: int,
        is_unwanted: Callable[[], bool],
        on_wait: Callable[[int], None] | None = None,
    ) -> T:
        """Do `action` in its turn, and again for as long as it raises RetryLater."""
        refusal = None
        if self._lets_calls_straight_through:
            try:
                return action()
            except RetryLater as error:
                refusal = error
        with self.tab(on_wait) as tab:
            while True:
                if refusal:
                    tab.refused(refusal.seconds)
                tab.wait_for_turn(partial(self._estimate, items), is_unwanted)
                try:
                    result = action()
                except RetryLater as error:
                    refusal = error
                else:
                    tab.succeeded(self._learn(cost_of(result), items))
                    return result

    async def awaited(
        self,
        action: Callable[[], Awaitable[T]],
        cost_of: Callable[[T], Counts],
        items: int,
        on_wait: Callable[[int], None] | None = None,
    ) -> T:
        """`call`, for a handler that is `async def`."""
        refusal = None
        if self._lets_calls_straight_through:
            try:
                return await action()
            except RetryLater as error:
                refusal = error
        with self.tab(on_wait) as tab:
            while True:
                if refusal:
                    tab.refused(refusal.seconds)
                await tab.turn(partial(self._estimate, items))
                try:
                    result = await action()
                except RetryLater as error:
                    refusal = error
                else:
                    tab.succeeded(self._learn(cost_of(result), items))
                    return result
