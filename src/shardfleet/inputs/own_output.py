"""Keeping a run's output apart from its inputs."""

import os
from functools import lru_cache

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line
from shardfleet.text.locations import INPUT_AWS, is_remote


def _real(folder: str) -> str:
    return (folder if is_remote(folder) else os.path.realpath(folder)).rstrip("/") + "/"


class OwnOutput:
    def __init__(self, location: str) -> None:
        self.location = location
        real = _real(location)
        # On another server, a bucket of the same name is another bucket.
        here = os.environ.get("AWS_ENDPOINT_URL", "")
        is_apart = is_remote(location) and os.environ.get(f"{INPUT_AWS}ENDPOINT_URL", here) != here
        self.holds = lru_cache(maxsize=1024)(lambda folder: not is_apart and _real(folder).startswith(real))

    def refuse_link(self, link: str, target: str) -> None:
        """`target` is a real path. The output folder itself may have any number of names."""
        if self.holds(os.path.dirname(target)):
            raise UsageError(
                f"The input {one_line(link)} leads to {one_line(target)}, which is in this run's output.",
                "Move that out of the output, or give `output` a folder of its own.",
            )

    def refuse_to_hold(self, folder: str, what: str) -> None:
        if self.holds(folder):
            relation = "is also" if _real(folder) == _real(self.location) else "holds"
            raise UsageError(
                f"The output {one_line(self.location)} {relation} {what}, "
                "so inputs and outputs could not be told apart.",
                f"Give `output` a folder of its own, such as {one_line(self.location.rstrip('/'))}/out.",
            )
