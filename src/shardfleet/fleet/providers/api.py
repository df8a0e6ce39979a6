"""A vendor's HTTP API: pacing, retries, and errors in the vendor's own words."""

import math
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx

from shardfleet.fleet.addresses import is_loopback
from shardfleet.fleet.providers.base import ProviderError, RejectedError, UnsureCreateError
from shardfleet.spec.errors import UsageError
from shardfleet.storage.retries import retry
from shardfleet.text.display import one_line
from shardfleet.text.redaction import redact
from shardfleet.text.units import show_duration

PACE_VARIABLE = "SHARDFLEET_API_PACE"
_ATTEMPTS = 3
_LONGEST_HOLD = 30.0  # a longer wait fails the call, so that the controller goes on watching the budget
_TIMEOUT = httpx.Timeout(20.0, connect=8.0)
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class Vendor(NamedTuple):
    name: str
    url: str
    url_variable: str
    key_variable: str

    @property
    def base_url(self) -> str:
        url = os.environ.get(self.url_variable, "").strip() or self.url
        if not (url.startswith("https://") or (url.startswith("http://") and is_loopback(url))):
            raise UsageError(
                f"{self.url_variable} is not an https:// URL, so the API key would travel unprotected.",
                f"Unset it to use {self.url}.",
            )
        return url.rstrip("/")


class Limit(NamedTuple):
    """Calls that share a name keep `gap` seconds apart."""

    name: str
    gap: float


class Reply(NamedTuple):
    status: int
    body: dict[str, Any]  # empty unless a JSON object came back
    detail: str  # safe to show


class _TransientError(ProviderError):
    pass


def pace_factor() -> float:
    """Return the factor on every gap between calls: above 1 for a shared key, below 1 for raised limits."""
    try:
        factor = float(os.environ.get(PACE_VARIABLE) or 1)
    except ValueError:
        factor = math.nan
    if not 0 < factor <= 100:
        raise UsageError(f"{PACE_VARIABLE} is not a number above 0 and up to 100.", "Unset it, or set 1.")
    return factor


def as_number(value: object) -> float | None:
    """Return a vendor's value as a float, or None unless it is a finite number of 0 or more."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value < math.inf else None


def safe_text(value: object, forwarded: Mapping[str, str] | None = None) -> str:
    """Return a vendor's text as one short line, with secrets masked."""
    return one_line(redact(str(value or ""), forwarded).strip())[:400]


class Api:
    def __init__(self, vendor: Vendor, key: str | None = None) -> None:
        key = (key or os.environ.get(vendor.key_variable, "")).strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise UsageError(
                f"{vendor.key_variable} {'holds spaces or odd characters' if key else 'is not set'}.",
                f"Export your {vendor.name} API key under that name.",
            )
        self.vendor = vendor
        self.factor = pace_factor()
        self._client = httpx.Client(
            base_url=vendor.base_url,
            headers={"Authorization": f"Bearer {key}", "User-Agent": "shardfleet"},
            timeout=_TIMEOUT,
            trust_env=not is_loopback(vendor.base_url),
        )
        self._lock = threading.Lock()
        self._next_turn: dict[str, float] = {}
        self._holds: dict[str, tuple[float, str]] = {}  # until when, and why

    def call(self, method: str, path: str, limit: Limit, **request: Any) -> Reply:
        """Make a call that is safe to repeat, and repeat it after a fault that may pass."""

        def call_once() -> Reply:
            try:
                reply = self._send(method, path, limit, {}, request)
            except httpx.HTTPError as error:
                raise _TransientError(self._no_answer(error)) from None
            if reply.status == 429 or reply.status >= 500:
                raise _TransientError(self.describe(reply))
            return reply

        return retry(
            call_once,
            on=_TransientError,
            attempts=_ATTEMPTS,
            first_wait=self.factor,
            jitter=self.factor,
            longest_wait=8 * self.factor,
            timeout=_LONGEST_HOLD,
        )

    def create(self, method: str, path: str, limit: Limit, body: object, env: Mapping[str, str]) -> Reply:
        """Send a request that rents a machine. It is never repeated, since that could rent two."""
        try:
            return self._send(method, path, limit, env, {"json": body})
        except _NEVER_SENT as error:
            raise ProviderError(self._no_answer(error)) from None
        except httpx.HTTPError as error:
            raise UnsureCreateError(self._no_answer(error)) from None

    def describe(self, reply: Reply) -> str:
        return f"{self.vendor.name} answered {reply.status}: {reply.detail or 'no detail'}"

    def incomplete(self, why: str) -> ProviderError:
        return ProviderError(f"{self.vendor.name} gave an incomplete listing: {why}.")

    def _no_answer(self, error: httpx.HTTPError) -> str:
        return f"{self.vendor.name} did not answer: {safe_text(error) or type(error).__name__}"

    def _send(
        self, method: str, path: str, limit: Limit, env: Mapping[str, str], request: dict[str, Any]
    ) -> Reply:
        self._await_turn(limit)
        response = self._client.request(method, path, **request)
        reply = _read(response, env)
        if hold := _asked_to_wait(response):
            with self._lock:
                self._holds[limit.name] = (time.monotonic() + hold, reply.detail or "rate limit")
        if "Two Factor Authentication" in reply.detail:
            raise RejectedError(
                self.describe(reply),
                f"Run `vastai tfa login`, and put the two-factor session's key in {self.vendor.key_variable}.",
            )
        if "Session expired" in reply.detail:
            raise RejectedError(
                f"{self.describe(reply)} Machines may still be billing.",
                f"Put a new key in {self.vendor.key_variable}, then run `shardfleet fleet up` or `fleet down`.",
            )
        if (
            reply.status == 401
            or reply.body.get("error") == "auth_error"
            or "Invalid user key" in reply.detail
        ):
            raise RejectedError(self.describe(reply), f"Check {self.vendor.key_variable}.")
        return reply

    def _await_turn(self, limit: Limit) -> None:
        with self._lock:
            now = time.monotonic()
            until, why = self._holds.get(limit.name, (now, ""))
            if until - now > _LONGEST_HOLD:
                raise ProviderError(
                    f"{self.vendor.name} asks for a wait of {show_duration(until - now)}: {why}"
                )
            turn = max(now, until, self._next_turn.get(limit.name, now))
            self._next_turn[limit.name] = turn + limit.gap * self.factor
        time.sleep(turn - now)


def _asked_to_wait(response: httpx.Response) -> float:
    """Return the seconds that the rate-limit headers ask us to wait."""
    headers = response.headers
    waits = [float(wait) for wait in re.findall(r";r=0;t=(\d+)", headers.get("RateLimit", ""))]
    if response.status_code == 429:
        for name, since in (("Retry-After", 0.0), ("X-RateLimit-Reset", time.time())):
            if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
                waits.append(float(headers[name]) - since)
    return max([0.0, *waits])


def _read(response: httpx.Response, env: Mapping[str, str]) -> Reply:
    try:
        body = response.json()
    except (ValueError, RecursionError):
        body = None
    if isinstance(body, dict):
        parts = [body[key] for key in ("error", "msg", "message", "detail", "errors") if body.get(key)]
        return Reply(response.status_code, body, safe_text("; ".join(map(str, parts)), env))
    # Half a listing is never quoted: its rows hold other machines' variables.
    quotable = not response.is_success and not response.text.lstrip().startswith(("{", "["))
    return Reply(response.status_code, {}, safe_text(response.text, env) if quotable else "not a JSON object")
