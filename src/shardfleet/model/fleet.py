"""The `[fleet]` table of a run file."""

from shardfleet.model.fields import Table


class Fleet(Table):
    provider: str
