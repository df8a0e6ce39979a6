"""From a server's reply to a row's columns, and from a schema to their types. No I/O."""

import json
import re
from typing import Any, NoReturn

import pyarrow as pa

from shardfleet.spec.answer_schema import AnswerCheck, Schema, referred
from shardfleet.spec.errors import PermanentError
from shardfleet.spec.llm_keys import TOKEN_COLUMNS, LlmKeys
from shardfleet.text.display import one_line

ANSWER = "answer"  # the column, where there is no schema

_FENCED = re.compile(r"\s*```\w*\s*(.*?)```\s*", re.DOTALL)
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_DEEPEST = 6


class BadAnswerError(Exception):
    """The answer breaks the schema. The text says how, to the model too."""


def text_of(reply: dict[str, Any]) -> str:
    """Raises PermanentError for an answer that was cut short or refused, before anything reads it."""
    try:
        choice = reply["choices"][0]
        message = dict(choice["message"])
    except (LookupError, TypeError, ValueError):
        raise PermanentError(f"The server's reply has no answer: {one_line(str(reply))[:300]}") from None
    if choice.get("finish_reason") == "length":
        raise PermanentError("The answer was cut short. Raise `max_tokens` in the `body` of [llm].")
    if choice.get("finish_reason") == "content_filter":
        raise PermanentError("The answer was refused by the server's content filter.")
    if message.get("refusal"):
        raise PermanentError(f"The model refused: {one_line(str(message['refusal']))[:300]}")
    if not isinstance(message.get("content"), str):
        raise PermanentError("The model's answer has no text.")
    return str(message["content"])


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no number")


class AnswerReader:
    def __init__(self, schema: Schema | None) -> None:
        self._check = AnswerCheck(schema) if schema else None
        self._types = _types_of_properties(schema) if schema else {}

    def columns_of(self, text: str) -> dict[str, Any]:
        """Raises BadAnswerError."""
        if self._check is None:
            return {ANSWER: text}
        fenced = _FENCED.fullmatch(text)
        try:
            answer = json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            raise BadAnswerError(f"It is not JSON: {error}") from None
        if fault := self._check.fault_in(answer):
            raise BadAnswerError(fault)
        if not isinstance(answer, dict):
            raise BadAnswerError("It is not a JSON object")
        return {name: _named_only(answer.get(name), arrow) for name, arrow in self._types.items()}


def column_types(llm: LlmKeys) -> dict[str, pa.DataType]:
    types = _types_of_properties(llm.schema) if llm.schema else {ANSWER: pa.string()}
    return types | dict.fromkeys(TOKEN_COLUMNS, pa.int64())


def _types_of_properties(schema: Schema) -> dict[str, pa.DataType]:
    return {name: _type_of(part, schema, _DEEPEST) for name, part in schema["properties"].items()}


def _named_only(value: Any, arrow: pa.DataType) -> Any:
    """A property that the schema allows and does not name has no column, at any depth."""
    if isinstance(value, dict) and pa.types.is_struct(arrow):
        return {field.name: _named_only(value.get(field.name), field.type) for field in arrow}
    if isinstance(value, list) and pa.types.is_list(arrow):
        return [_named_only(item, arrow.value_type) for item in value]
    return value


def _type_of(part: Any, whole: Schema, depth: int) -> pa.DataType:
    """What has no one type becomes text, which takes any value as JSON."""
    if not (isinstance(part, dict) and depth):
        return pa.string()
    if "$ref" in part:
        return _type_of(referred(whole, part["$ref"]), whole, depth - 1)
    if choices := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
        types = {_type_of(choice, whole, depth - 1) for choice in choices if choice != {"type": "null"}}
        return types.pop() if len(types) == 1 else pa.string()
    kinds = _kinds_of(part) - {"null"}
    if kinds == {"integer", "number"}:
        return pa.float64()
    if kinds == {"array"} and "prefixItems" not in part:
        return pa.list_(_type_of(part.get("items"), whole, depth - 1))
    if kinds == {"object"} and part.get("properties") and not part.get("additionalProperties"):
        return pa.struct({name: _type_of(one, whole, depth - 1) for name, one in part["properties"].items()})
    return _SCALARS.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()


def _kinds_of(part: Schema) -> set[str]:
    if "type" in part:
        return set(part["type"]) if isinstance(part["type"], list) else {part["type"]}
    values = [part["const"]] if "const" in part else part.get("enum", ())
    return {_KINDS.get(type(value), "other") for value in values}
