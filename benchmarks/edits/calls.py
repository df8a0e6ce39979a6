"""The model's log of calls, and the outside cause that fails some of them."""

import os

LOG = "EDITS_CALL_LOG"
OUTAGE = "EDITS_OUTAGE"
FRAGILE = "fragile"


def note_call(text: str) -> None:
    """Log the call. During an outage, fail it if its text is fragile."""
    with open(os.environ[LOG], "a") as log:
        log.write(f"{text}\n")
    if os.environ.get(OUTAGE) and FRAGILE in text:
        raise ValueError("This row fails during the outage.")
