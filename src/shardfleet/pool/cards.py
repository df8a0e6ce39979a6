"""Containers on one machine may all see every card. Each card is lent by just one of them."""

import math
import secrets
import time
from collections.abc import Sequence

from shardfleet.queue.ledger.client import Ledger

_VACANCY = 2.5  # seconds. After Redis has lost the claims, their holders get this long to renew them


class CardClaims:
    """Call `renew` every second, since a claim lapses in a few."""

    def __init__(self, server: Ledger, cards: Sequence[str], most: int) -> None:
        self.held: frozenset[str] = frozenset()
        self._server = server
        self._cards = cards
        self._most = most
        self._token = secrets.token_hex(8)
        # Of cards that another host has held. It is infinite while it does.
        self._vacant_since: dict[str, float] = {}

    def renew(self) -> None:
        held = {card for card in self.held if self._server.hold(_name(card), self._token)}
        for card in self._cards:
            if card not in held and len(held) < self._most and self._take(card):
                held.add(card)
        self.held = frozenset(held)

    def _take(self, card: str) -> bool:
        now = time.monotonic()
        if self._server.is_held(_name(card)):
            self._vacant_since[card] = math.inf
            return False
        self._vacant_since[card] = min(self._vacant_since.get(card, -math.inf), now)
        return now - self._vacant_since[card] > _VACANCY and self._server.hold(_name(card), self._token)

    def release(self) -> None:
        for card in self.held:
            self._server.release(_name(card), self._token)


def _name(card: str) -> str:
    return f"pools:card:{card}"
