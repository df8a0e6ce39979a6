"""A client of one model server. Each request waits for its turn in the quota, and goes on the bill."""

import asyncio
import json
import math
import os
import sys
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from shardfleet.llm import costs
from shardfleet.llm.costs import Estimator, Usage
from shardfleet.llm.refusals import ErrorReply, Meaning, wait_asked_for
from shardfleet.quota.gate import CostEstimate
from shardfleet.quota.handler_quota import quota_of_the_handler
from shardfleet.quota.tab import Tab
from shardfleet.spec.backoff import delay, jittered
from shardfleet.spec.errors import PermanentError, QuotaError, UsageError
from shardfleet.spec.llm_keys import LlmKeys, longest_answer, needing_the_extra
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import add_counts
from shardfleet.text.redaction import keep_secret, redact
from shardfleet.usercode.sidecar import URL_VARIABLE

with needing_the_extra():
    import openai

Body = dict[str, Any]

_SHORTEST_KEY = 8
_WHOLE_RESPONSE = {"X-Stainless-Raw-Response": "true"}  # as the client's `with_raw_response` asks for it

_tab_in_use: ContextVar[Tab] = ContextVar("tab_in_use")


class ServerError(Exception):
    """A request has failed in a way that may pass."""


class ModelReply(NamedTuple):
    status: int
    request_id: str | None
    body: Body
    usage: Usage | None


class _Sending(NamedTuple):
    path: str
    body: Body
    size: int
    is_first: bool  # of its row, and so no correction
    is_last_try: bool


class ModelServer:
    """Make it in a handler's `__init__`. With no `url`, it is the run's sidecar.

    `llm` is given for `[llm]`, whose requests differ only in their prompts. A field that is refused then stops the run.
    """

    def __init__(
        self,
        url: str | None = None,
        key_env: str = "OPENAI_API_KEY",
        *,
        llm: LlmKeys | None = None,
        timeout: float | None = None,
        retries: int = 0,
    ) -> None:
        self._url = url or f"{os.environ[URL_VARIABLE]}/v1"
        self._key_env = key_env
        self._price = llm.price if llm else None
        self._tag = costs.recipe_tag(llm) if llm else ""
        self._retries = retries
        self._same_fields = llm is not None
        self._estimator = Estimator()
        self._has_answered = False
        self._quota = quota_of_the_handler()
        self._quota.require_counted(list(Usage(0, 0).cost(self._price)))
        self._quota.hand_to_a_client(starts_slowly=self._same_fields, too_slow=(timeout or math.inf) / 4)
        self._client = openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._key() or "none",  # a server of one's own may need no key
            max_retries=0,
            timeout=openai.Timeout(timeout, connect=30),
            http_client=openai.DefaultAsyncHttpxClient(
                # The quota is the limit. Searching a large pool of idle connections costs more than a new one.
                limits=type(openai.DEFAULT_CONNECTION_LIMITS)(
                    max_connections=None, max_keepalive_connections=32
                ),
                trust_env=url is not None,  # a proxy cannot reach this host's loopback
                event_hooks={"request": [_watch_for_sending]},
            ),
        )

    def _key(self) -> str:
        key = os.environ.get(self._key_env, "").strip()
        if len(key) >= _SHORTEST_KEY:
            keep_secret([key])
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{self._key_env} holds a character that no key has.", "Set it again.")
        return key

    async def post(self, path: str, body: Body) -> ModelReply:
        """One request, such as to "/chat/completions". Raises PermanentError if the server refuses it for good."""
        with self.tab() as tab:
            return await self.ask(tab, path, body)

    def tab(self) -> Tab:
        """For the requests of one row."""
        return self._quota.tab()

    def _estimate(self, body: Body, size: int, after: ModelReply | None, may_follow: int) -> CostEstimate:
        likely = self._estimator.likely(body, size).cost(self._price)
        most = self._estimator.most(body, size)
        if after and after.usage:
            most = most._replace(input_tokens=costs.most_input_after(after.usage, body["messages"][-1]))
        # Only one is in flight at a time, so those that may follow are put at what they are likely to cost.
        most_of_its_tab = most.cost(self._price)
        for _ in range(may_follow):
            add_counts(most_of_its_tab, likely)
        return CostEstimate(likely, most.cost(self._price), most_of_its_tab)

    async def ask(
        self, tab: Tab, path: str, body: Body, *, after: ModelReply | None = None, may_follow: int = 0
    ) -> ModelReply:
        """`after` is the reply that this request sends back, with one more message. More such `may_follow`."""
        is_capped = bool(self._quota.limits.caps.keys() - {CALLS})
        if is_capped and longest_answer(body) is None and path != "/embeddings":
            raise PermanentError("Its request sets no `max_tokens`, so the cap in [quota] could not be kept.")
        size = costs.size_of(body)
        failures = 0
        while True:
            await tab.turn(partial(self._estimate, body, size, after, may_follow))
            request = _Sending(path, body, size, after is None, is_last_try=failures >= self._retries)
            try:
                if reply := await self._even_if_cancelled(self._send(tab, request)):
                    return reply
            except ServerError:
                if request.is_last_try:
                    raise
                failures += 1
                await asyncio.sleep(jittered(delay(failures, first=0.5, most=30)))

    async def _even_if_cancelled(self, sending: Awaitable[ModelReply | None]) -> ModelReply | None:
        """A request that has left is billed whether or not its row is still wanted, so its cost is waited for."""
        task = asyncio.ensure_future(sending)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not (self._quota.limits.names or self._price):
                task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise

    async def _send(self, tab: Tab, request: _Sending) -> ModelReply | None:
        """None if it is to wait for another turn. If the run is stopping, that turn raises why."""
        _tab_in_use.set(tab)
        try:
            raw: Any = await self._client.post(
                request.path, cast_to=object, body=request.body, options={"headers": _WHOLE_RESPONSE}
            )
        except openai.APIStatusError as error:
            self._take_refusal(tab, request, error)
        except openai.APIConnectionError as error:
            self._take_silence(tab, request, error.__cause__ or error)
        except UnicodeEncodeError:
            tab.failed({})
            raise PermanentError("Its text has half of a surrogate pair, which cannot be sent.") from None
        else:
            return self._reply_from(raw.http_response, tab, request)
        return None

    def _take_refusal(self, tab: Tab, request: _Sending, error: openai.APIStatusError) -> None:
        refusal = ErrorReply.of(error.status_code, error.body)
        if refusal.meaning is Meaning.WAIT:
            tab.refused(wait_asked_for(error.response.headers))
            return
        text = redact(str(refusal))
        fix = self._fix_for_the_run(refusal.meaning, request.body)
        if fix:
            self._quota.gate.halt(QuotaError(text, fix))
        tab.failed(Usage(0, 0).cost(self._price))
        if not fix:
            raise (ServerError if refusal.meaning is Meaning.PASSING else PermanentError)(text) from None

    def _take_silence(self, tab: Tab, request: _Sending, error: BaseException) -> None:
        text = redact(f"No answer from {self._url}: {error!r}.")
        is_hopeless = request.is_last_try and self._same_fields and not self._has_answered
        if is_hopeless:
            self._quota.gate.halt(QuotaError(text, "Check `llm.url`, and that its server is up."))
        has_left = not type(error).__name__.startswith("Connect")
        tab.failed(None if has_left else {})
        if not is_hopeless:
            raise ServerError(text) from None

    def _reply_from(self, response: Any, tab: Tab, request: _Sending) -> ModelReply:
        try:
            reply = json.loads(response.content)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            tab.failed(None)
            raise ServerError(redact(f"The answer from {self._url} is not JSON."))
        body, size = request.body, request.size
        usage = costs.usage_in(reply)
        if usage:
            self._estimator.learn(size, usage)
        elif not self._has_answered:
            print("The server does not say what it counts, so each call is put at its most.", file=sys.stderr)
        self._has_answered = True
        billed = usage or self._estimator.most(body, size)
        measured = costs.measurements(billed, size, self._tag, is_first=request.is_first)
        tab.succeeded(billed.cost(self._price) | measured)
        return ModelReply(response.status_code, response.headers.get("x-request-id"), reply, usage)

    def _fix_for_the_run(self, meaning: Meaning, body: Body) -> str | None:
        """What to do, if no other row would fare better."""
        key_advice = (
            f"Check the key in {self._key_env}." if self._key() else f"{self._key_env} is not set. Set it."
        )
        fixes = {
            Meaning.BAD_KEY: key_advice,
            Meaning.NO_CREDIT: "The account is out of credit. Add some, and run again.",
            Meaning.NO_SUCH_MODEL: f"Check the model's name, {body.get('model')!r:.80}.",
        }
        if self._same_fields:
            fixes[Meaning.NO_SUCH_PATH] = "Check `llm.url`, which mostly ends in /v1, and `llm.model`."
        if self._same_fields and not self._has_answered:
            fixes[Meaning.BAD_FIELD] = "Correct `body` or `schema` in [llm]."
        return fixes.get(meaning)

    async def close(self) -> None:
        await self._client.close()


async def _watch_for_sending(request: Any) -> None:
    tab = _tab_in_use.get()

    async def trace(event: str, _: object) -> None:
        if event.endswith("send_request_body.complete"):
            tab.sent()

    request.extensions["trace"] = trace
