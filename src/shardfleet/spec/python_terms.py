"""Messages are written for the command line and the run file. These put them as a Python caller would."""

import re
import shlex
from collections.abc import Callable, Sequence

_SWITCHES = "keep-changed|redo-changed|retry-failed|overwrite|share"
_FUNCTIONS = {"run": "execute", "plan": "plan", "publish": "publish"}
_CALL = re.compile(rf"shardfleet (run|plan|publish) RUN((?: --(?:{_SWITCHES}))*)")

_FLAGS: Sequence[tuple[str, str | Callable[[re.Match[str]], str]]] = (
    (rf"(?<![\w-])--({_SWITCHES})\b", lambda match: _keyword(match[1])),
    (r"(?<![\w-])--(limit|head|gpus)\b(?! all)", r"`\1`"),
    (r"under \[params\], or pass --param (\w+)=VALUE", r'to `params`, as in params={"\1": ...}'),
)
TABLES = "params|tuning|rows|table|fetch|requires|checks|sidecar|fleet|llm|quota"
_RUN_FILE_TERMS = (
    (r"Add it to the run file .*, or pass --(\w+)\.", r"Give it as Run(\1=...)."),
    (r"above the first \[table\]( line)?", "to Run(...) itself"),
    (r"\beach = ", "each="),
    (r"\[steps\.([\w-]+)\.(\w+)\]", r'steps["\1"]["\2"]'),
    (r"\[steps\.([\w-]+)\]", r'steps["\1"]'),
    (rf"\[({TABLES})\]", r"`\1`"),
)


def _keyword(flag: str) -> str:
    return f"{flag.replace('-', '_')}=True"


def _call(match: re.Match[str]) -> str:
    keywords = [_keyword(flag.removeprefix("--")) for flag in match[2].split()]
    return f"shardfleet.{_FUNCTIONS[match[1]]}({', '.join(['run', *keywords])})"


def without_flags(text: str, output: str) -> str:
    """Calls in place of commands, and keywords in place of flags. A command with no function gets the run's output."""
    text = text.replace("shardfleet redo RUN --changed", "shardfleet run RUN --redo-changed")
    text = text.replace(" --orphans delete", '  # with orphans="delete" in the Run')
    text = text.replace("`run --head 20`", "`head=20`")
    text = _CALL.sub(_call, text)
    text = re.sub(r"(shardfleet [a-z ]+) RUN\b", lambda match: f"{match[1]} {shlex.quote(output)}", text)
    for pattern, replacement in _FLAGS:
        text = re.sub(pattern, replacement, text)
    return text


def without_run_file(text: str) -> str:
    """For a Run that was given its keys as arguments."""
    for pattern, replacement in _RUN_FILE_TERMS:
        text = re.sub(pattern, replacement, text)
    return text
