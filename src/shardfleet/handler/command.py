"""A program as the handler. It runs with no shell, so names and params stay text."""

import difflib
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardfleet.model.errors import UsageError
from shardfleet.model.shard import Shard

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|\{(\w+)\}")
_BUILT_IN = ("input", "inputs", "output", "scratch", "id")
_MAX_SCRIPT_BYTES = 1024 * 1024


class CommandError(Exception):
    pass


class Command:
    def __init__(self, words: Sequence[str], arguments: Mapping[str, Any], base_dir: str) -> None:
        self.words = words
        self._arguments = arguments
        self._base_dir = base_dir
        self._check()

    @property
    def scripts(self) -> list[str]:
        """Small files that the command names: they are its code."""
        paths = (os.path.join(self._base_dir, word) for word in self.words if not os.path.isabs(word))
        return [path for path in paths if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SCRIPT_BYTES]

    def _check(self) -> None:
        used = {match[2] for word in self.words for match in _PLACEHOLDER.finditer(word) if match[2]}
        known = [*_BUILT_IN, *self._arguments]
        for name in sorted(used.difference(known)):
            # Other braces are left alone, for awk and the like, and for manifest columns.
            for nearest in difflib.get_close_matches(name, set(known) - used, n=1, cutoff=0.8):
                if sorted(name) == sorted(nearest) or nearest in ("output", *self._arguments):
                    raise UsageError(
                        f"`command` has the unknown placeholder {{{name}}}.",
                        f"Did you mean {{{nearest}}}?",
                    )
        if "output" not in used:
            raise UsageError("`command` never mentions {output}.", "Pass {output} as the file to write.")
        for name in sorted(self._arguments.keys() - used):
            raise UsageError(
                f"`{name}` is in [params] or [tuning], and `command` never uses it.",
                f"Add {{{name}}}, or remove it.",
            )
        program = self._fill(self.words[0], self._arguments)
        if shutil.which(os.path.join(self._base_dir, program) if os.sep in program else program) is None:
            raise UsageError(
                f"The program `{program}` was not found, or is not executable.",
                'Install it or correct `command`, which has one argument per item: ["gzip", "-k", ...].',
            )

    @staticmethod
    def _fill(word: str, values: Mapping[str, Any], shard: Shard | None = None) -> str:
        def value_of(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped:
                return f"{{{escaped}}}"
            if shard is not None and name in ("input", "output", "scratch", "id"):
                return str(getattr(shard, name))
            if name not in values:
                return match[0]
            return values[name] if isinstance(values[name], str) else json.dumps(values[name])

        return _PLACEHOLDER.sub(value_of, word)

    def __call__(self, shard: Shard) -> None:
        values = {**shard.fields, **self._arguments}
        words: list[str] = []
        for word in self.words:
            words += map(str, shard.inputs) if word == "{inputs}" else [self._fill(word, values, shard)]
        size = 0
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, cwd=self._base_dir) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                with suppress(OSError):
                    if (grown := shard.output.stat().st_size) > size:
                        size = grown
                        shard.progress(size)
        if code := process.returncode:
            ending = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
            raise CommandError(f"{words[0]} {ending}: {shlex.join(words)[:2000]}")
