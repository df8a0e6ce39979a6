"""MiniLM as a row handler, with and without `size`. It needs consumers/ on the path."""

from typing import Any

from embed import Embed

from benchmarks.programs.row_handlers import Noting


class InOrder(Noting):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.model = Embed()

    def prepare(self, row: dict[str, Any]) -> list[int]:
        return self.model.tokenize([row["text"]])[0]

    def __call__(self, batch: list[list[int]]) -> dict[str, Any]:
        self.note_call()
        return {"vector": self.model.embed_batch(batch)}


class BySize(InOrder):
    def size(self, tokens: list[int]) -> int:
        return len(tokens)
