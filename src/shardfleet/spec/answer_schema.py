"""The JSON Schema of `[llm]`: reading it, and finding how an answer breaks it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.spec.llm_keys import TOKEN_COLUMNS
from shardfleet.text.display import one_line

Schema = dict[str, Any]

_MOST_BYTES = 1024 * 1024
_SHAPE = 'Write it as {"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}.'


def schema_from(given: object, base_dir: str) -> Schema:
    """`given` is a table, or the path of a JSON file."""
    from jsonschema import SchemaError

    schema = _read(Path(base_dir, Path(given).expanduser())) if isinstance(given, str | Path) else given
    if not (isinstance(schema, dict) and isinstance(schema.get("properties"), dict) and schema["properties"]):
        raise UsageError("`llm.schema` has no `properties`, which would become the columns.", _SHAPE)
    try:
        checked: Schema = {"type": "object"} | json.loads(json.dumps(schema, allow_nan=False))
        _validator_class(checked).check_schema(checked)
    except (SchemaError, TypeError, ValueError, RecursionError) as error:
        fault = one_line(str(getattr(error, "message", error)))[:300]
        raise UsageError(f"`llm.schema` is not a valid JSON Schema: {fault}.", _SHAPE) from None
    for name in filter(checked["properties"].__contains__, TOKEN_COLUMNS):
        raise UsageError(f"`llm.schema` has `{name}`, which shardfleet adds to each row.", "Rename it.")
    for part in parts_of(checked):
        if isinstance(part.get("$ref"), str) and referred(checked, part["$ref"]) is None:
            raise UsageError(
                f"`llm.schema` refers to {part['$ref']!r:.80}, which is not in it.", "Put that under `$defs`."
            )
    return checked


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            return json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise UsageError(
            f"Cannot read `llm.schema`, {one_line(str(path))}: {error.strerror}.",
            "Correct it. In a run file, its path is relative to the run file.",
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{one_line(str(path))} is not JSON of up to 1 MiB: {error}.", _SHAPE) from None


def _validator_class(schema: Schema) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)


def parts_of(schema: object) -> Iterator[Schema]:
    """The schema and every table inside it."""
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from parts_of(inner)


def referred(schema: Schema, reference: str) -> Any:
    """What a `$ref` points at inside the schema, or None. Nothing is ever fetched."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference).contents
    except Unresolvable:
        return None


class AnswerCheck:
    def __init__(self, schema: Schema) -> None:
        from referencing import Registry

        self._validator = _validator_class(schema)(schema, registry=Registry())

    def fault_in(self, answer: object) -> str | None:
        from jsonschema.exceptions import best_match

        error = best_match(self._validator.iter_errors(answer))
        if error is None:
            return None
        return f"{error.json_path}: {error.message}" if error.path else str(error.message)
