"""From a row to its request."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardfleet.spec.answer_schema import Schema, parts_of
from shardfleet.spec.errors import PermanentError
from shardfleet.spec.llm_keys import LlmKeys
from shardfleet.spec.prompt_template import PromptTemplate
from shardfleet.tables import media
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line

_SENT_AS_THEY_ARE = ("JPEG", "PNG", "WEBP", "GIF")


class RequestMaker:
    def __init__(self, llm: LlmKeys) -> None:
        self._llm = llm
        self._prompt = PromptTemplate(llm.prompt, "llm.prompt")
        self._system = PromptTemplate(llm.system, "llm.system") if llm.system else None
        self._fields: dict[str, Any] = {"model": llm.model}
        if llm.schema:
            answer = {"name": "answer", "schema": llm.schema, "strict": _may_be_strict(llm.schema)}
            self._fields["response_format"] = {"type": "json_schema", "json_schema": answer}
        self._fields |= llm.body

    def request_for(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Raises PermanentError."""
        content: Any = self._prompt.filled(row)
        pictures = [
            {"type": "image_url", "image_url": {"url": _url_of(picture, column)}}
            for column in self._llm.images
            for picture in _pictures_in(row.get(column))
        ]
        if pictures:
            content = [*pictures, {"type": "text", "text": content}]
        messages = [{"role": "system", "content": self._system.filled(row)}] if self._system else []
        return self._fields | {"messages": [*messages, {"role": "user", "content": content}]}


def _may_be_strict(schema: Schema) -> bool:
    """OpenAI refuses to be strict about an object that has optional or unnamed properties."""
    objects = [part for part in parts_of(schema) if isinstance(part.get("properties"), dict)]
    return all(
        part.get("additionalProperties") is False and set(part.get("required", ())) == set(part["properties"])
        for part in objects
    )


def _pictures_in(value: object) -> list[Any]:
    return [one for one in (value if isinstance(value, list) else [value]) if one is not None]


def _url_of(picture: object, column: str) -> str:
    if isinstance(picture, dict):
        picture = picture.get("bytes") or picture.get("path")
    if isinstance(picture, str) and picture.startswith(("https://", "http://", "data:")):
        return picture
    if not isinstance(picture, bytes | Path):  # a path that is only text would be no part of the row's hash
        raise PermanentError(
            f"Its `{one_line(column)}` is not a picture or a URL. For a path, set file = "
            f'"{{{one_line(column)}}}" in [table], and images = ["file"] in [llm].'
        )
    data = picture.read_bytes() if isinstance(picture, Path) else picture
    try:
        image = media.decoded_image(data)
    except MisfitError as error:
        raise PermanentError(f"Its `{one_line(column)}` {error}.") from None
    kind = image.format
    if kind not in _SENT_AS_THEY_ARE:
        kind, buffer = "PNG", io.BytesIO()
        image.convert("RGB").save(buffer, kind)
        data = buffer.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def correction(request: dict[str, Any], answer: str, fault: str) -> dict[str, Any]:
    """The request that sends an answer back with its fault."""
    asked_again = f"That does not fit the schema. {fault[:200]}\nAnswer again, with the JSON alone."
    turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": asked_again}]
    return request | {"messages": [*request["messages"], *turns]}
