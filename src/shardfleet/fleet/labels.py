"""The label that ties a machine to its run, and the variables that tell the machine what to do."""

import re
import secrets

INSTANCE = "SHARDFLEET_INSTANCE"
OUTPUT = "SHARDFLEET_OUTPUT"
SNAPSHOT = "SHARDFLEET_SNAPSHOT"
PROVIDER = "SHARDFLEET_PROVIDER"
BOOT_TIMEOUT = "SHARDFLEET_BOOT_TIMEOUT"
ORPHAN_TIMEOUT = "SHARDFLEET_ORPHAN_TIMEOUT"

# Strict, so that a machine which someone named "shardfleet-test" by hand is not ours.
_LABEL = re.compile(r"shardfleet-([0-9a-z]{8,32})-[0-9a-f]{8}")


def new_label(run_id: str) -> str:
    label = f"shardfleet-{run_id}-{secrets.token_hex(4)}"
    if run_of(label) != run_id:
        raise ValueError(f"A listing would not recognise machines of the run id {run_id!r}.")
    return label


def run_of(label: object) -> str | None:
    """Return the run id in one of our labels, or None for anything else."""
    match = _LABEL.fullmatch(label) if isinstance(label, str) else None
    return match[1] if match else None
