"""The `[table]` lines that a manifest lacks, guessed from its first rows. They are shown, never used."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardfleet.spec.row_keys import TableKeys, columns_in
from shardfleet.tables import dialect
from shardfleet.tables.records import BadLine, Dialect, is_blank
from shardfleet.text import locations
from shardfleet.text.display import one_line, some_of
from shardfleet.text.files import clean_name, clean_value

_FILE_COLUMN = re.compile("path|file", re.IGNORECASE)
_IF_HEADLESS = "If the file has no header, name its columns instead"


def lacking_columns(line: int, rows: Sequence[Mapping[str, Any]], keys: TableKeys) -> BadLine:
    """For rows that have no `input` or `id`, or lack a column that `keys` name."""
    columns = {clean_name(name) for name in rows[0]}
    wrong = {
        key: name
        for key, template in (("id", keys.id), ("file", keys.file))
        for name in columns_in(template or "")
        if clean_name(name) not in columns
    }
    guess = _file_and_id(rows)
    if wrong:
        cause = " and ".join(f"`table.{key}` names `{one_line(name)}`" for key, name in wrong.items())
        guess = {key: guess.get(key) or _placeholder(_id_column(rows)) for key in wrong}
    else:
        cause = "no column is called `input` or `id`"
    found = some_of([name[:40] for name in rows[0]], 30) or "none"
    fix = f"Say in the run file which column is a row's file or its id, for example:\n{_toml(guess)}"
    return BadLine(line, f"{cause}; the columns are {found}.", fix)


def lacking_header(head: Sequence[str], keys: TableKeys, usual: str) -> BadLine | None:
    """For lines in which no header was found, if they have columns."""
    head, stated = dialect.stated_delimiter(head, keys)
    delimiter = stated or dialect.likely_delimiter(head, keys, usual)
    if not stated and all(delimiter not in line for line in head):
        delimiter = " "  # as Kaldi writes
    records = dialect.sample(head, Dialect(delimiter, keys.quoted, tidy=True))
    width, _ = dialect.commonest_width(records)
    whole = [record for record in records if len(record.cells) == width]
    whole = [record for record in whole if not is_blank(record.cells[1:])] or whole
    if not whole:
        return None
    rows = [[clean_value(cell) for cell in record.cells] for record in whole]
    first, *rest = rows
    names = _names_for(first, keys)
    guess = {} if keys.file or keys.id else _file_and_id([dict(zip(names, row, strict=True)) for row in rows])
    top = records[0].cells
    if "file" in guess and len(top) == 1 and width > 1 and top[0].startswith("/"):
        guess["file"] = posixpath.join(top[0].strip(), guess["file"])  # fairseq's first line is the root
    told = {} if stated or delimiter == "," or width == 1 else {"delimiter": delimiter}
    lines = {"names": names} | told | {key: value for key, value in guess.items() if value != "{id}"}
    has_no_file = not keys.file and "file" not in guess
    hint = '\n# If each row stands for a file, say where: file = "wavs/{id}.wav"' if has_no_file else ""
    if _is_data(first, rest) or not {"id", "input"}.isdisjoint(map(clean_name, first)):
        return BadLine(
            whole[0].end,
            f"the file seems to have no header; this line has {some_of([cell[:40] for cell in first], 12)}.",
            f"Name its columns in the run file, for example:\n{_toml(lines)}{hint}",
        )
    named = [{name: cell for name, cell in zip(first, row, strict=True) if name} for row in rest or [first]]
    bad = lacking_columns(whole[0].end, named, keys)
    return BadLine(bad.line, bad.cause, f"{bad.fix}\n# {_IF_HEADLESS}: {_pair('names', names)}")


def _is_data(first: Sequence[str], rest: Sequence[Sequence[str]]) -> bool:
    if not rest:
        return any(map(_is_file, first))
    shapes = [(dialect.shape_of(a), dialect.shape_of(b)) for a, b in zip(first, rest[0], strict=True)]
    has_numbers = any("9" in shape and shape == below for shape, below in shapes)
    return has_numbers or dialect.share_a_suffix(first, rest[0]) or any(map(locations.is_web, first))


def _is_file(value: object) -> bool:
    return isinstance(value, str) and (locations.is_web(value) or bool(dialect.FILE_SUFFIX.search(value)))


def _names_for(cells: Sequence[str], keys: TableKeys) -> list[str]:
    file_at = next((at for at, cell in enumerate(cells) if _is_file(cell)), None)
    names = {0: columns_in(keys.id or "{id}")[0]}
    if file_at is not None or keys.file:
        name = columns_in(keys.file or "{path}")[0]
        names = {at: other for at, other in names.items() if other != name} | {file_at or 0: name}
    return [names.get(at, f"column{at + 1}") for at in range(len(cells))]


def _file_and_id(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    file = next((name for name, value in rows[0].items() if _is_file(value)), None)
    file = file or next((name for name in rows[0] if _FILE_COLUMN.search(name)), None)
    if file:
        names = {posixpath.basename(str(row.get(file)).partition("?")[0]) for row in rows}
        if len(names) == len(rows):
            return {"file": _placeholder(file)}
        return {"file": _placeholder(file), "id": _placeholder(_id_column(rows))}
    return {"id": _placeholder(_id_column(rows))}


def _id_column(rows: Sequence[Mapping[str, Any]]) -> str:
    unique = [name for name in rows[0] if len({str(row.get(name)) for row in rows}) == len(rows)]
    return min(unique or rows[0], key=lambda name: not name.lower().endswith("id"), default="name")


def _placeholder(column: str) -> str:
    return f"{{{column}}}"


def _pair(key: str, value: object) -> str:
    # JSON's text and lists are TOML's too.
    return f"{key} = {one_line(json.dumps(value, ensure_ascii=False))}"


def _toml(lines: Mapping[str, object]) -> str:
    return "\n".join(["[table]", *(_pair(key, value) for key, value in lines.items())])
