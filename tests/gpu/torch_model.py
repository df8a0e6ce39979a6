"""A small convolutional network. A row's `do` says what is to go wrong with it."""

import json
import os
import signal
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
DEVICE = "cuda"
SIDE, CHANNELS, LAYERS = 224, 128, 6


def note(**details):
    with open(HERE / "calls", "a") as calls:
        print(json.dumps({"at": time.time(), "pid": os.getpid(), **details}), file=calls)


def is_first_time(name):
    marker = HERE / f"has-{name}"
    existed = marker.exists()
    marker.touch()
    return not existed


class Model:
    def __init__(self):
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        layers = [torch.nn.Conv2d(CHANNELS if n else 3, CHANNELS, 3, padding=1) for n in range(LAYERS)]
        self.network = torch.nn.Sequential(*layers).eval().to(DEVICE)

    def prepare(self, row):
        return row, torch.full((3, SIDE, SIDE), row["n"] % 7 / 7)

    def __call__(self, batch):
        rows, images = zip(*batch, strict=True)
        orders = {row.get("do") for row in rows}
        note(rows=len(rows))
        if "fill" in orders:  # five rows fit on the card, and six do not
            share = torch.cuda.get_device_properties(0).total_memory // 6
            torch.empty(len(rows) * share, dtype=torch.uint8, device=DEVICE)
        if "assert" in orders and is_first_time("asserted"):
            torch.zeros(1, device=DEVICE)[torch.tensor([5], device=DEVICE)].item()
        if "die" in orders and is_first_time("died"):
            os.kill(os.getpid(), signal.SIGKILL)
        # Left on the card, so the call returns before its kernels have run.
        scores = self.network(torch.stack(images).to(DEVICE)).mean(dim=(1, 2, 3))
        cards = [str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]
        return {"score": scores, "cards": [cards] * len(rows)}
