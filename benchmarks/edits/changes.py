"""The input, and each edit with the fewest calls that it needs."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.edits.calls import FRAGILE

Record = dict[str, Any]
ROWS = 1000
FILES = 4


def _record(number: int) -> Record:
    kind = FRAGILE if number % 37 == 36 else "plain"  # 27 of the first 1,000
    return {"id": number, "text": f"{kind} text {number}", "note": f"note {number}"}


def _files(folder: Path) -> list[Path]:
    return sorted((folder / "in").iterdir())


def _lines(records: Sequence[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def read_input(folder: Path) -> list[Record]:
    records = []
    for file in _files(folder):
        records += [json.loads(line) for line in file.read_text().splitlines()]
    return records


def _write_input(folder: Path, records: Sequence[Record]) -> None:
    size = len(records) // FILES
    for number in range(FILES):
        start = number * size
        (folder / f"in/part-{number}.jsonl").write_text(_lines(records[start : start + size]))


def make_input(folder: Path) -> None:
    (folder / "in").mkdir()
    _write_input(folder, [_record(number) for number in range(ROWS)])


def replace_once(file: Path, old: str, new: str) -> None:
    source = file.read_text()
    if source.count(old) != 1:
        raise ValueError(f"{file} should hold `{old}` once.")
    file.write_text(source.replace(old, new))


def _nothing(folder: Path) -> None:
    pass


def _touch(folder: Path) -> None:
    for file in [*_files(folder), *folder.glob("*.py")]:
        file.touch()


def _add_comment(folder: Path) -> None:
    replace_once(folder / "job.py", "    note_call(text)", "    # A comment.\n    note_call(text)")


def _edit_unreachable(folder: Path) -> None:
    replace_once(folder / "job.py", "never called", "still never called")


def _edit_handler(folder: Path) -> None:
    replace_once(folder / "job.py", 'f"answer: ', 'f"new answer: ')


def _edit_imported(folder: Path) -> None:
    replace_once(folder / "wording.py", "text.upper()", "text.capitalize()")


def _edit_texts(folder: Path) -> None:
    records = read_input(folder)
    for record in records[::100]:
        record["text"] += ", edited"
    _write_input(folder, records)


def _append(folder: Path) -> None:
    records = [_record(number) for number in range(ROWS, ROWS + 10)]
    with _files(folder)[-1].open("a") as file:
        file.write(_lines(records))


def _edit_notes(folder: Path) -> None:
    records = read_input(folder)
    for record in records:
        record["note"] += ", edited"
    _write_input(folder, records)


def _shuffle(folder: Path) -> None:
    records = read_input(folder)
    random.Random(0).shuffle(records)
    _write_input(folder, records)


def _compact(folder: Path) -> None:
    records = read_input(folder)
    for file in _files(folder):
        file.unlink()
    (folder / "in/all.jsonl").write_text(_lines(records))


def _delete_file(folder: Path) -> None:
    _files(folder)[1].unlink()


@dataclass(frozen=True)
class Step:
    """An edit and the run after it."""

    name: str
    ideal: int
    edit: Callable[[Path], None] = _nothing
    # What the model does after the edit.
    prefix: str = "answer: "
    emphasise: Callable[[str], str] = str.upper
    # How the job is run.
    outage: bool = False
    retry: bool = False
    head: int | None = None

    @property
    def is_partial(self) -> bool:
        return self.outage or self.head is not None

    def answer(self, text: str) -> str:
        return self.prefix + self.emphasise(text)


FIRST_RUN = Step("First run", ROWS)
EDITS = (
    Step("Change nothing", 0),
    Step("Touch all files", 0, _touch),
    Step("Add a comment to the handler", 0, _add_comment),
    Step("Edit a function that the handler cannot reach", 0, _edit_unreachable),
    Step("Edit the handler", ROWS, _edit_handler, prefix="new answer: "),
    Step("Edit the imported function", ROWS, _edit_imported, emphasise=str.capitalize),
    Step("Edit 10 texts, across all files", 10, _edit_texts),
    Step("Append 10 rows", 10, _append),
    Step("Change `note` in all rows", 0, _edit_notes),
    Step("Shuffle rows between files", 0, _shuffle),
    Step("Compact four files into one", 0, _compact),
    Step("Delete a file", 0, _delete_file),
)
# Each pair starts from a project that has never run.
PAIRS = (
    (Step("Run while 27 rows fail", ROWS, outage=True), Step("Retry without the cause", 27, retry=True)),
    (Step("Trial of 20 rows", 20, head=20), Step("Full run after the trial", ROWS - 20)),
)
