"""An output holds the results of one recipe. It is stored without its secrets."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.text import locations
from shardfleet.text.passwords import MASK, has_password
from shardfleet.text.redaction import keep_secret, redact, secrets_among, without_values

_OWN_WORDS = ("each", "writes", "suffix", "data_dir", "shards_from", "files_per_shard")  # which are read back
_OF_THE_SHARDS = frozenset({*_OWN_WORDS, "num_shards", "split", "rows.per_shard", "rows.format"})
_BESIDE_THE_HANDLER = frozenset({"data_dir", "shards_from", "rows.keep", "rows.per_shard"})


@cache
def _mark(text: str) -> str:
    """It tells two masked texts apart. It is slow to compute, so that a password is slow to guess from it."""
    unsigned = locations.unsigned(text).encode(errors="surrogateescape")
    return f" #{hashlib.pbkdf2_hmac('sha256', unsigned, b'shardfleet', 100_000).hex()[:12]}"


def _is_masked(text: str) -> bool:
    return MASK in text and re.search(" #[0-9a-f]{12}$", text) is not None


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if (
        isinstance(value, str)
        and not _is_masked(value)
        and (has_password(value) or without_values(value) != value)
    ):
        return redact(value) + _mark(value)
    return value


def stored_recipe(run: Run) -> dict[str, Any]:
    keep_secret(secrets_among([run.params, run.command]))
    return {key: value if key in _OWN_WORDS else _masked(value) for key, value in run.recipe.items()}


def _is_same(stored: Any, wanted: Any) -> bool:
    """Hosts differ in what they know to be secret, so `wanted` is not masked."""
    if isinstance(stored, str) and isinstance(wanted, str):
        if _is_masked(stored) and stored.endswith(_mark(wanted)):
            return True
        return locations.unsigned(stored) == locations.unsigned(wanted)
    if isinstance(stored, Mapping) and isinstance(wanted, Mapping):
        return stored.keys() == wanted.keys() and all(_is_same(stored[key], wanted[key]) for key in stored)
    if isinstance(stored, list) and isinstance(wanted, list):
        return len(stored) == len(wanted) and all(map(_is_same, stored, wanted))
    return type(stored) is type(wanted) and bool(stored == wanted)


def _flat(recipe: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in recipe.items() if key != "params" and value is not None}
    return values | {f"params.{name}": value for name, value in recipe.get("params", {}).items()}


def _is_shortened(stored: str, template: str) -> bool:
    """Format 2 stored a signed `table.file` with only some of its other parameters."""
    place, _, kept = stored.partition("?")
    wanted_place, _, query = template.partition("?")
    is_signed = locations.unsigned(template) != template
    return is_signed and place == wanted_place and set(kept.split("&")) <= {"", *query.split("&")}


def differences(stored: Mapping[str, Any], run: Run) -> dict[str, str]:
    """How the run differs from a stored recipe: a line for each key."""
    old = _flat(stored)
    new = _flat(run.recipe)
    if _is_shortened(old.get("table.file", ""), run.table.file or ""):
        old["table.file"] = new["table.file"]
    changed = [
        key
        for key in sorted(old.keys() | new.keys())
        if key not in old or key not in new or not _is_same(old[key], new[key])
    ]
    return {key: f"{key}: was {_shown(old, key)}, now {_shown(new, key)}" for key in changed}


def cuts_other_shards(keys: Iterable[str]) -> bool:
    """Whether a change to these keys gives other shards, or other names to their outputs."""
    return any(key in _OF_THE_SHARDS or key.startswith("table.") for key in keys)


def changes_results(keys: Iterable[str]) -> bool:
    """Whether a change to these keys may change what the handler returns for the same row."""
    return not _BESIDE_THE_HANDLER.issuperset(keys)


def _shown(recipe: Mapping[str, Any], key: str) -> str:
    if key not in recipe:
        return "unset"
    keep_secret(secrets_among({key: recipe[key]}))
    return json.dumps(_masked(recipe[key]), sort_keys=True, ensure_ascii=False)


def require_same_recipe(run: Run, stored: Mapping[str, Any]) -> None:
    if changes := differences(stored, run):
        raise UsageError(
            f"{run.output_location} was published with another recipe:\n  " + "\n  ".join(changes.values()),
            "Undo the change, or choose a new output. Settings that do not affect results belong in [tuning].\n"
            "To see what the new recipe would cost:\n  shardfleet plan RUN",
        )
