"""Holding a consumer's handler processes to the published code, so that an edit in mid-run mixes nothing."""

import threading
from dataclasses import dataclass, field
from functools import cached_property

from shardfleet.output.code_versions import CodeVersion, CodeVersions
from shardfleet.output.records import Records
from shardfleet.planning.code_check import require_published_code
from shardfleet.spec.code import Code, changed_definitions, changed_files
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.usercode.old_hashes import old_hashes
from shardfleet.usercode.project import Project, libraries, places_of

_MOST_REFRESHES = 20  # for each process. A later clash with another's notes is found when the run ends


@dataclass
class _Process:
    code: Code = field(default_factory=Code)  # all that it has used
    unnoted: Code = field(default_factory=Code)
    clashes: set[str] = field(default_factory=set)  # with itself, or with its version
    version: CodeVersion | None = None  # that it has been found to have
    notes: int = 0


class CodeGate:
    """Processes are known by their numbers. Any thread may call it."""

    def __init__(self, run: Run, records: Records) -> None:
        self._run = run
        self._versions = CodeVersions(records)
        self._project = Project(places_of(run))
        self._processes: dict[int, _Process] = {}
        self._hearing = threading.Lock()  # never held during I/O
        self._checking = threading.RLock()

    def hear(self, number: int, code: Code) -> None:
        with self._hearing:
            if number not in self._processes:
                self._processes = {one: self._processes[one] for one in sorted(self._processes)[-3:]}
            process = self._processes.setdefault(number, _Process())
            process.clashes.update(process.code.add(code))
            process.unnoted.add(code)

    def version_for(self, number: int) -> str | None:
        """The key of the published code, or None if the process has other code and a new one would not.

        Raises UsageError if the code on this host is not the published code.
        """
        with self._checking:
            choice = self._versions.choice()
            if choice is None:  # format 1 or 2, which holds consumers to no code
                return self._old_hash
            process = self._processes.get(number)
            if process is None:
                return None
            if process.version is None or process.version.key != choice.current:
                version = require_published_code(
                    self._run, self._project, self._versions, process.code.written
                )
                if version is None:
                    raise UsageError("The record of the published code has gone.", "Publish the run again.")
                if not self._has_todays_code(process):
                    return None
                with self._hearing:
                    process.version = version
                    process.unnoted = Code()
                    process.unnoted.add(process.code)
                process.notes = 0
                return choice.current if self.is_sound(number) else None
            return None if process.clashes - process.code.written else choice.current

    @cached_property
    def _old_hash(self) -> str:
        return next(iter(old_hashes(self._project, self._run.command)), "")

    def _has_todays_code(self, process: _Process) -> bool:
        with self._hearing:
            used = Code()
            used.add(process.code)
        if any(changed_definitions(used, Code(self._project.modules()))):
            return False
        return not any(changed_files(used, self._project.state_of, host=""))

    def is_sound(self, number: int) -> bool:
        """Store what the process has used since it was last asked, and say whether its results may be kept."""
        with self._checking:
            process = self._processes.get(number)
            if process is None or process.version is None:
                return process is not None and self._versions.choice() is None
            self._note(process, process.version)
            changed = process.clashes | self._changed_scripts(process.version)
            process.clashes = changed - process.version.code.written
            return not process.clashes

    def _note(self, process: _Process, version: CodeVersion) -> None:
        with self._hearing:
            used, process.unnoted = process.unnoted, Code()
        if not used and process.notes:
            return
        try:
            if process.notes < _MOST_REFRESHES:
                self._versions.refresh(version)
            known = version.code
            news = Code(
                {name: hashes for name, hashes in used.modules.items() if name not in known.modules},
                {name: state for name, state in used.files.items() if name not in known.files},
                used.written - known.written,
            )
            host = self._project.places.host
            here = {} if host in version.libraries else {host: libraries()}
            if news or here:
                version.notes.add(self._versions.note(version.key, news, here))
        except BaseException:
            with self._hearing:
                process.unnoted.add(used)
            raise
        version.libraries |= here
        process.clashes.update(version.code.add(used))
        process.notes += 1

    def _changed_scripts(self, version: CodeVersion) -> set[str]:
        """A command reads its files anew for each shard, and no hook sees that."""
        if not self._run.command:
            return set()
        named = set(map(self._project.name_of, self._project.named_paths))
        files = {
            name: one for name, one in version.code.files.items() if name in named or name.endswith(".py")
        }
        return set(changed_files(Code(files=files), self._project.state_of, host=""))
