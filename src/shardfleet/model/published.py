"""What the last publish saw of a run's inputs, besides their shards."""

from typing import NamedTuple

from pydantic import BaseModel


class Sample(NamedTuple):
    path: str
    size: int
    version: str
    digest: str


class PublishedInputs(BaseModel):
    host: str
    root: str
    output: str  # as that host knew it
    samples: list[Sample] = []  # by which another host can show that it holds copies
    orphans: list[str] = []  # shards that have an output, and whose inputs are gone
