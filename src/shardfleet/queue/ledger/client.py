"""The connection to Redis, its scripts and its locks."""

import json
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from typing_extensions import Self

from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import (
    LedgerError,
    LedgerScriptError,
    RefusedError,
    ShardfleetError,
    UsageError,
    newer_format,
)
from shardfleet.text.passwords import without_passwords

FORMAT = 1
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

# What a sound Redis answers for a while, in a script or outside one. Any other error is no outage.
_TRANSIENT = re.compile(
    r"\b(LOADING|BUSY|OOM|READONLY|MISCONF|MASTERDOWN|NOREPLICAS|TRYAGAIN|CLUSTERDOWN|NOSCRIPT|UNBLOCKED)\b"
    r"|used memory > 'maxmemory'|read only replica|Link with MASTER is down|No matching script|Script killed"
)


@cache
def _sources() -> dict[str, str]:
    """Return each `--# name` section of the Lua files by its name, with the prelude before it."""
    folder = files("shardfleet.queue.ledger") / "scripts"
    prelude = f"local FORMAT = {FORMAT}\n" + (folder / "prelude.lua").read_text()
    sources: dict[str, str] = {}
    for file in ("leases.lua", "presence.lua", "books.lua", "quota.lua"):
        _, *parts = re.split(r"^--# (\w+)\n", (folder / file).read_text(), flags=re.MULTILINE)
        sources |= {name: prelude + body for name, body in zip(parts[::2], parts[1::2], strict=True)}
    return sources


class Ledger:
    """Each call makes one try and may raise LedgerError. Safe to share between threads."""

    def __init__(self, urls: ServerUrls) -> None:
        self.address = urls.place or without_passwords(urls.redis)
        self.by_record = urls.by_record
        tls = {}
        if urls.redis.startswith("rediss:"):
            tls = {"ssl_ca_data": urls.ca_pem, "ssl_check_hostname": True}
        try:
            self._redis: Any = redis.Redis.from_url(
                urls.redis,
                decode_responses=True,
                encoding_errors="replace",
                protocol=2,
                socket_timeout=5,
                socket_connect_timeout=5,
                retry=Retry(NoBackoff(), 0),
                **tls,
            )
        except ValueError:
            raise UsageError(
                "SHARDFLEET_REDIS_URL is not a valid Redis URL.",
                "It looks like redis://:password@host:6379/0.",
            ) from None
        self._idle: list[Any] = []  # connections
        self._is_single = False  # known not to be a cluster
        self._scripts = {name: self._redis.register_script(source) for name, source in _sources().items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._redis.close()

    def command(self, *words: object) -> Any:
        try:
            self._refuse_a_cluster()
            return self._redis.execute_command(*words)
        except (redis.RedisError, OSError) as error:
            raise self._explain(error) from None

    def script(self, name: str, run_id: str, /, **arguments: object) -> Any:
        payload = _compact({key: value for key, value in arguments.items() if value is not None})
        try:
            self._refuse_a_cluster()
            return json.loads(self._evaluate(self._scripts[name], run_id, payload))
        except (redis.RedisError, OSError) as error:
            raise self._explain(error) from None

    def _refuse_a_cluster(self) -> None:
        """Refuse Redis Cluster, where a script may fail half way at a key on another node."""
        if self._is_single:
            return
        try:
            clustered = self._redis.info("cluster").get("cluster_enabled")
        except redis.ResponseError as error:  # an account need not be allowed INFO
            clustered = "cluster mode" in str(error)
        if clustered:
            raise RefusedError(
                f"Redis at {self.address} is in cluster mode, which shardfleet cannot use.",
                "Name a single Redis, with or without replicas, in SHARDFLEET_REDIS_URL.",
            )
        self._is_single = True

    def _evaluate(self, script: Any, *arguments: str) -> Any:
        """Run a script on a bare connection. Each shard takes two calls, and the client would double their cost."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._redis.connection_pool.get_connection()
        try:
            connection.send_command("EVALSHA", script.sha, 0, *arguments)
            return connection.read_response()
        except (redis.exceptions.NoScriptError, redis.ConnectionError):  # Redis may have restarted
            return script(args=arguments)
        finally:
            self._idle.append(connection)

    def _explain(self, error: Exception) -> ShardfleetError:
        if newer := re.search(r"NEWER_FORMAT (\d+)", str(error)):
            return newer_format(f"The run's data in Redis at {self.address}", newer[1], FORMAT)
        if isinstance(error, redis.AuthenticationError):
            return RefusedError(
                f"Redis at {self.address} refused the user or password.", "Correct SHARDFLEET_REDIS_URL."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RefusedError(
                f"The TLS certificate of Redis at {self.address} is not trusted.",
                "Set SHARDFLEET_CA to the CA that signed it, and use a host name that it lists.",
            )
        cause = f"Cannot use Redis at {self.address}: {without_passwords(str(error))[:300].rstrip('.')}."
        if isinstance(error, redis.exceptions.NoPermissionError):
            return RefusedError(cause, "Let this user run scripts on the keys shardfleet:*.")
        if isinstance(error, redis.ResponseError) and not _TRANSIENT.search(str(error)):
            return LedgerScriptError(
                cause,
                "It needs Redis 6.2 or later. If the run's shardfleet:* keys were changed, delete them and "
                "publish again: nothing finished is lost.",
            )
        return LedgerError(
            cause,
            "Check that Redis 6.2 or later is running and that SHARDFLEET_REDIS_URL names it.",
        )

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
