"""The versions of the code that made a run's outputs. A receipt's `code_hash` is the key of one.

code.json                   the version that consumers must have, and the older ones whose outputs were kept
code/<key>/version.json     its recipe and its code, as the publish found them
code/<key>/<hash>.json      more of it, such as files that a handler has read. Written before the commit
"""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from shardfleet.output.records import Records
from shardfleet.spec.code import Code
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.parallel import ordered_map

_CHOICE = f"{PRIVATE}/code.json"
_FOLDER = f"{PRIVATE}/code"
_FIRST = "version.json"
_FEW_NOTES = 20

Libraries = dict[str, str]  # versions, by name


class CodeChoice(BaseModel):
    current: str
    kept: list[str] = []


class _Published(BaseModel):
    recipe: dict[str, Any]
    code: Code | None  # None if only its hash is known
    host: str


class _Note(BaseModel):
    code: Code
    libraries: dict[str, Libraries] = {}  # by host


@dataclass
class CodeVersion:
    key: str
    recipe: dict[str, Any]
    host: str  # that published it
    modules: set[str] | None  # those that the publish found. None if only the code's hash is known
    code: Code  # with the notes
    libraries: dict[str, Libraries] = field(default_factory=dict)  # by host
    notes: set[str] = field(default_factory=set)  # that have been read
    disagreements: set[str] = field(default_factory=set)

    @property
    def clashes(self) -> list[str]:
        """What one handler process saw in one state, and another in another."""
        return sorted(self.disagreements - self.code.written)

    def add(self, code: Code) -> None:
        self.disagreements.update(self.code.add(code))


class CodeVersions:
    def __init__(self, records: Records) -> None:
        self._records = records

    def choice(self) -> CodeChoice | None:
        """None for an output of format 1 or 2."""
        return self._records.latest(_CHOICE, CodeChoice)

    def choose(self, choice: CodeChoice) -> None:
        if choice != self.choice():
            self._records.rewrite(_CHOICE, choice.model_dump_json().encode())

    def keys(self) -> list[str]:
        names = (entry.name.split("/") for entry in self._records.store.list(_FOLDER))
        return [name[-2] for name in names if name[-1] == _FIRST]

    def create(self, key: str, recipe: dict[str, Any], code: Code | None, host: str) -> None:
        content = _Published(recipe=recipe, code=code, host=host).model_dump_json()
        self._records.store.create(f"{_FOLDER}/{key}/{_FIRST}", content.encode())

    def read(self, key: str) -> CodeVersion | None:
        published = self._records.load(f"{_FOLDER}/{key}/{_FIRST}", _Published) if key.isalnum() else None
        if published is None:
            return None
        modules = None if published.code is None else set(published.code.modules)
        version = CodeVersion(key, published.recipe, published.host, modules, published.code or Code())
        self.refresh(version)
        return version

    def refresh(self, version: CodeVersion) -> None:
        """Take in the notes that have been written since it was read."""
        listed = (entry.name for entry in self._records.store.list(f"{_FOLDER}/{version.key}"))
        names = [name for name in listed if name not in version.notes and not name.endswith(_FIRST)]
        threads = 16 if self._records.store.remote else 1
        for note in ordered_map(lambda name: self._records.load(name, _Note), names, threads):
            if note:
                version.add(note.code)
                version.libraries |= note.libraries
        version.notes.update(names)

    def note(self, key: str, code: Code, libraries: dict[str, Libraries]) -> str:
        """Returns the note's name."""
        content = _Note(code=code, libraries=libraries).model_dump_json().encode()
        name = f"{_FOLDER}/{key}/{hashlib.sha256(content).hexdigest()[:16]}.json"
        self._records.store.write(name, content)
        return name

    def merge_notes(self, version: CodeVersion) -> None:
        """A handler that reads another file for each shard leaves a note for each."""
        if len(version.notes) > _FEW_NOTES:
            merged = self.note(version.key, version.code, version.libraries)
            self._records.store.delete(version.notes - {merged})
