"""The .env file that Compose reads. Lines that the operator wrote are kept as they are."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line
from shardfleet.text.files import encoding_of

ENV_FILE = ".env"
_NEEDS_NO_QUOTES = re.compile(r"[\w./:,@-]*")


def read_text(folder: Path) -> str:
    try:
        data = (folder / ENV_FILE).read_bytes()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UsageError(
            f"Cannot read {folder / ENV_FILE}: {error.strerror}.", "Run this as the user who ran `make up`."
        ) from None
    return data.decode(encoding_of(data), errors="replace")


def parse(text: str) -> dict[str, str]:
    """Return the variables that have a value. `${NAME}` is not expanded."""
    values = {
        statement.key: statement.value for statement in _statements(text) if statement.value is not None
    }
    return {name: value for name, value in values.items() if name and value}


def updated(text: str, values: Mapping[str, str]) -> str:
    """Return `text` with these values set. Only the lines whose value changes are rewritten."""
    # Not dotenv's `set_key`, which drops the blank lines above a variable and saves after each one.
    present = parse(text)
    changed = {name: value for name, value in values.items() if present.get(name, "") != value}
    missing = dict(changed)
    parts = []
    for statement in _statements(text):
        original = statement.original.string
        if statement.key in changed:
            blank_lines = original.removesuffix(original.lstrip())
            parts.append(blank_lines + _line(statement.key, changed[statement.key]))
            missing.pop(statement.key, None)
        else:
            parts.append(original.removesuffix("\n") + "\n")
    parts += [_line(name, value) for name, value in missing.items()]
    return "".join(parts)


def _statements(text: str) -> list[Binding]:
    statements = list(parse_stream(io.StringIO(text, newline=None)))
    for statement in statements:
        lines = statement.original.string.strip().splitlines()
        # Going on would replace the passwords that the open quote has swallowed.
        if statement.error and len(lines) > 1:
            name = one_line(lines[0].partition("=")[0].strip())
            raise UsageError(f"The value of {name} in .env has a quote that is not closed.", "Close it.")
    return statements


def _line(name: str, value: str) -> str:
    # Compose and dotenv read backslashes inside single quotes differently.
    if "'" in value or "\\" in value or not value.isprintable():
        raise UsageError(
            f"Compose cannot be given `{one_line(value)}`: it has a quote, a backslash or a control character.",
            "Rename it.",
        )
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return f"{name}={value}\n"
    return f"{name}='{value}'\n"
