"""What a run needs installed. It is locked once, at the publish, so that all hosts get the same versions."""

import re
import sys
import tempfile
import tokenize
from importlib import metadata
from pathlib import Path

import tomli
from pydantic import BaseModel, ValidationError

from shardfleet.pool.uv import DependencyError, run_uv
from shardfleet.spec.pool import Requirement
from shardfleet.spec.run import Run
from shardfleet.text.display import one_line
from shardfleet.text.passwords import has_password
from shardfleet.usercode.imports import handler_file

_OPENING, _CLOSING = "# /// script", "# ///"
_SHARDFLEET = re.compile(r"shardfleet(?![\w.-])", re.IGNORECASE)


class _ScriptHeader(BaseModel):
    dependencies: list[Requirement] = []


def requirements_of(run: Run) -> list[str]:
    """`dependencies`, or else those in the handler's header. The hosts bring shardfleet itself."""
    given = run.dependencies
    file = run.handler and handler_file(run.handler, run.base_dir)
    if given is None and file:
        try:
            with tokenize.open(file) as source:
                given = requirements_in(source.read())
        except (SyntaxError, ValueError) as error:
            problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise DependencyError(
                f"Cannot read the `{_OPENING}` header of {one_line(file)}: {one_line(problem)}.",
                f'Write it as three lines: `{_OPENING}`, `# dependencies = ["numpy"]` and `{_CLOSING}`.',
            ) from None
    return sorted({one for one in given or () if not _SHARDFLEET.match(one)})


def requirements_in(source: str) -> list[str]:
    """Those in a PEP 723 header. Raises ValueError for one that is malformed."""
    lines = [line.rstrip() for line in source.splitlines()]
    if _OPENING not in lines:
        return []
    rest = lines[lines.index(_OPENING) + 1 :]
    if _CLOSING not in rest:
        raise ValueError("it is not closed")
    table = tomli.loads("\n".join(line.removeprefix("#") for line in rest[: rest.index(_CLOSING)]))
    return _ScriptHeader.model_validate(table).dependencies


def pins_for(requirements: list[str], python: tuple[int, int]) -> str:
    """A requirements file for that Python and later ones, on any machine. It suits shardfleet's own needs too."""
    _require_portable(requirements)
    ours = [one for one in metadata.requires("shardfleet") or () if "extra ==" not in one]
    with tempfile.TemporaryDirectory() as folder:
        wanted, limits, pins = (Path(folder, name) for name in ("dependencies", "shardfleet", "pins.txt"))
        wanted.write_text("\n".join(requirements))
        limits.write_text("\n".join(ours))
        run_uv(
            "pip", "compile", wanted, "--constraint", limits, "--output-file", pins,
            "--universal", "--python", sys.executable, "--python-version", "{}.{}".format(*python),
            "--generate-hashes", "--no-header", "--no-annotate",
            failure="The dependencies do not resolve, so nothing was published",
        )  # fmt: skip
        return pins.read_text()


def _require_portable(requirements: list[str]) -> None:
    for requirement in requirements:
        name = re.split(r"[^\w.-]", requirement)[0]
        if has_password(requirement):
            raise DependencyError(
                f"The dependency {name} has a password in its URL, which would be stored in the output.",
                "Give uv its credentials in its own variables, here and on the hosts.",
            )
        if re.search(r"file:|@\s*[./~]|^[^@;]*(/|\.whl\b)", requirement):
            raise DependencyError(
                f"The dependency {name} is a file here, which the hosts would not have.",
                "Put its code in the handler's folder, or name it on an index or by a URL.",
            )
