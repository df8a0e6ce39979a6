"""The .env file that Compose reads. Lines that the operator wrote are kept as they are."""

import re
from collections.abc import Mapping
from pathlib import Path

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line
from shardfleet.text.files import encoding_of

ENV_FILE = ".env"
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(\w+)\s*=\s*(.*)")
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*(#.*)?""")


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
    """An empty value counts as unset."""
    values = {}
    for line in text.splitlines():
        if assignment := _ASSIGNMENT.fullmatch(line):
            quoted = _QUOTED.fullmatch(assignment[2])
            values[assignment[1]] = quoted[2] if quoted else assignment[2].partition(" #")[0].strip()
    return {name: value for name, value in values.items() if value}


def updated(text: str, values: Mapping[str, str]) -> str:
    present = parse(text)
    changed = {name: value for name, value in values.items() if present.get(name, "") != value}
    lines, missing = [], dict(changed)
    for line in text.splitlines():
        name = assignment[1] if (assignment := _ASSIGNMENT.fullmatch(line)) else ""
        lines.append(_line(name, changed[name]) if name in changed else line)
        missing.pop(name, None)
    return "\n".join([*lines, *(_line(name, value) for name, value in missing.items())]) + "\n"


def _line(name: str, value: str) -> str:
    if "'" in value or "\\" in value or not value.isprintable():
        raise UsageError(
            f"Compose cannot be given `{one_line(value)}`: it has a quote, a backslash or a control character.",
            "Rename it.",
        )
    return f"{name}={value}" if re.fullmatch(r"[\w./:,@-]*", value) else f"{name}='{value}'"
