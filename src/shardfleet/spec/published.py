"""What the last publish saw of a run's inputs, besides their shards."""

from typing import NamedTuple

from pydantic import BaseModel


class InputSample(NamedTuple):
    path: str
    size: int
    version: str
    digest: str


class PublishedInputs(BaseModel):
    host: str
    root: str
    output: str  # as that host knew it
    samples: list[InputSample] = []  # by which another host can show that it holds copies
    orphans: list[str] = []  # shards that have an output, and whose inputs are gone
    kept_changed: dict[str, int] = {}  # shards whose older output the user has kept, with their generations
    kept_hashes: dict[str, str] = {}  # of those shards' inputs, as they were when that was chosen
    files_stamps: dict[str, str] = {}  # by shard: of the files that its rows name, if they were only touched
    adopted: list[str] = []  # shards whose output is a file that the user has let stand
    commits: dict[str, str] = {}  # that the Hub's branches were at
    # The hashes of the queries of `input`'s URLs, by name. The name "" stands for all those that are not listed.
    queries: dict[str, str] | None = None

    def has_query(self, name: str, query: str) -> bool:
        """Where that was not recorded, it is taken to have."""
        return self.queries is None or self.queries.get(name, self.queries.get("", "")) == query
