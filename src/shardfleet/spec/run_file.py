"""Reading a run file, and putting what is wrong with it into words."""

import inspect
from pathlib import Path
from typing import Any, get_args, get_origin

import tomli
from pydantic import BaseModel, ValidationError

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line, suggestion
from shardfleet.text.files import binary_format, encoding_of

MAX_RUN_FILE_BYTES = 1024 * 1024


def read_run_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RUN_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the run file {path}: {error.strerror}.",
            "Give the path of a TOML run file, or use flags such as --handler, --input and --output.",
        ) from None
    if kind := binary_format(data):
        raise UsageError(f"{path} is {kind}.", "Give the path of a TOML run file.")
    if len(data) > MAX_RUN_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MiB, too large for a run file.", "List shards in a `manifest`.")
    try:
        text = data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (line {line}).", "Save it as UTF-8.") from None
    try:
        keys = tomli.loads(text)
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.", _toml_advice(text)) from None
    if "base_dir" in keys:
        raise UsageError(f"{path}: Unknown key `base_dir`.", "Paths are relative to the run file.")
    return keys


def _toml_advice(text: str) -> str:
    if any(quote in text for quote in "\u201c\u201d\u2018\u2019"):
        return 'It holds curly quotes; use straight ones (").'
    if "\u00a0" in text:
        return "It holds non-breaking spaces; use plain ones."
    if "```" in text:
        return "Remove the ``` lines around it."
    if "\\" in text:
        return "Write paths with forward slashes, or in 'single quotes'."
    return 'Each line is key = value, with text in quotes: input = "corpus/*.jsonl".'


def explain(error: ValidationError, model: type[BaseModel]) -> UsageError:
    # A misspelt key is also a missing one, and the misspelling is what to mend.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"]]
    key = one_line(".".join(path))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return UsageError(f"Unknown key `{key}`.", _advice_on_unknown(path, model))
    if path[:1] == ["checks"] and len(path) > 1:
        return UsageError(
            f"Bad bounds for the check `{one_line(path[1])}`.", "Write them as [lowest, highest]."
        )
    if problem["type"] == "missing":
        return UsageError(
            f"`{key}` is missing.",
            f"Add it to the run file (top-level keys go above the first [table]), or pass --{path[0]}.",
        )
    if not path:
        return UsageError(f"{message}.")
    given = "" if problem["type"] == "value_error" else f", not {problem['input']!r:.80}"
    return UsageError(f"Bad value for `{key}`: {message[0].lower()}{message[1:]}{given}.")


def _advice_on_unknown(path: list[str], model: type[BaseModel]) -> str:
    *tables, name = path
    if name == "reads":
        return "`reads` belongs in a step, as in [steps.label]."
    if tables and name in model.model_fields:
        return f"Move `{name}` above the first [table] line."
    for key in model.model_fields:
        table = _table_of(model, key)
        if table and name in table.model_fields:
            return f"`{name}` belongs in [{key}]."
    for key in tables:
        model = _table_of(model, key) or model
    known = [key for key in model.model_fields if key != "base_dir"]
    return suggestion(name, known) or f"Keys: {', '.join(known)}."


def _table_of(model: type[BaseModel], key: str) -> type[BaseModel] | None:
    """The model of a key that is itself a table."""
    annotation = model.model_fields[key].annotation
    for kind in (annotation, *get_args(annotation)):
        if inspect.isclass(kind) and get_origin(kind) is None and issubclass(kind, BaseModel):
            return kind
    return None
