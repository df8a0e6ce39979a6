"""`[llm]`: a prompt in place of a handler."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field, field_validator

from shardfleet.spec.errors import UsageError
from shardfleet.spec.key_table import KeyTable, written_as
from shardfleet.spec.quota_keys import CALLS, DOLLARS, TOKENS, Quota
from shardfleet.spec.row_keys import Names
from shardfleet.text.display import one_line, suggestion

TOKEN_COLUMNS = ("input_tokens", "output_tokens")
_LENGTH_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_OUR_FIELDS = ("model", "messages", "stream", "stream_options", "n")


class Price(KeyTable):
    """Dollars a million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)

    def of(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


def longest_answer(body: dict[str, Any]) -> int | None:
    """The limit that a request sets on its answer, in tokens."""
    limits = [body[field] for field in _LENGTH_FIELDS if type(body.get(field)) is int and body[field] > 0]
    return max(limits, default=None)


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # pydantic has a deprecated method of that name

    class LlmKeys(KeyTable):
        """`model` and `prompt` may be absent only where the table holds defaults for steps."""

        url: str | None = None
        model: str = ""
        prompt: str = ""
        system: str | None = None
        images: Names = Field(default_factory=list)
        schema: Annotated[Any, written_as("string", "object")] = None
        key_env: str = "OPENAI_API_KEY"
        body: dict[str, Any] = Field(default_factory=dict)
        price: Price | None = None

        @field_validator("url")
        @classmethod
        def _is_a_server(cls, url: str | None) -> str | None:
            if url is not None and not url.strip().lower().startswith(("http://", "https://")):
                raise ValueError('it should look like "https://api.openai.com/v1"')
            return url and url.strip().rstrip("/").removesuffix("/chat/completions")

        @field_validator("key_env")
        @classmethod
        def _names_a_variable(cls, name: str) -> str:
            if not (name.isascii() and name.isidentifier() and len(name) <= 64 and name.upper() == name):
                raise ValueError(
                    "it is the name of a variable, such as OPENAI_API_KEY, and not the key itself"
                )
            return name

        @field_validator("body")
        @classmethod
        def _leaves_our_fields_alone(cls, body: dict[str, Any]) -> Any:
            for field in filter(body.__contains__, _OUR_FIELDS):
                raise ValueError(f"shardfleet sets `{field}` itself; remove it")
            try:
                return json.loads(json.dumps(body, allow_nan=False))
            except (TypeError, ValueError):
                raise ValueError("only what JSON can hold fits") from None

        @property
        def recipe(self) -> dict[str, Any]:
            """Where the model is served, and at what price, does not decide its answers."""
            return self.model_dump(exclude={"url", "key_env", "price"}, exclude_defaults=True)


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Calling a model server needs the package `{error.name}`.", "pip install 'shardfleet[llm]'"
        ) from None


def require_complete(llm: LlmKeys, *, has_sidecar: bool) -> None:
    if not llm.model.strip():
        raise UsageError("`llm.model` is missing.", "Add it to [llm], as the server names it.")
    if not llm.prompt.strip():
        raise UsageError("`llm.prompt` is missing.", 'Add it to [llm], as in "Is this positive? {{ text }}".')
    if (llm.url is not None) == has_sidecar:
        raise UsageError(
            "[llm] needs exactly one of `url` and a [sidecar].",
            "Give the `url` of a server that is running, or a [sidecar] command that starts one.",
        )


def require_measurable(llm: LlmKeys, quota: Quota) -> None:
    """Refuse a limit that could not be kept."""
    counted = (CALLS, TOKENS, DOLLARS)
    for name in quota.names:
        if name not in counted:
            raise UsageError(
                f"[quota] has `{one_line(name)}`, which [llm] does not count.",
                suggestion(name, counted) or f"It counts {', '.join(counted)}.",
            )
    if DOLLARS in quota.names and llm.price is None:
        raise UsageError(
            "[quota] limits `dollars`, and [llm] has no `price`.",
            "Add the dollars for a million tokens, as in price = {input = 0.15, output = 0.60}.",
        )
    if quota.caps.keys() - {CALLS} and longest_answer(llm.body) is None:
        raise UsageError(
            "A cap in [quota] cannot be kept while an answer may be of any length.",
            "Add body = {max_tokens = 200} to [llm], or `max_completion_tokens` if the model asks for that.",
        )
