"""A handler that does to each row what a plan says, and changes in place all that it is given."""

import asyncio
import os
from pathlib import Path


class WillNotUnpickle(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def spoil(value):
    for inner in list(value.values() if isinstance(value, dict) else value):
        if isinstance(inner, dict | list):
            spoil(inner)
    value.clear()


def result_for(row, fate, part):
    return {
        "dropped": None,
        "shadows": {"part": part, "text": "new"},
        "nulls": {"part": part, "text": None},
        "whole": {**row, "part": part},
        "copies": {"part": part, "copy": row["any"]},
        "returns an error": ValueError(),
        "unwritable": {"part": object()},
    }.get(fate, {"part": part})


class Planned:
    def __init__(self, plan, fits, folder):
        self.plan, self.fits = plan, fits

    @staticmethod
    def prepare(row, plan, folder):
        items, fate = plan[row["n"]]
        item = {"row": row}
        for part in range(items):
            item["part"] = part
            yield item
        killed = Path(folder, f"killed-{row['n']}")
        if fate == "killed once" and not killed.exists():
            killed.touch()
            os._exit(1)
        if fate == "will not unpickle":
            yield from (WillNotUnpickle(1, 2), item)
        if fate == "bad prepare":
            raise ValueError(fate)

    def __call__(self, batch):
        fates = [self.plan[item["row"]["n"]][1] for item in batch]
        if len(batch) > self.fits or "bad call" in fates:
            spoil(batch)
            raise ValueError if "bad call" in fates else RuntimeError("CUDA out of memory")
        return [result_for(item["row"], fate, item["part"]) for item, fate in zip(batch, fates, strict=True)]


class Sorting(Planned):
    def size(self, item):
        return (item["row"]["n"] * 5 + item["part"]) % 7


class Async(Planned):
    async def __call__(self, batch):
        await asyncio.sleep(0)
        return super().__call__(batch)
