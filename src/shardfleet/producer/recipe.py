"""An output holds the results of one recipe."""

import json
from collections.abc import Mapping
from typing import Any

from shardfleet.model.errors import UsageError
from shardfleet.model.run import Run
from shardfleet.outputs.records import RunRecord


def _flat(recipe: Mapping[str, Any]) -> dict[str, str]:
    values = {key: value for key, value in recipe.items() if key != "params" and value is not None}
    values |= {f"params.{name}": value for name, value in recipe.get("params", {}).items()}
    return {key: json.dumps(value, sort_keys=True, ensure_ascii=False) for key, value in values.items()}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    old, new = _flat(stored), _flat(wanted)
    return [
        f"{key}: was {old.get(key, 'unset')}, now {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def require_same_recipe(run: Run, record: RunRecord) -> None:
    if changes := differences(record.recipe, run.recipe):
        raise UsageError(
            f"{run.output_location} was started with another recipe:\n  " + "\n  ".join(changes),
            "Undo the change, or choose a new output. Settings that do not affect results belong in [tuning].\n"
            "To delete its outputs and start afresh:\n  shardfleet run RUN --overwrite",
        )
