"""What a handler is made of, by content, and how two such descriptions differ. The handler process imports this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class FileState(NamedTuple):
    """A file's content, or the names in a folder."""

    hash: str
    stamp: str  # while this stays the same, so does the hash
    host: str = ""  # where it was seen


@dataclass
class Code:
    """Files are named from the handler's folder, and a folder's name ends in a slash."""

    # By module, the hash of each function or class that can be reached. "" stands for the module's other statements.
    modules: dict[str, dict[str, str]] = field(default_factory=dict)
    files: dict[str, FileState] = field(default_factory=dict)  # that it reads, or that the run file names
    written: set[str] = field(default_factory=set)  # files and folders of its own making, which are no code

    def __bool__(self) -> bool:
        return bool(self.modules or self.files or self.written)

    def add(self, other: "Code") -> list[str]:
        """Take in what else the handler has used. Returns the names that the two disagree on."""
        self.written |= other.written
        clashes = [*changed_definitions(self, other)]
        for name, state in other.files.items():
            known = self.files.setdefault(name, state)
            if known.hash != state.hash and name not in self.written:
                clashes.append(name)
        self.modules = other.modules | self.modules
        return clashes


def changed_definitions(old: Code, new: Code) -> Iterator[str]:
    """Name what differs in the modules that both have, as `helpers.py:clean` or `helpers.py`."""
    for module in sorted(old.modules.keys() & new.modules.keys()):
        before, after = old.modules[module], new.modules[module]
        edited = [name for name in sorted(before.keys() & after.keys()) if before[name] != after[name]]
        # An edit explains why other definitions have come into reach, or gone out of it.
        for name in edited or sorted(before.keys() ^ after.keys()):
            yield f"{module}:{name}" if name else module


def changed_files(
    code: Code, state_now: Callable[[str, FileState], FileState | None], host: str
) -> Iterator[str]:
    """Name the files whose content differs now. Another host may lack a file that it has no use for."""
    for name, state in sorted(code.files.items()):
        if name in code.written:
            continue
        now = state_now(name, state)
        if now is None:
            if state.host == host and not name.startswith("/"):
                yield name
        elif now.hash != state.hash:
            yield name
