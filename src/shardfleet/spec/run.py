"""A run: what to do, to which inputs, and where the outputs go."""

import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from typing_extensions import Self

from shardfleet.spec.answer_schema import schema_from
from shardfleet.spec.checks import terms_of
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_keys import FleetKeys
from shardfleet.spec.key_table import Duration, KeyTable, Size, Tolerance, Whole, written_as
from shardfleet.spec.limits import Limits
from shardfleet.spec.llm_keys import LlmKeys, needing_the_extra, require_complete, require_measurable
from shardfleet.spec.pool import PoolName, Requirement
from shardfleet.spec.python_terms import TABLES, without_run_file
from shardfleet.spec.quota_keys import CALLS, TOKENS, Quota, quota_from
from shardfleet.spec.row_keys import FetchKeys, RowKeys, TableKeys
from shardfleet.spec.run_file import explain, read_run_file
from shardfleet.spec.run_values import Location, group_size, handler_name, one_or_more_locations
from shardfleet.spec.shard_spec import MAX_SHARDS, Naming, name_problem
from shardfleet.spec.steps import (
    SOURCE_KEYS,
    Keys,
    StepPlace,
    keys_of_step,
    overridden,
    overridden_in_steps,
    require_step,
    require_tables,
    sources_in_order,
)
from shardfleet.text import locations

_LLM_CONCURRENCY = 256  # at most; the calls in flight adapt to the server
_PAID_CHECKPOINT_EVERY = 5.0


class RequiresKeys(KeyTable):
    gpus: Whole | None = Field(default=None, ge=0, le=64)
    free_vram: Size | None = None

    @property
    def needs_gpu(self) -> bool:
        return bool(self.gpus or self.free_vram)


class SidecarKeys(KeyTable):
    command: list[str] = Field(min_length=1)
    ready: str = "/"

    @field_validator("command")
    @classmethod
    def _takes_a_port(cls, command: list[str]) -> list[str]:
        if not any("{port}" in word for word in command):
            raise ValueError('it must listen on {port}, as in ["vllm", "serve", "--port", "{port}"]')
        return command

    @field_validator("ready")
    @classmethod
    def _is_a_path(cls, ready: str) -> str:
        if "://" in ready or not re.fullmatch(r"[!-~]*", ready):
            raise ValueError(f'{ready!r:.80} should be a path, such as "/health"')
        return "/" + ready.removeprefix("/")


class Run(KeyTable):
    """The keys of a run file. Relative paths are relative to `base_dir`."""

    handler: Annotated[str, BeforeValidator(handler_name)] | None = None
    command: list[str] | None = Field(default=None, min_length=1)
    llm: LlmKeys | None = None
    each: Literal["shard", "row", "batch"] = "shard"
    input: Annotated[str | list[str], BeforeValidator(one_or_more_locations)] | None = None
    manifest: Location | None = None
    num_shards: Whole | None = Field(default=None, ge=1, le=MAX_SHARDS)
    output: Location
    suffix: str | None = Field(default=None, max_length=64)
    writes: Literal["file", "folder", "stdout"] = "file"
    data_dir: str | None = None
    name: str = Field(default="", max_length=200)

    params: dict[str, Any] = Field(default_factory=dict)
    tuning: dict[str, Any] = Field(default_factory=dict)
    requires: RequiresKeys = RequiresKeys()
    checks: dict[str, tuple[float, float]] = Field(default_factory=dict)
    quota: dict[str, Any] = Field(default_factory=dict)
    rows: RowKeys = RowKeys()
    table: TableKeys = TableKeys()
    fetch: FetchKeys = FetchKeys()
    sidecar: SidecarKeys | None = None
    fleet: FleetKeys | None = None

    pool: PoolName = None
    priority: Whole = Field(default=0, ge=-1000, le=1000)
    dependencies: list[Requirement] | None = Field(default=None, max_length=1000)

    consumers: Whole | None = Field(default=None, ge=1, le=1024)
    concurrency: Whole = Field(default=1, ge=1, le=1024)
    files_per_shard: Annotated[int | Literal["all"], BeforeValidator(group_size)] | None = None
    split: Size | None = Field(default=None, ge=1)
    after: Annotated[list[Location], written_as("array", "string")] = Field(default_factory=list)
    orphans: Literal["keep", "delete"] | None = None
    max_failed: Tolerance | None = None
    max_attempts: Whole = Field(default=3, ge=1, le=100)
    retry_delay: Duration = 5.0
    stale_after: Duration = Field(default=30.0, ge=1)
    stall_timeout: Duration = Field(default=600.0, gt=0)
    shard_timeout: Duration | None = Field(default=None, gt=0)
    load_timeout: Duration | None = Field(default=None, gt=0)
    grace: Duration = 8.0
    oom_patience: Duration = 3 * 3600.0
    outage_patience: Duration = Field(default=3600.0, gt=0)
    max_memory: Size | None = Field(default=None, ge=1)
    backups: bool = True
    recipe_version: Annotated[str | None, written_as("string", "number")] = Field(
        default=None, coerce_numbers_to_str=True
    )

    steps: dict[str, Keys] | None = None
    base_dir: Location = Field(default_factory=os.getcwd)

    def __init__(self, **keys: Any) -> None:
        try:
            self._take(keys)
        except UsageError as error:
            error.reword(without_run_file)
            raise

    def _take(self, keys: Mapping[str, Any]) -> None:
        if keys.get("steps") is not None:
            require_tables(keys["steps"])
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(error, Run) from None
        self.step_runs  # noqa: B018 (so that a step's fault is raised here)
        if self.llm and not self.steps:
            with needing_the_extra():
                self._take_llm(self.llm)

    def _take_llm(self, llm: LlmKeys) -> None:
        require_complete(llm, has_sidecar=self.sidecar is not None)
        require_measurable(llm, self.quota_limits)
        if not self.prompt_columns:
            raise UsageError(
                "`llm.prompt` uses no column, so every row would get the same prompt.",
                "Write a column in double braces, as in {{ text }}.",
            )
        if llm.schema is not None:  # its content then travels with the run, and is part of the recipe
            self.__dict__["llm"] = llm.model_copy(update={"schema": schema_from(llm.schema, self.base_dir)})

    @cached_property
    def prompt_columns(self) -> dict[str, str]:
        """Each column that the model of `[llm]` sees, with the key that names it."""
        if self.llm is None:
            return {}
        from shardfleet.spec.prompt_template import PromptTemplate  # Jinja is optional

        columns = dict.fromkeys(self.llm.images, "llm.images")
        for key, source in (("llm.system", self.llm.system or ""), ("llm.prompt", self.llm.prompt)):
            columns |= dict.fromkeys(PromptTemplate(source, key).columns, key)
        return dict(sorted(columns.items()))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        """For keys from a run file or from flags, so that an error speaks of those."""
        run = cls.__new__(cls)
        run._take(keys)
        return run

    @staticmethod
    def load(path: str | os.PathLike[str], *, step: str | None = None, **overrides: Any) -> "Run":
        """Read a run file, or one `step` of it. `overrides` replace its keys, and add to its tables."""
        file = Path(os.path.abspath(path))
        keys = {"name": file.stem, "base_dir": str(file.parent)} | read_run_file(file)
        try:
            if "steps" in keys:
                run = Run.from_keys(overridden_in_steps(keys, overrides, step))
            else:
                run = run_or_step(overridden(keys, overrides))
            return run if step is None else run.narrowed(step)
        except UsageError as error:
            raise UsageError(f"{path}: {error.cause}", error.fix) from None

    def narrowed(self, step: str) -> "Step":
        if not self.steps:
            raise UsageError("The run has no [steps].", "Leave out --step.")
        require_step(step, self.step_runs)
        return self.step_runs[step]

    @cached_property
    def step_runs(self) -> "dict[str, Step]":
        """The steps by name, each after the one that it reads. Empty for a run that has none."""
        if not self.steps:
            return {}
        top = self.model_dump(exclude_unset=True)
        steps: dict[str, Step] = {}
        for name, source in sources_in_order(self.steps).items():
            try:
                steps[name] = self._step(top, name, steps.get(source or ""), len(steps))
            except UsageError as error:
                fix = re.sub(r"above the first \[table\]( line)?", f"to [steps.{name}]", error.fix)
                fix = re.sub(rf"\[({TABLES})\]", rf"[steps.{name}.\1]", fix)
                raise UsageError(f"In the step `{name}`: {error.cause}", fix) from None
        return steps

    def _step(self, top: Mapping[str, Any], name: str, source: "Step | None", position: int) -> "Step":
        keys = keys_of_step(top, top["steps"][name], is_first=source is None)
        keys.setdefault("name", f"{self.name[:135]}/{name}")
        keys["base_dir"] = self.base_dir
        keys["output"] = f"{self.output_location}/{name}"
        keys["place"] = StepPlace(name=name, position=position)
        if source:
            keys["input"] = source.output
            keys["place"] = StepPlace(
                name=name,
                position=position,
                reads=source.place.name,
                row_steps_before=source.place.row_steps_before + source.by_rows,
            )
        return Step.from_keys(keys)

    @field_validator("handler")
    @classmethod
    def _names_a_callable(cls, handler: str | None) -> str | None:
        if handler is not None and not re.fullmatch(r"[^\0]+:[^\W\d][\w.]*", handler):
            raise ValueError(f'{handler!r} should look like "file.py:name" or "package.module:name"')
        return handler

    @field_validator("output")
    @classmethod
    def _can_be_written(cls, output: str) -> str:
        if locations.is_foreign(output):
            raise ValueError("it must be a folder or an s3:// URL (for R2 or MinIO, set AWS_ENDPOINT_URL)")
        return output

    @field_validator("suffix")
    @classmethod
    def _starts_with_a_dot(cls, suffix: str | None) -> str | None:
        if suffix and ("/" in suffix or "\0" in suffix or suffix.endswith(".")):
            raise ValueError(f'{suffix!r} should look like ".npy"')
        return f".{suffix}" if suffix and suffix[0].isalnum() else suffix

    @field_validator("data_dir")
    @classmethod
    def _stays_inside(cls, given: str | None) -> str | None:
        if not given:
            return given
        folder = given.removeprefix("./").rstrip("/") or given
        if folder == ".":
            return ""
        if flaw := name_problem(folder):
            raise ValueError(f'{given!r:.80} {flaw}; give a folder inside `output`, such as "data"')
        return folder

    @field_validator("after", mode="before")
    @classmethod
    def _one_or_many(cls, after: object) -> object:
        return [after] if isinstance(after, str | os.PathLike) else after

    @field_validator("params", "tuning")
    @classmethod
    def _plain_data(cls, table: dict[str, Any]) -> Any:
        try:
            return json.loads(json.dumps(table, allow_nan=False, default=os.fspath))
        except (TypeError, ValueError):
            raise ValueError(
                "only text, finite numbers, booleans, lists and tables fit; quote a date"
            ) from None

    @field_validator("steps")
    @classmethod
    def _handlers_by_name(cls, steps: dict[str, Keys] | None) -> dict[str, Keys] | None:
        return steps and {
            name: keys | {"handler": handler_name(keys["handler"])} if "handler" in keys else keys
            for name, keys in steps.items()
        }

    @field_validator("quota")
    @classmethod
    def _are_rates_or_caps(cls, quota: dict[str, Any]) -> dict[str, Any]:
        quota_from(quota)
        return quota

    @field_validator("checks")
    @classmethod
    def _bounds_in_order(cls, checks: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        for expression, (low, high) in checks.items():
            terms_of(expression)
            if not low <= high:
                raise ValueError(f"the bounds of {expression!r} should be [lowest, highest]")
        return checks

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not self.steps:  # or else they are defaults, and each step is checked
            self._take_defaults()
            self._require_agreement()
        # Derived once here; the model is frozen to everyone else.
        self.__dict__["base_dir"] = os.path.abspath(self.base_dir)
        self.__dict__["name"] = self.name or locations.split(self.output_location)[1] or "run"
        return self

    def _take_defaults(self) -> None:
        """Those that depend on other keys."""
        defaults: dict[str, Any] = {}
        if self.llm:
            defaults = {"each": "row", "concurrency": _LLM_CONCURRENCY}
        if self.llm and self.llm.url:
            defaults["requires"] = RequiresKeys(gpus=0)
        self.__dict__.update({key: defaults[key] for key in defaults.keys() - self.model_fields_set})

    def _require_agreement(self) -> None:
        if [self.handler, self.command, self.llm].count(None) != 2:
            raise ValueError('Give exactly one of `handler` (such as "embed.py:Embed"), `command` and [llm]')
        if self.llm and self.each != "row":
            raise ValueError("[llm] takes one row at a time; remove `each`")
        if [self.input, self.manifest, self.num_shards].count(None) != 2:
            raise ValueError("Give exactly one of `input` (a glob or folder), `manifest` and `num_shards`")
        if self.files_per_shard and self.split:
            raise ValueError("`files_per_shard` groups files and `split` cuts them; keep one")
        if (self.files_per_shard or self.split) and self.input is None:
            raise ValueError("`files_per_shard` and `split` work only with `input`")
        if both := sorted(self.params.keys() & self.tuning.keys()):
            raise ValueError(f"`{both[0]}` is in both [params] and [tuning]; keep one")
        if self.requires.gpus == 0 and self.requires.free_vram:
            raise ValueError("[requires] has `gpus = 0` and `free_vram`; keep one")
        problem = self._row_problem() if self.by_rows else self._shard_problem()
        if problem:
            raise ValueError(problem)

    def _shard_problem(self) -> str | None:
        if not self.fetch.is_default and self.num_shards:
            return "[fetch] tunes downloads, and `num_shards` has none"
        if self.writes == "stdout" and self.command is None:
            return 'writes = "stdout" is for a `command`; a `handler` writes shard.output'
        if not self.rows.is_default:
            return '[rows] is for row handlers; add each = "row" or each = "batch" above the first [table]'
        if not self.table.is_default and self.manifest is None:
            return "[table] says how to read a `manifest`, or the `input` of a row handler (see `each`)"
        return None

    def _row_problem(self) -> str | None:
        each = f'each = "{self.each}"'
        rows = self.rows
        if self.command:
            return f"{each} needs a Python `handler`; a `command` takes whole shards"
        if self.input is None:
            return f"{each} takes its rows from `input`; give the table or the folder there"
        if self.files_per_shard or self.split:
            return f"{each} cuts and groups its inputs itself; use `rows.per_shard`, not `files_per_shard` or `split`"
        if self.writes != "file":
            return f"{each} writes its rows to one file for each shard; remove `writes`"
        if self.suffix not in (None, ".parquet", ".jsonl", ".tar"):
            return f'{each} writes suffix = ".parquet", ".jsonl" or ".tar", not {self.suffix!r}'
        if self.suffix == ".jsonl" and rows.media:
            return 'JSON Lines cannot hold an image or audio; remove `suffix`, or make it ".tar"'
        counted = {CALLS, TOKENS, "rows_in", "rows_out", *rows.count}
        if not self.llm and (unknown := sorted(self.quota.keys() - counted)):
            return (
                f"[quota] has {unknown[0]!r:.80}, which is not counted; add that column to `count` in [rows]"
            )
        if self.table.id:
            return f"`table.id` names a manifest's shards, and {each} numbers its own; remove it"
        if rows.batch_as == "arrow" and (self.each == "row" or self.table.file):
            return 'batch_as = "arrow" needs each = "batch", and no `table.file`'
        return None

    @property
    def step(self) -> StepPlace | None:
        """Its place, if it is a step of a pipeline."""
        return None

    @property
    def source_location(self) -> str | None:
        """The output of the step that it reads, if it does."""
        return None

    @property
    def outer_location(self) -> str:
        """The output that the user has named. For a step, that is its pipeline's."""
        return self.output_location

    @property
    def served_runs(self) -> "list[Run]":
        """The runs that consumers serve: its steps, or else itself."""
        return [*self.step_runs.values()] or [self]

    @property
    def by_rows(self) -> bool:
        return self.each != "shard"

    @property
    def quota_limits(self) -> Quota:
        return quota_from(self.quota)

    @property
    def is_paid(self) -> bool:
        """Whether each call may cost money, so that none is to be made twice if that can be helped."""
        return bool(self.llm or self.quota)

    @property
    def races_stragglers(self) -> bool:
        return self.backups and not self.is_paid

    @property
    def checkpoint_every(self) -> float:
        is_given = "checkpoint_every" in self.rows.model_fields_set
        return _PAID_CHECKPOINT_EVERY if self.is_paid and not is_given else self.rows.checkpoint_every

    @property
    def shard_slots(self) -> int:
        """A row handler's `concurrency` counts its calls. Its shards overlap by making way for each other."""
        return 1 if self.by_rows else self.concurrency

    @property
    def shares_process(self) -> bool:
        """Whether several shards can be in the handler process at once."""
        return self.by_rows or self.concurrency > 1

    @cached_property
    def naming(self) -> Naming:
        """How a new run names its outputs. One that has begun has its own naming, in its record."""
        return Naming.of(self.recipe)

    @property
    def limits(self) -> Limits:
        return Limits(checks=self.checks, max_failed_rows=self.rows.max_failed_rows)

    def locate(self, location: str) -> str:
        return locations.resolve(location, self.base_dir)

    @property
    def input_patterns(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input]
        return self.input or []

    @property
    def data_locations(self) -> list[tuple[str, str]]:
        """Each place that the run reads or writes, with the key that names it."""
        places = [("output", self.output_location)]
        places += [("input", self.locate(pattern)) for pattern in self.input_patterns]
        if self.manifest:
            places.append(("manifest", self.locate(self.manifest)))
        return places

    @property
    def output_location(self) -> str:
        return self.locate(self.output).rstrip("/") or "/"

    @property
    def arguments(self) -> dict[str, Any]:
        return self.params | self.tuning

    @property
    def recipe(self) -> dict[str, Any]:
        """Whatever decides the outputs. It holds no path, since hosts mount things in different places."""
        shards_from = next(key for key in SOURCE_KEYS if getattr(self, key))
        recipe = {
            "handler": self.handler and os.path.basename(self.handler),
            "command": self.command,
            "params": self.params,
            "suffix": None if self.by_rows and self.suffix == ".parquet" else self.suffix,
            "shards_from": "step" if self.source_location else shards_from,
            "num_shards": self.num_shards,
            "files_per_shard": self.files_per_shard,
            "split": self.split,
            "recipe_version": self.recipe_version,
        }
        return self._later_recipe_keys() | recipe

    def _later_recipe_keys(self) -> dict[str, Any]:
        """Keys that came after format 1 are left out at their defaults, so that its runs still match."""
        keys: dict[str, Any] = {"each": self.each} if self.by_rows else {}
        if self.data_dir not in (None, Naming.of(keys).folder):
            keys["data_dir"] = self.data_dir
        if self.writes != "file":
            keys["writes"] = self.writes
        if self.llm:
            keys |= {f"llm.{key}": value for key, value in self.llm.recipe.items()}
        keys |= {f"rows.{key}": value for key, value in self.rows.recipe.items()}
        keys |= {f"table.{key}": value for key, value in self.table.model_dump(exclude_none=True).items()}
        if self.table.file:
            keys["table.file"] = locations.unsigned(self.table.file)
        return keys


class Step(Run):
    """One step of a pipeline. It is a run, whose output lies in a folder of the pipeline's."""

    place: StepPlace

    @property
    def step(self) -> StepPlace:
        return self.place

    @property
    def source_location(self) -> str | None:
        return self.place.reads and f"{self.outer_location}/{self.place.reads}"

    @property
    def outer_location(self) -> str:
        return self.output_location.rpartition("/")[0]


def run_or_step(keys: Mapping[str, Any]) -> Run:
    """A step that was sent to another machine on its own has its `place` among its keys."""
    return (Step if isinstance(keys.get("place"), dict) else Run).from_keys(keys)
