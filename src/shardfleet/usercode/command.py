"""Programs that a run file names. They run with no shell, so names and params stay text."""

import contextvars
import difflib
import errno
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from shardfleet.host.processes import ending_of
from shardfleet.spec.errors import Cause, PermanentError, UsageError
from shardfleet.spec.shard import Shard
from shardfleet.text.display import one_line
from shardfleet.usercode.placeholders import BUILT_IN, command_for, fill, placeholders
from shardfleet.usercode.printing import PRINTING_FOR

_OPERATOR = re.compile(r"[12&]?>>?|<|\|\|?|&&")
_REDIRECTION = re.compile(r"(?:^|\0)[1&]?>>?\0?\{output\}")
_RUN_A_SHELL = frozenset({"sh", "bash", "dash", "zsh", "ssh", "parallel"})  # on the words that they are given
_NO_SHELL = (
    'A command runs with no shell. To keep what it prints, set writes = "stdout". To pipe, start one: '
    """["sh", "-c", 'sort "$0" > "$1"', "{input}", "{output}"]."""
)


class CommandError(Exception):
    def __init__(self, words: Sequence[str], code: int) -> None:
        hint = f"\n{_NO_SHELL}" if any(map(_OPERATOR.fullmatch, words)) else ""
        super().__init__(f"{words[0]} {ending_of(code)}: {shlex.join(words)[:2000]}{hint}")
        self.kind: Cause = "terminated" if code in (-signal.SIGTERM, 128 + signal.SIGTERM) else "exception"


def check_words(
    key: str, words: Sequence[str], arguments: Mapping[str, Any], built_in: Collection[str], base_dir: str
) -> None:
    """Refuse a misspelt placeholder, or a program that is not there."""
    used = placeholders(words)
    known = {*built_in, *arguments}
    for name in sorted(used - known):
        # Other braces are left alone, for awk and the like, and for manifest columns.
        for nearest in difflib.get_close_matches(name, known - used, n=1, cutoff=0.8):
            has_the_same_letters = sorted(name) == sorted(nearest)
            if has_the_same_letters or nearest in ("output", *arguments):
                raise UsageError(
                    f"`{key}` has the unknown placeholder {{{name}}}.", f"Did you mean {{{nearest}}}?"
                )
    program = fill(words[0], arguments)
    if shutil.which(os.path.join(base_dir, program) if os.sep in program else program) is None:
        raise UsageError(
            f"The program `{program}` was not found, or is not executable.",
            f'Install it or correct `{key}`, which has one argument per item: ["gzip", "-k", ...].',
        )


class Command:
    def __init__(
        self,
        words: Sequence[str],
        arguments: Mapping[str, Any],
        base_dir: str,
        optional: Collection[str],
        writes: str = "file",
    ) -> None:
        self.words = words
        self._arguments = arguments
        self._base_dir = base_dir
        self._prints = writes == "stdout"
        check_words("command", words, arguments, BUILT_IN, base_dir)
        if _REDIRECTION.search("\0".join(words)) and _RUN_A_SHELL.isdisjoint(map(os.path.basename, words)):
            raise UsageError(f"`command` would pass `>` to {one_line(words[0])} as an argument.", _NO_SHELL)
        if self._prints and "output" in placeholders(words):
            raise UsageError('`command` has {output}, and writes = "stdout".', "Keep one.")
        if not self._prints and "output" not in placeholders(words):
            raise UsageError(
                "`command` never mentions {output}.",
                f'Pass {{output}} as the {writes} to write. If it prints its result, set writes = "stdout".',
            )
        if unused := sorted(arguments.keys() - placeholders(words) - set(optional)):
            raise UsageError(
                f"`{unused[0]}` is in [params] or [tuning], and `command` never uses it.",
                f"Add {{{unused[0]}}}, or remove it.",
            )

    def __call__(self, shard: Shard) -> None:
        words = command_for(self.words, self._arguments, shard)
        # Beside other calls, what it prints has to pass through us to be known as this shard's.
        is_relayed = PRINTING_FOR.get() is not None
        if self._prints:
            with open(shard.output, "wb") as output:
                process = self._start(words, output, subprocess.PIPE if is_relayed else None)
        elif is_relayed:
            process = self._start(words, subprocess.PIPE, subprocess.STDOUT)
        else:
            process = self._start(words, None, None)
        printed = process.stderr or process.stdout
        relay = threading.Thread(target=contextvars.copy_context().run, args=[_relay, printed], daemon=True)
        if is_relayed:
            relay.start()
        _report_growth(process, shard)
        if is_relayed:
            relay.join(1)  # a child that it left behind may keep the pipe open
        if process.returncode:
            raise CommandError(words, process.returncode)

    def _start(
        self, words: Sequence[str], out: IO[bytes] | int | None, err: int | None
    ) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, cwd=self._base_dir
            )
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            raise PermanentError(
                f"The command's {len(words):,} arguments are more than Linux takes. "
                "Loop over shard.inputs in a Python `handler`, or lower `files_per_shard`."
            ) from None


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _report_growth(process: "subprocess.Popen[bytes]", shard: Shard) -> None:
    """Wait for the process. An output that grows counts as progress."""
    largest = 0
    pause = 0.2
    while not _ends_within(process, pause):
        began = time.monotonic()
        size = size_of(shard.output)
        if size > largest:
            largest = size
            shard.progress(size)
        pause = max(0.2, 20 * (time.monotonic() - began))  # a folder may hold many files


def size_of(output: Path) -> int:
    """The size of a file or a folder, which may be changing."""
    paths = [output, *(Path(folder, name) for folder, _, names in os.walk(output) for name in names)]
    size = 0
    for path in paths:
        with suppress(OSError):
            if path.is_file():
                size += path.stat().st_size
    return size


def _relay(stream: IO[bytes]) -> None:
    with io.TextIOWrapper(stream, errors="replace", newline="") as text:  # a progress bar keeps its returns
        while line := text.readline(65536):
            sys.stdout.write(line)
