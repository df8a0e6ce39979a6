"""The connection to Redis: commands, scripts, and its errors in our words."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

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
    for file in ("leases.lua", "presence.lua", "books.lua", "quota.lua", "pool.lua"):
        _, *parts = re.split(r"^--# (\w+)\n", (folder / file).read_text(), flags=re.MULTILINE)
        sources |= {name: prelude + body for name, body in zip(parts[::2], parts[1::2], strict=True)}
    return sources


class RedisConnection:
    def __init__(self, urls: ServerUrls) -> None:
        self.address = urls.place or without_passwords(urls.redis)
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

    def close(self) -> None:
        self._redis.close()

    def command(self, *words: object) -> Any:
        try:
            self._refuse_a_cluster()
            return self._redis.execute_command(*words)
        except (redis.RedisError, OSError) as error:
            raise self._explain(error) from None

    def script(self, name: str, *arguments: str) -> Any:
        try:
            self._refuse_a_cluster()
            return self._evaluate(self._scripts[name], *arguments)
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
