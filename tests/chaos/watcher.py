"""Watches a run from outside while it goes, for what the end state would hide."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from shardfleet.spec.errors import LedgerError
from shardfleet.spec.shard_spec import RESERVED_NAMES, SUCCESS
from tests.chaos.handler import bytes_of, weight_in


class Watcher:
    def __init__(self, output, ledger, total):
        self.first_seen = {}  # name -> bytes
        self.violations = {}  # the first of each kind
        self._inodes = {}
        self._ledger = ledger
        self._total = total
        self._folder = os.open(output, os.O_RDONLY)  # stays good while the folder is moved away
        self._looking = threading.Lock()
        self._finished = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=job, daemon=True)
            for job in ((self.look, 0.03), *([(self._compare_ledger, 0.5)] if ledger else []))
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._finished.set()
        for thread in self._threads:
            thread.join()
        self.look()
        os.close(self._folder)

    def _repeat(self, action, interval):
        while not self._finished.wait(interval):
            try:
                action()
            except Exception as error:
                self.violations.setdefault("harness", f"the watcher failed: {error!r}")

    def look(self):
        with self._looking:
            declared = os.access(SUCCESS, os.F_OK, dir_fd=self._folder)
            with os.scandir(self._folder) as entries:
                present = {entry.name: entry.inode() for entry in entries if entry.name not in RESERVED_NAMES}
            if declared and len(present) < self._total:
                self.violations.setdefault("early _SUCCESS", f"{len(present)} of {self._total} outputs")
            for name, _ in self._inodes.items() - present.items():
                self.violations.setdefault("replaced output" if name in present else "lost output", name)
            for name in present.keys() - self._inodes.keys():
                self.first_seen[name] = bytes_of(Path(f"/proc/self/fd/{self._folder}", name))
                self._inodes[name] = present[name]
                if weight_in(name, self.first_seen[name]) is None:
                    self.violations.setdefault("partial output", name)

    def _compare_ledger(self):
        """The ledger is read first, so it may lag behind the folder and never lead it."""
        with suppress(LedgerError):
            if (status := self._ledger.status(failures=0, events=1)) is None:
                return
            self.look()
            claimed = max(status.shards.done, status.counts.get("rows", 0))
            if claimed > len(self.first_seen):
                self.violations.setdefault("counted before commit", f"{claimed} > {len(self.first_seen)}")
