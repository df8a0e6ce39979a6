"""A JSON Schema of run files, for editors."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from shardfleet.cli.key_help import KEYS, REPEATED
from shardfleet.cli.starters.shipped import Files
from shardfleet.spec.run import Run

FILE = "run.schema.json"
DIRECTIVE = f"#:schema ./{FILE}"
# Behind a validator, pydantic leaves its own names for these in the schema.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum"}


class _ForToml(GenerateJsonSchema):
    """Generates draft 7, which TOML editors read, and leaves out null, which TOML lacks."""

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        is_plain = isinstance(schema.get("default"), str | int | float)
        return super().default_schema(schema) if is_plain else self.generate_inner(schema["schema"])

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        made = super().tuple_schema(schema)
        made["items"] = made.pop("prefixItems")
        return made

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        return {_BOUNDS.get(key, key): value for key, value in made.items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_files() -> Files:
    schema = Run.model_json_schema(schema_generator=_ForToml, ref_template="#/definitions/{model}")
    schema["definitions"] = schema.pop("$defs")
    keys = schema["properties"]
    del keys["base_dir"]
    for key, (*_, text) in (KEYS | REPEATED).items():
        keys[key]["description"] = text.removesuffix(" Quote it. Repeatable.")
    keys["steps"] = _steps_schema(keys)
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "description": "A shardfleet run file."}
    return {FILE: json.dumps(schema | about, indent=1).encode() + b"\n"}


def _steps_schema(keys: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {
        key: {"$ref": f"#/properties/{key}"} for key in keys if key not in ("input", "output", "steps")
    }
    own["reads"] = {"type": "string", "description": "The step that it reads. Default: the one above it."}
    return {
        "type": "object",
        "description": "Several steps in one run. The keys above are defaults for each.",
        "additionalProperties": {"type": "object", "properties": own, "additionalProperties": False},
    }
