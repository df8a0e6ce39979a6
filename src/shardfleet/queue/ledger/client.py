"""The ledger as a whole: its runs, its scripts and its locks."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from typing_extensions import Self

from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import (
    LedgerError,
    ShardfleetError,
)

LOCK_SECONDS = 5.0
_SERVERS = "shardfleet:servers"
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_HOLD = """
local holder = redis.call('GET', KEYS[1])
if holder == ARGV[1] or (not holder and ARGV[3] == 'take') then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  return 1
end
return 0
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class Ledger:
    """Each call makes one try and may raise LedgerError. Safe to share between threads."""

    def __init__(self, urls: ServerUrls) -> None:
        # redis is slow to import, and a run with nothing to do has no need of it.
        from shardfleet.queue.ledger.connection import RedisConnection

        self._connection = RedisConnection(urls)
        self.address = self._connection.address
        self.by_record = urls.by_record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def command(self, *words: object) -> Any:
        return self._connection.command(*words)

    def script(self, name: str, run_id: str, /, **arguments: object) -> Any:
        payload = _compact({key: value for key, value in arguments.items() if value is not None})
        return json.loads(self._connection.script(name, run_id, payload))

    def ping(self) -> None:
        self.command("PING")

    def name_servers(self, servers: str) -> None:
        self.command("SET", _SERVERS, servers)

    def servers_name(self) -> str | None:
        """Return the id by which host records know these servers."""
        name: str | None = self.command("GET", _SERVERS)
        return name

    def clients(self) -> list[tuple[str, int]]:
        """The name of each connection, and the seconds since it last spoke."""
        return [(one["name"], int(one["idle"])) for one in self.command("CLIENT LIST")]

    def run_ids(self, *, ended: bool = True) -> list[str]:
        """Published runs; with `ended`, also those that ended in the last week."""
        return list(self.command("ZRANGEBYSCORE", "shardfleet:runs", 0 if ended else "inf", "inf"))

    def hold(self, name: str, token: str, *, take: bool = True) -> bool:
        """Take or renew a lock that lapses after LOCK_SECONDS."""
        life = round(LOCK_SECONDS * 1000)
        return bool(self.command("EVAL", _HOLD, 1, f"shardfleet:{name}", token, life, "take" if take else ""))

    def is_held(self, name: str) -> bool:
        return bool(self.command("EXISTS", f"shardfleet:{name}"))

    def release(self, name: str, token: str) -> None:
        with suppress(LedgerError):  # it lapses by itself
            self.command("EVAL", _RELEASE, 1, f"shardfleet:{name}", token)

    @contextmanager
    def lock(self, name: str, wait: float = 0) -> Iterator[str | None]:
        """Hold a lock, renewed in the background. Gives its token, or None if it stayed taken for `wait`."""
        token = secrets.token_hex(8)
        deadline = time.monotonic() + wait
        while not self.hold(name, token):
            if time.monotonic() >= deadline:
                yield None
                return
            time.sleep(0.05)
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(LOCK_SECONDS / 5):
                with suppress(ShardfleetError):
                    self.hold(name, token, take=False)

        threading.Thread(target=renew, name="lock", daemon=True).start()
        try:
            yield token
        finally:
            finished.set()
            self.release(name, token)
