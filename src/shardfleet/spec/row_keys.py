"""The tables of a run file that say how rows are read, fetched and batched."""

import codecs
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from shardfleet.spec.key_table import Duration, KeyTable, Size, Tolerance, Whole, written_as
from shardfleet.spec.shard import MAX_COUNT_NAME_LENGTH, MAX_COUNT_NAMES

Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "lines", "tar", "files"]
ALWAYS_COUNTED = ("rows_in", "rows_out", "rows_failed")
MEDIA = ("image", "audio")
ORIGIN_COLUMNS = ("_file", "_row")  # which `keep` may name, though no input has them
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def _listed(value: object) -> object:
    """A flag gives `a,b`."""
    return [name for name in value.split(",") if name] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_listed), written_as("array", "string")]


class RowKeys(KeyTable):
    batch_size: Whole = Field(default=32, ge=1, le=1_000_000)
    workers: Whole | None = Field(default=None, ge=1, le=1024)
    pool: Literal["threads", "processes"] = "threads"
    batch_as: Literal["list", "arrow"] = "list"
    columns: Names | None = Field(default=None, min_length=1)
    keep: Names | None = None
    types: dict[str, str] = Field(default_factory=dict)
    count: Names = Field(default_factory=list, max_length=MAX_COUNT_NAMES - len(ALWAYS_COUNTED))
    retries: Whole = Field(default=0, ge=0, le=100)
    timeout: Duration | None = Field(default=None, gt=0)
    max_failed_rows: Tolerance = 0
    per_shard: Whole | None = Field(default=None, ge=1, le=10**12)
    checkpoint_every: Duration = 60.0
    format: Format | None = None
    reuse: bool = True

    @field_validator("count")
    @classmethod
    def _can_be_counted(cls, names: list[str]) -> list[str]:
        for name in names:
            if name in ALWAYS_COUNTED or len(name) > MAX_COUNT_NAME_LENGTH:
                raise ValueError(f"{name!r:.80} is counted already, or is too long for a count's name")
        return names

    @property
    def media(self) -> dict[str, str]:
        """The columns that `types` makes images or audio, each with that word."""
        words = {name: text.strip().lower() for name, text in self.types.items()}
        return {name: word for name, word in words.items() if word in MEDIA}

    @cached_property
    def _named_to_keep(self) -> frozenset[str] | None:
        names = self.columns if self.keep is None else self.keep
        return None if names is None else frozenset(names)

    def keeps(self, name: str, *, is_bytes_or_path: bool = False) -> bool:
        """Whether an input column is copied to the output."""
        if self.keep is None and is_bytes_or_path:
            return False
        return self._named_to_keep is None or name in self._named_to_keep

    @property
    def failures_allowed_in_a_shard(self) -> float:
        """A share is judged over the whole run, so it sets no limit on one shard unless it is 0%."""
        most = self.max_failed_rows
        if isinstance(most, int):
            return most
        return math.inf if float(most[:-1]) else 0

    @property
    def recipe(self) -> dict[str, Any]:
        return self.model_dump(
            include={"columns", "keep", "types", "per_shard", "format"}, exclude_defaults=True
        )


class TableKeys(KeyTable):
    """`[table]`: how to read a manifest, or the table of a row handler."""

    file: str | None = Field(default=None, min_length=1)
    id: str | None = Field(default=None, min_length=1)
    names: Names | None = Field(default=None, min_length=1)
    delimiter: str | None = None
    quoted: bool | None = None
    encoding: str | None = None

    @field_validator("file", "id")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template and not columns_in(template):
            raise ValueError(f'it names no column; write the column in braces, as in "{{{template[:40]}}}"')
        return template

    @field_validator("names")
    @classmethod
    def _all_differ(cls, names: list[str] | None) -> list[str] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("a name is there twice")
        return names

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError('it should be one character, such as "|" or "\\t"')
        return delimiter

    @field_validator("encoding", mode="before")
    @classmethod
    def _can_be_read_from_any_line(cls, encoding: object) -> str | None:
        if encoding is None:
            return None
        try:
            "".encode(str(encoding))  # which refuses codecs that are not for text
            name = codecs.lookup(str(encoding)).name
        except (LookupError, ValueError):
            raise ValueError(f'{encoding!r:.40} is not known; write such as "utf-8" or "cp1251"') from None
        if name.startswith(("iso2022", "utf-7", "hz")):
            raise ValueError(f"{name} cannot be read from the middle of a file; save the file as UTF-8")
        return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)


class FetchKeys(KeyTable):
    """`[fetch]`: the downloads of URLs."""

    parallel: Whole = Field(default=16, ge=1, le=1024)
    per_host: Whole = Field(default=8, ge=1, le=1024)
    timeout: Duration = Field(default=30.0, gt=0, lt=math.inf)
    retries: Whole = Field(default=3, ge=0, le=100)
    max_size: Size = Field(default=10 * 1024**3, ge=1)


class Survey(BaseModel):
    """What the first publish of a row handler's run learned of its inputs. It then stays as it is."""

    per_shard: int
    row_bytes: float = 1  # on average
    whole_below: int = 0  # bytes; with files enough to go round, such a one is not read in order to cut it
    hive_numbers: list[str] | None = None  # Hive keys that are numbers; None if folders give no columns


def columns_in(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def fill_from(template: str, row: Mapping[str, Any]) -> str:
    """Fill a template from a row. Raises ValueError if the row has no value for one of its columns."""

    def value_of(match: re.Match[str]) -> str:
        value = row.get(match[1])
        if value is None or value == "":
            raise ValueError(f"its `{match[1]}` is empty")
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError(f"its `{match[1]}` is {value!r:.80}")
        return str(value)

    return _PLACEHOLDER.sub(value_of, template)
