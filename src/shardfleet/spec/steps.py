"""`[steps]`: the order of a pipeline's steps, and the keys that each ends up with. No I/O."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from shardfleet.spec.errors import ShardfleetError, UsageError
from shardfleet.text.display import one_line, suggestion

Keys = dict[str, Any]

MAX_STEPS = 32
SOURCE_KEYS = ("input", "manifest", "num_shards")
_RIVALS = (("handler", "command", "llm"), SOURCE_KEYS)
_OF_THE_PIPELINE = ("input", "output", "steps", "base_dir", "place", "pool", "priority")
# At the top of a run file these describe its input, so they are no defaults for a step that reads another.
_OF_THE_INPUT = (*SOURCE_KEYS, "table", "files_per_shard", "split", "after")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class StepPlace(BaseModel, frozen=True):
    """Where a run stands in a pipeline."""

    name: str
    position: int
    reads: str | None = None  # the name of its source. The first step has none
    row_steps_before: int = 0  # on the way from the pipeline's input


def overridden(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> Keys:
    """`overrides` replace keys, and add to tables."""
    merged = dict(keys)
    for rivals in _RIVALS:
        if any(key in overrides for key in rivals):
            merged = {key: value for key, value in merged.items() if key not in rivals or key in overrides}
    for key, value in overrides.items():
        both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


def overridden_in_steps(keys: Keys, overrides: Keys, only: str | None) -> Keys:
    """Apply flags to a pipeline. They go to the step that is named, or else to every step.

    A param that some steps have goes to those alone, since the others' handlers would refuse it.
    """
    steps = keys["steps"]
    require_tables(steps)
    if only is not None:
        require_step(only, steps)
        of_the_whole = (*SOURCE_KEYS, *_OF_THE_PIPELINE, "name")
        own = {key: value for key, value in overrides.items() if key not in of_the_whole}
        rest = {key: value for key, value in overrides.items() if key not in own}
        return overridden(keys, rest) | {"steps": steps | {only: overridden(steps[only], own)}}

    defaults = dict(overrides)
    for table in overrides.keys() & {"params", "tuning"}:
        in_steps = {name for step in steps.values() for name in _table_in(step, table)}
        only_in_steps = in_steps - _table_in(keys, table).keys()
        defaults[table] = {
            name: value for name, value in overrides[table].items() if name not in only_in_steps
        }
    changed = {name: overridden(step, _set_in(step, overrides)) for name, step in steps.items()}
    return overridden(keys | {"steps": changed}, defaults)


def _table_in(keys: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    table = keys.get(name)
    return table if isinstance(table, Mapping) else {}


def _set_in(step: Mapping[str, Any], overrides: Keys) -> Keys:
    """Those of the overrides for which the step has a value of its own."""
    found = {}
    for key in overrides.keys() & step.keys() - {"name", *_OF_THE_INPUT}:
        value = overrides[key]
        if isinstance(value, Mapping):
            value = {name: item for name, item in value.items() if name in _table_in(step, key)}
        found[key] = value
    return found


def require_step(name: str, names: Mapping[str, object] | list[str]) -> None:
    if name not in names:
        raise UsageError(
            f"There is no step `{one_line(name)[:80]}`.",
            suggestion(name, names) or f"The steps are {', '.join(names)}.",
        )


def ids_by_step(ids: Iterable[str], steps: Mapping[str, object]) -> dict[str, list[str]]:
    """A pipeline's shards are named with their step, as in `embed/part-00000003`."""
    found: dict[str, list[str]] = {}
    for given in ids:
        step, _, shard_id = given.partition("/")
        if step not in steps or not shard_id:
            raise UsageError(
                f"`{one_line(given)[:200]}` does not say which step it is of.",
                f"Give --step, or begin it with one of {', '.join(f'{name}/' for name in steps)}.",
            )
        found.setdefault(step, []).append(shard_id)
    return found


def require_tables(steps: object) -> None:
    """Refuse `steps` unless it is a table of tables, under names that can be folders."""
    shape = "Give each step a table of its own, such as [steps.embed]."
    if not isinstance(steps, Mapping) or not steps:
        raise UsageError("`steps` holds no step.", shape)
    if len(steps) > MAX_STEPS:
        raise UsageError(f"There are more than {MAX_STEPS} steps.", "Make two run files, and use `after`.")
    folders: dict[str, str] = {}
    for name, keys in steps.items():
        shown = one_line(str(name))[:80]
        if not isinstance(keys, Mapping):
            raise UsageError(f"`steps.{shown}` is not a step.", shape)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"`{shown}` cannot be a step's name, which is also its folder's.",
                "Use up to 64 letters, digits, - and _, and begin with a letter or a digit.",
            )
        if folders.setdefault(name.lower(), name) != name:
            raise UsageError(
                f"The steps `{folders[name.lower()]}` and `{name}` differ only in letter case.", "Rename one."
            )
        for key in filter(keys.__contains__, _OF_THE_PIPELINE):
            raise UsageError(
                f"The step `{name}` has `{key}`, which belongs to the whole run.",
                f"Move `{key}` above the first [table] line. To choose what a step reads, give it `reads`.",
            )


def sources_in_order(steps: Mapping[str, Mapping[str, Any]]) -> dict[str, str | None]:
    """Each step with the one that it reads. A step comes after its source."""
    sources: dict[str, str | None] = {}
    before = None
    for name, keys in steps.items():
        source = keys.get("reads", before)
        if "reads" in keys and not (isinstance(source, str) and source in steps):
            raise UsageError(
                f"The step `{name}` reads {source!r:.80}, and there is no such step.",
                suggestion(str(source), steps) or f"Name one of {', '.join(steps)}.",
            )
        sources[name] = source
        before = name
    in_order: dict[str, str | None] = {}
    for name in sources:
        in_order |= {one: sources[one] for one in reversed(_way_back(name, sources))}
    return in_order


def _way_back(name: str, sources: Mapping[str, str | None]) -> list[str]:
    """The step, its source, and so on up to the first step."""
    way = [name]
    while source := sources[way[-1]]:
        if source in way:
            loop = " reads ".join(f"`{one}`" for one in (*way[way.index(source) :], source))
            raise UsageError(
                f"The steps form a loop: {loop}.",
                "Correct `reads`. The first step reads `input`, and one with no `reads` reads the step above it.",
            )
        way.append(source)
    return way


def keys_of_step(top: Mapping[str, Any], own: Mapping[str, Any], *, is_first: bool) -> Keys:
    """A step's own keys, over the defaults from the top of the run file."""
    defaults = {key: value for key, value in top.items() if key not in ("steps", "name")}
    if not is_first:
        for key in filter(own.__contains__, SOURCE_KEYS):
            raise UsageError(f"It has `{key}`, and it reads another step.", f"Remove `{key}`.")
        defaults = {key: value for key, value in defaults.items() if key not in _OF_THE_INPUT}
        defaults["rows"] = {key: value for key, value in top.get("rows", {}).items() if key != "format"}
    if _is_a_prompt(top, own):
        defaults.pop("each", None)
    elif own.get("each", top.get("each", "shard")) == "shard":
        defaults.pop("rows", None)
    if not _is_a_prompt(top, own) and any(_is_a_prompt(top, step) for step in top["steps"].values()):
        defaults.pop("quota", None)  # it is meant for the model server
    return overridden(defaults, {key: value for key, value in own.items() if key != "reads"})


def _is_a_prompt(top: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    return "llm" in own or ("llm" in top and not own.keys() & {"handler", "command"})


@contextmanager
def naming_the_step(place: StepPlace | None) -> Iterator[None]:
    """Say in an error which step it is about. For a run that is no step, this does nothing."""
    try:
        yield
    except ShardfleetError as error:
        if place and not error.cause.startswith("In the step"):
            ShardfleetError.__init__(error, f"In the step `{place.name}`: {error.cause}", error.fix)
        raise
