"""Publish a peer's tasks, and print the seconds that took once it was connected."""

import sys
import time
from importlib import import_module


def main(module: str, folder: str, count: str, seconds: str) -> None:
    send = import_module(module).send
    send(folder, 0, float(seconds))
    started = time.monotonic()
    for number in range(1, int(count)):
        send(folder, number, float(seconds))
    print(time.monotonic() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
