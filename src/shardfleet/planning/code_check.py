"""Today's code against the versions that made a run's outputs, and against the one that was published."""

import json
import time
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import xxhash

from shardfleet.output.code_versions import CodeChoice, CodeVersion, CodeVersions
from shardfleet.output.records import Records, RunRecord
from shardfleet.planning import recipe
from shardfleet.planning.staleness import CodeState
from shardfleet.spec.code import Code, changed_definitions, changed_files
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.text.display import some_of
from shardfleet.usercode.old_hashes import old_hashes
from shardfleet.usercode.project import Project, libraries, places_of

_WAIT_FOR_NOTES = 1.0


class Differences(NamedTuple):
    recipe: dict[str, str]  # a line for each key
    code: list[str]  # the files and functions

    def __bool__(self) -> bool:
        return bool(self.recipe or self.code)


def changed_code(version: CodeVersion, today: Code, project: Project) -> list[str]:
    """Name each file and function that differs. Hosts differ in what they have outside the project."""
    host = project.places.host
    old = version.code
    names = [*version.clashes, *changed_definitions(old, today), *changed_files(old, project.state_of, host)]
    is_same_host = version.host == host
    if is_same_host and not names:
        names += sorted(today.modules.keys() ^ (version.modules or set()))
    own_folders = tuple(name for name in old.written if name.endswith("/"))
    for name in sorted(today.files.keys() - old.files.keys() - old.written):
        if (is_same_host or not name.startswith("/")) and not name.startswith(own_folders):
            names.append(name)
    return list(dict.fromkeys(names))


class CodeCheck:
    """Versions are known by their keys. `record` is the run's, if it has one."""

    def __init__(self, run: Run, records: Records, record: RunRecord | None) -> None:
        self._run = run
        self._record = record
        self._stored = CodeVersions(records)
        self._project = Project(places_of(run))
        self._versions: dict[str, CodeVersion | None] = {}
        self._differences: dict[str, Differences] = {}
        self.choice = self._stored.choice()
        self._published = self._version(self.choice.current) if self.choice else None
        self._today = self._project.today(self._published.code.files if self._published else {})
        self._recipe = recipe.stored_recipe(run)

    def _version(self, key: str) -> CodeVersion | None:
        if key not in self._versions:
            self._versions[key] = self._stored.read(key)
        return self._versions[key]

    def differences(self, key: str) -> Differences:
        if key not in self._differences:
            self._differences[key] = self._compare(key)
        return self._differences[key]

    def _compare(self, key: str) -> Differences:
        version = self._version(key)
        stored = version or self._record
        in_the_recipe = recipe.differences(stored.recipe, self._run) if stored else {}
        if version and version.modules is not None:
            return Differences(in_the_recipe, changed_code(version, self._today, self._project))
        if self._is_hash_of_todays_code(key):
            return Differences(in_the_recipe, [])
        return Differences(in_the_recipe, [*self._today.modules] or [*self._today.files] or ["the command"])

    def _is_hash_of_todays_code(self, key: str) -> bool:
        """For formats 1 and 2, and for receipts that have outlived the run's records."""
        is_installed_handler = not self._old_hashes  # and a library's version is no change
        return is_installed_handler or key in (*self._old_hashes, self._key_of_content)

    @cached_property
    def _old_hashes(self) -> list[str]:
        return old_hashes(self._project, self._run.command)

    @cached_property
    def _key_of_content(self) -> str:
        files = {name: state.hash for name, state in self._today.files.items()}
        content = json.dumps([self._recipe, self._today.modules, files], sort_keys=True)
        return xxhash.xxh3_64_hexdigest(content.encode())

    @cached_property
    def is_published(self) -> bool:
        """Whether today's is the version that consumers are held to."""
        if self.choice is None:
            return self._record is not None and not recipe.differences(self._record.recipe, self._run)
        return self._published is not None and not self.differences(self.choice.current)

    @property
    def kept(self) -> list[str]:
        """That choice lasts until the next change."""
        return self.choice.kept if self.choice and self.is_published else []

    def state_of(self, keys: Iterable[str]) -> CodeState:
        return max(map(self._state_of, keys), key=lambda state: state.value, default=CodeState.SAME)

    def _state_of(self, key: str) -> CodeState:
        found = self.differences(key)
        if found.recipe:
            return CodeState.OTHER_RECIPE
        if not found.code:
            return CodeState.SAME
        return CodeState.KEPT if key in self.kept else CodeState.OTHER_CODE

    def changed_libraries(self) -> list[str]:
        """Since the published version ran on this host."""
        before = self._published.libraries.get(self._project.places.host, {}) if self._published else {}
        now = libraries() if before else {}
        both = sorted(before.keys() & now.keys())
        return [f"{name} {before[name]} to {now[name]}" for name in both if before[name] != now[name]]

    def upgrade(self) -> None:
        """Give a version to each hash that has been asked about and has none, before the run's recipe changes."""
        stored_recipe = self._record.recipe if self._record else self._recipe
        for key, found in self._differences.items():
            if self._version(key) is None and key.isalnum():
                code = None if found.code else self._today
                self._stored.create(key, stored_recipe, code, self._project.places.host)

    def publish(self, kept: Collection[str]) -> None:
        """Make today's the version that consumers must have. The outputs of those in `kept` are to stay."""
        key = self._key_for_today()
        code = Code(self._today.modules, self._today.files)
        if self._run.command and self._published:  # no hook sees what a command writes
            code.written = self._published.code.written
        self._stored.create(key, self._recipe, code, self._project.places.host)
        if set(kept) - set(self.kept):
            self._stored.note(key, self._files_read_by(kept), {})  # so that their next edit is noticed too
        self._stored.choose(CodeChoice(current=key, kept=sorted(kept)))

    def _files_read_by(self, keys: Iterable[str]) -> Code:
        code = Code()
        for version in filter(None, map(self._version, keys)):
            for name in version.code.files.keys() - version.code.written:
                if state := self._project.state_of(name):
                    code.files[name] = state
        return code

    def _key_for_today(self) -> str:
        if self.choice and self.is_published:
            return self.choice.current
        known = self._stored.keys()
        for key in known:
            if not self.differences(key):
                return key
        key = self._key_of_content
        if self.choice is None and self._record and self.is_published and self._old_hashes:
            key = self._old_hashes[0]  # which its checkpoints have
        while key in known:  # which differs in a file that its handler has read
            key = xxhash.xxh3_64_hexdigest(key.encode())
        return key


def require_published_code(
    run: Run, project: Project, versions: CodeVersions, written: Collection[str] = ()
) -> CodeVersion | None:
    """Raise UsageError unless this host has the published code. Returns its version, if the run has one.

    A file that this host lacks is no fault. `written` names files that the handler has written here.
    """
    choice = versions.choice()
    version = versions.read(choice.current) if choice else None
    if version is None:
        return None
    recipe.require_same_recipe(run, version.recipe)
    version.code.written.update(written)
    changed = list(changed_definitions(version.code, Code(project.modules())))
    if not changed and _edited_files(version, project):
        time.sleep(_WAIT_FOR_NOTES)  # another consumer may be about to say that its handler writes them
        versions.refresh(version)
        changed = _edited_files(version, project)
    if changed:
        raise UsageError(
            f"The code here is not the code that was published: {some_of(changed)} differs. "
            "So this host takes no shard, and the outputs do not mix two versions.",
            "Undo the edit, or copy the published code here. A param that names a file which the handler writes "
            "belongs in [tuning]. To go on with the code as it is now, give `run` or `publish` again.",
        )
    return version


def _edited_files(version: CodeVersion, project: Project) -> list[str]:
    changed = changed_files(version.code, project.state_of, host="")
    return [name for name in changed if not name.endswith("/")]
