import json
import time
from pathlib import Path

from driver import Card


class Steps:
    def __init__(self, step):
        self.card, self.step = Card(), step

    def __call__(self, shard):
        if self.step == "overflow":
            self.card.allocate(2**42)
        if self.step == "assert":
            self.card.launch("fail")
        shard.output.write_text(json.dumps([self.card.visible(), self.card.uuid()]))


class Rows:
    """A batch takes the card 0.1 s, and would take one thread 0.16 s to prepare."""

    def __init__(self):
        self.card = Card()

    def prepare(self, row):
        time.sleep(0.005)
        return row["n"]

    def __call__(self, batch):
        with open(Path(__file__).with_name("calls"), "a") as calls:
            print(time.time(), file=calls)
        self.card.launch("spin", 0.1)
        return {"double": [2 * n for n in batch]}
