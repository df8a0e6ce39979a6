"""The calls for one row or shard, from their caller's side. What all of them may cost is set aside at the first."""

from collections.abc import Callable
from concurrent import futures

from typing_extensions import Self

from shardfleet.quota.gate import CallGate, CostEstimate, TabState, TurnRequest
from shardfleet.spec.errors import CallError
from shardfleet.spec.receipt import Counts

_LOOK_AGAIN = 0.25  # seconds


class Tab:
    """Take a turn, make the call, and say how it ended. Leaving it with a call open charges that call in full.

    `on_wait` hears 1 when a wait for a turn begins, and -1 when it ends.
    """

    def __init__(self, gate: CallGate, on_wait: Callable[[int], None]) -> None:
        self._gate = gate
        self._state = TabState()
        self._on_wait = on_wait
        self._request: TurnRequest | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._request and not self._request.turn.cancel():
            self._request.turn.add_done_callback(lambda _: self._gate.close_tab(self._state))
        else:
            self._gate.close_tab(self._state)

    def _ask(self, estimate: Callable[[], CostEstimate]) -> futures.Future[None]:
        self._request = TurnRequest(self._state, estimate)
        self._gate.request(self._request)
        return self._request.turn

    def wait_for_turn(self, estimate: Callable[[], CostEstimate], is_unwanted: Callable[[], bool]) -> None:
        turn = self._ask(estimate)
        self._on_wait(1)
        try:
            while not futures.wait([turn], _LOOK_AGAIN).done:
                if is_unwanted() and turn.cancel():
                    raise CallError("handed_back", "The shard is no longer wanted here.")
            turn.result()
        finally:
            self._on_wait(-1)

    async def turn(self, estimate: Callable[[], CostEstimate]) -> None:
        import asyncio  # slow to import, and most handlers have no use for it

        self._on_wait(1)
        try:
            await asyncio.wrap_future(self._ask(estimate))
        finally:
            self._on_wait(-1)

    def sent(self) -> None:
        """The request has left only now, which may be well after its turn came."""
        self._gate.sent(self._state)

    def succeeded(self, cost: Counts) -> None:
        self._gate.answered(self._state, cost, has_succeeded=True)

    def failed(self, cost: Counts | None) -> None:
        """With no `cost`, nobody knows what the call came to."""
        self._gate.answered(self._state, cost, has_succeeded=False)

    def refused(self, seconds: float | None) -> None:
        """It cost nothing. The next turn comes no sooner than the server has asked."""
        self._gate.refused(self._state, seconds)
