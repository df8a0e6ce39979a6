"""The row handler that `[llm]` stands for."""

from typing import Any

from shardfleet.llm.answers import AnswerReader, BadAnswerError, text_of
from shardfleet.llm.client import ModelReply, ModelServer
from shardfleet.llm.messages import RequestMaker, correction
from shardfleet.spec.errors import PermanentError
from shardfleet.spec.llm_keys import TOKEN_COLUMNS, LlmKeys
from shardfleet.spec.row_keys import RowKeys
from shardfleet.text.display import one_line

_PATH = "/chat/completions"
_CORRECTIONS = 2
_RETRIES = 3
_TIMEOUT = 600.0


class Prompter:
    """`retries` and `timeout` in [rows] apply to each request, so that a wait for the quota uses up neither."""

    def __init__(self, llm: LlmKeys, rows: RowKeys) -> None:
        self._requests = RequestMaker(llm)
        self._answers = AnswerReader(llm.schema)
        self._corrections = _CORRECTIONS if llm.schema else 0
        self._server = ModelServer(
            llm.url,
            llm.key_env,
            llm=llm,
            timeout=rows.timeout or _TIMEOUT,
            retries=rows.retries if "retries" in rows.model_fields_set else _RETRIES,
        )

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        request = self._requests.request_for(row)
        replies: list[ModelReply] = []
        with self._server.tab() as tab:
            for may_follow in range(self._corrections, -1, -1):
                last = replies[-1] if replies else None
                replies.append(await self._server.ask(tab, _PATH, request, after=last, may_follow=may_follow))
                text = text_of(replies[-1].body)
                try:
                    return self._answers.columns_of(text) | _tokens_of(replies)
                except BadAnswerError as error:
                    fault = str(error)
                request = correction(request, text, fault)
        raise PermanentError(
            f"The answer breaks the schema, even after {_CORRECTIONS} corrections. {one_line(fault)[:300]}"
        )

    async def close(self) -> None:
        await self._server.close()


def _tokens_of(replies: list[ModelReply]) -> dict[str, float | None]:
    usages = [reply.usage for reply in replies if reply.usage]
    if len(usages) < len(replies):
        return dict.fromkeys(TOKEN_COLUMNS)
    return dict(zip(TOKEN_COLUMNS, map(sum, zip(*usages, strict=True)), strict=True))
